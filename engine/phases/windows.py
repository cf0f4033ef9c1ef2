"""Hard negatives for the sentence phase, one window of steps at a time.

Window n trains on negatives from the snapshot taken when window n - 1 began, so they can be mined
while that window trains. Windows 0 and 1 both use the warmed-up model.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..config.settings import Say
from ..data.ragged import Ragged
from ..mining import Refresher
from ..models.backbone import Backbone
from ..models.copies import Bf16Copies
from ..models.groups import parameter_groups
from ..models.layers import Batch, copy_of
from ..runtime.backend import Backend
from ..runtime.graphs import Graphs
from ..runtime.tracking import Metrics
from .pairs import Pairs
from .sentence_settings import SentenceSettings

_PACE = 0.9  # The share of a window by which its refresh is all queued.


class Windows:
    def __init__(
        self,
        settings: SentenceSettings,
        pairs: Pairs,
        encoder: Backbone,
        snapshot: Backbone,
        backend: Backend,
        say: Say,
    ) -> None:
        """`snapshot` is a backbone of the same shape as `encoder`, to hold its earlier weights."""
        s = self._settings = settings
        self._pairs, self._encoder, self._backend = pairs, encoder, backend
        self._count, self._mining = -(-s.training.steps // s.refresh_every), -1
        # Sixteen bytes a weight for training, and two each for its bf16 copy and the snapshot.
        needed = 20 * sum(weight.numel() for weight in encoder.parameters())
        self._refresher = Refresher(
            len(pairs.corpus),
            encoder.width,
            device=backend.device,
            top_k=s.top_k,
            negatives=s.negatives,
            similarity=s.similarity,
            search=s.search,
            index=s.index,
            nprobe=s.nprobe,
            overlap=not s.no_overlap,
            distributed=backend.ranks.size > 1,
            reserve=needed,
        )
        say(self._refresher.describe())
        self._snapshot = snapshot.to(backend.device).requires_grad_(False)
        self._copies = Bf16Copies(snapshot, parameter_groups(snapshot), backend.dtype)
        for weight, role in snapshot.roles().items():
            if role.in_block:  # The blocks read only the copy, so in bf16 that is all to keep.
                weight.data = copy_of(weight, backend.dtype).detach()
        self._graphs = Graphs(backend)  # The refresher's stream needs a memory pool of its own.
        self._negatives = np.zeros(
            (min(s.refresh_every, s.training.steps) * s.training.batch_size, s.negatives), np.int32
        )
        self._afresh = False
        self._take_snapshot()

    def start_afresh(self) -> None:
        """The next step mines its window's negatives, with the weights as they are then."""
        self._afresh = True

    def state(self) -> dict[str, Tensor]:
        snapshot = {
            f"snapshot/{name}": weight for name, weight in self._snapshot.named_parameters()
        }
        return snapshot | {"negatives": torch.from_numpy(self._negatives)}

    def negatives(self, step: int) -> np.ndarray:
        s = self._settings
        start = (step - s.inbatch_steps) % s.refresh_every * s.training.batch_size
        return self._negatives[start : start + s.training.batch_size]

    def _take_snapshot(self) -> None:
        self._snapshot.load_state_dict(self._encoder.state_dict())

    def _embed(self, batch: Batch) -> Tensor:
        return self._snapshot.pooled(batch, self._backend.dtype)

    def _encode(self, sentences: Ragged) -> Tensor:
        packed = self._backend.pack(sentences, self._snapshot)
        return self._graphs.run(self._embed, packed)[: len(sentences)]

    def start(self, window: int, same_bank: bool = False) -> None:
        s, pairs = self._settings, self._pairs
        first = s.inbatch_steps + window * s.refresh_every
        steps = min(s.refresh_every, s.training.steps - window * s.refresh_every)

        def encode_queries(rows: np.ndarray) -> Tensor:
            low, high = rows[0] // s.training.batch_size, rows[-1] // s.training.batch_size
            queries = Ragged.join([pairs.queries(first + step) for step in range(low, high + 1)])
            return self._encode(queries.take(rows - low * s.training.batch_size))

        if not same_bank:
            self._copies.refresh()
        encode_corpus = None if same_bank else lambda rows: self._encode(pairs.sentences(rows))
        self._refresher.start(
            encode_corpus, encode_queries, pairs.rows(first, steps), seed=(s.run.seed, window)
        )
        self._mining = window

    def before(self, step: int) -> Metrics:
        """Swaps the negatives in where a window begins, and queues a slice of the next refresh."""
        window, place = divmod(step - self._settings.inbatch_steps, self._settings.refresh_every)
        metrics: Metrics = {}
        if place == 0 or self._afresh:
            if window == 0 or self._afresh:
                self._take_snapshot()
            self._afresh = False
            if self._mining != window:  # The first window, or a resume.
                self.start(window)
            mined = self._refresher.finish()
            self._negatives[: len(mined.negatives)] = mined.negatives
            metrics = mined.figures()
            self._take_snapshot()
        if window + 1 < self._count:
            if self._mining != window + 1:
                self.start(window + 1, same_bank=self._mining == 0)
            self._refresher.advance((place + 1) / (_PACE * self._settings.refresh_every))
        return metrics
