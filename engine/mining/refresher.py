"""Re-encodes a corpus, searches it and draws hard negatives, a slice at a time.

There is no thread. The caller queues slices between its training steps, and on a GPU they run on a
side stream. The result is the same however the slices are paced, and on any number of ranks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import UserError
from .operations import choose_operations
from .search import ExactSearch, choose_search
from .streams import InlineStream, SideStream

Encode = Callable[[np.ndarray], Tensor]
MAX_TOP_K = 2047  # FAISS finds up to 2,048 on a GPU, and one of them may be the positive.


@dataclass
class Mined:
    negatives: np.ndarray  # [queries, t] corpus rows, distinct within a query
    positive_similarity: float
    negative_similarity: float
    seconds: float  # of the refresh's own work
    waited: float  # seconds for which `finish` held the caller up
    filled: int  # negatives drawn at random because the search found too few
    recall: float | None  # of an approximate index, against exact search, on the first 32 queries

    def figures(self) -> dict[str, float]:
        return {
            "refresh_s": self.seconds,
            "refresh_wait_s": self.waited,
            "positive_similarity": self.positive_similarity,
            "negative_similarity": self.negative_similarity,
            **({"negatives_filled": self.filled} if self.filled else {}),
            **({} if self.recall is None else {"index_recall": self.recall}),
        }


def _check_fits(
    size: int, width: int, device: torch.device, indexed: bool, scratch: int, reserve: int
) -> None:
    if device.type == "cuda":
        free, each = torch.cuda.mem_get_info(device)[0], 2
    else:
        import psutil

        free, each = psutil.virtual_memory().available, 4
    if (needed := size * width * (each + 4 * indexed) + scratch) > free - reserve:
        raise UserError(
            f"Searching {size:,} sentences needs {needed / 2**30:,.1f} GiB, and {device} has "
            f"{max(free - reserve, 0) / 2**30:,.1f} GiB to spare. Lower --max-sentences."
        )


class Refresher:
    """Mines `negatives` of each query's `top_k` neighbours among `size` texts of `width` values.

    Texts with the same entry in `ids` are copies: only the first is encoded, and none is a negative
    for another. `search` is "auto", "faiss" or "torch", and `index` a FAISS factory string. With
    `distributed`, every rank makes the same calls and does its share of the work. `reserve` is the
    bytes that the bank must leave free.
    """

    def __init__(
        self,
        size: int,
        width: int,
        *,
        device: torch.device | str = "cpu",
        top_k: int = 100,
        negatives: int = 7,
        ids: Sequence[object] | np.ndarray | None = None,
        similarity: str = "cosine",
        search: str = "auto",
        index: str | None = None,
        nprobe: int = 32,
        batch_size: int | None = None,
        overlap: bool = True,
        distributed: bool = False,
        reserve: int = 0,
    ) -> None:
        self._device = device = torch.empty(0, device=device).device
        if similarity not in ("cosine", "dot") or (ids is not None and len(ids) != size):
            raise UserError(
                f"similarity must be cosine or dot, and ids must have {size:,} entries."
            )
        seen: dict[object, int] = {}
        places = None if ids is None else [seen.setdefault(i, len(seen)) for i in ids]
        size = size if places is None else len(seen)
        self._search = choose_search(search, device, size, width, index, nprobe)
        _check_fits(size, width, device, bool(index), self._search.scratch, reserve)
        # The bank's row for each text, and the first text of each row.
        self._place = np.arange(size) if places is None else np.array(places)
        self._texts = np.unique(self._place, return_index=True)[1]
        if not 1 <= negatives <= min(top_k, size - 1) or top_k > MAX_TOP_K:
            raise UserError(
                f"{negatives} negatives can't be drawn from the top {top_k} (at most {MAX_TOP_K:,}) "
                f"of {size:,} distinct sentences. Lower --negatives, or change --top-k."
            )
        self._top_k, self._count, self._normalise = (
            min(top_k, size - 1),
            negatives,
            similarity == "cosine",
        )
        self._batch_size = batch_size or (256 if device.type == "cpu" else 1024)
        self._overlap, self._approximate = overlap, bool(index)
        self._rank, self._ranks = (
            (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        )
        self._operations, self._description = choose_operations(device)
        self._stream = (
            SideStream(device, self._operations) if device.type == "cuda" else InlineStream()
        )
        dtype = torch.float32 if device.type == "cpu" else torch.float16
        self._bank = torch.empty(size, width, dtype=dtype, device=device)
        self._slices: deque[Callable[[], None]] = deque()
        self._planned, self._has_bank = 0, False

    def describe(self) -> str:
        when = "on a side stream" if isinstance(self._stream, SideStream) else "between steps"
        when = when if self._overlap else "with training stopped"
        return f"search: {self._search.name}, refresher: {self._description}, {when}"

    def _plan(self, count: int, work: Callable[[slice], None]) -> None:
        """Every rank gets the same number of slices, so their collectives fall on the same step."""
        for start in range(0, count, self._batch_size * self._ranks):
            first = start + self._rank * self._batch_size
            rows = slice(first, min(first + self._batch_size, count))
            self._slices.append(partial(work, rows) if first < count else lambda: None)

    def _write(self, encode: Encode, rows: np.ndarray, target: Tensor) -> None:
        vectors = encode(rows)
        if vectors.shape != target.shape or vectors.device != target.device:
            raise UserError(
                f"The encoder gave {list(vectors.shape)} on {vectors.device}, "
                f"not {list(target.shape)} on {target.device}."
            )
        self._operations.write_bank(vectors, target, self._normalise)

    def _share(self, tensor: Tensor) -> None:
        """Each rank has filled its own rows and left the rest zero, so the sum is exact."""
        if self._ranks > 1:
            dist.all_reduce(tensor)

    def _build(self) -> None:
        self._share(self._bank)
        self._search.build(self._bank)

    def _mine(self, encode: Encode, rows: slice) -> None:
        queries = self._bank.new_empty(rows.stop - rows.start, self._bank.shape[1])
        self._write(encode, np.arange(rows.start, rows.stop), queries)
        found, positives, drawn = (
            self._search(queries, self._top_k + 1),
            self._positives[rows],
            self._drawn[rows],
        )
        self._operations.draw(found, positives, self._top_k, self._key, rows.start, drawn)
        others = self._bank[torch.cat([positives[:, None], drawn], 1)]
        scores = (others.float() * queries.float()[:, None]).sum(2)
        self._sums[0] += scores[:, 0].nansum()
        self._sums[1] += scores[:, 1:].masked_fill(drawn < 0, 0).nansum()
        if self._approximate and rows.start == 0:
            exact = ExactSearch(self._device)
            exact.build(self._bank)
            truth = exact(queries[:32], self._top_k + 1)
            self._sums[2] += (truth[:, :, None] == found[:32, None]).any(2).float().mean()

    def _collect(self) -> None:
        self._share(self._drawn)
        self._share(self._sums)
        self._on_host = [
            tensor.to("cpu", non_blocking=True) for tensor in (self._drawn, self._sums)
        ]

    def start(
        self,
        encode_corpus: Encode | None,
        encode_queries: Encode,
        positives: Sequence[int] | np.ndarray,
        seed: int | Sequence[int] = 0,
    ) -> None:
        """Plans a refresh for one query for each of `positives`, the rows of their own texts.

        An encoder takes an array of row numbers and returns their vectors on the device. It must
        give the same vectors until `finish`, so use a copy of weights that are training. With no
        `encode_corpus`, the last refresh's vectors are searched again.
        """
        rows = np.asarray(positives, np.int64)
        if self._planned or (encode_corpus is None and not self._has_bank):
            raise UserError(
                "Call finish before the next start, and give the first start encode_corpus."
            )
        if rows.ndim != 1 or not len(rows) or rows.min() < 0 or rows.max() >= len(self._place):
            raise UserError(f"positives must be a list of rows from 0 to {len(self._place) - 1}.")
        self._draws = np.random.default_rng(seed)
        self._key, self._own = int(self._draws.integers(2**32)), self._place[rows]
        self._stream.follow_training()  # The encoder's weights were copied on training's stream.
        with self._stream.working():
            self._positives = torch.from_numpy(self._own).to(self._device)
            self._drawn = torch.zeros(
                len(rows), self._count, dtype=torch.int32, device=self._device
            )
            self._sums = torch.zeros(3, dtype=torch.float64, device=self._device)
            if encode_corpus is not None:
                self._bank.zero_()
                self._plan(
                    len(self._bank),
                    lambda part: self._write(encode_corpus, self._texts[part], self._bank[part]),
                )
                self._slices.append(self._build)
        self._plan(len(rows), partial(self._mine, encode_queries))
        self._slices.append(self._collect)
        self._planned, self._has_bank = len(self._slices), True

    @torch.no_grad()
    def _queue(self, share: float) -> None:
        while self._slices and self._planned - len(self._slices) < share * self._planned:
            with self._stream.working():
                self._slices.popleft()()

    def advance(self, share: float) -> None:
        """Queues the refresh up to `share` of its work, from 0 to 1."""
        if self._overlap:
            self._queue(share)

    def finish(self) -> Mined:
        """Does what is left, and waits for it."""
        if not self._planned:
            raise UserError("Call start before finish.")
        with self._stream.awaited():
            if not self._overlap:
                self._stream.follow_training()
            self._queue(1)
        self._planned = 0
        drawn, (near, far, recall) = self._on_host[0].numpy(), self._on_host[1].tolist()
        filled = int((drawn < 0).sum())
        for query in np.flatnonzero(drawn[:, -1] < 0):
            row = drawn[query]
            spare = self._draws.choice(len(self._bank), self._count + 1, replace=False)
            row[row < 0] = spare[~np.isin(spare, [self._own[query], *row])][: (row < 0).sum()]
        similarities = near / len(drawn), far / max(drawn.size - filled, 1)
        return Mined(
            self._texts[drawn],
            *similarities,
            *self._stream.times(),
            filled,
            recall if self._approximate else None,
        )
