"""Nearest neighbours by inner product: FAISS on a GPU or a CPU, or exact tiles in PyTorch.

Each back end takes and returns tensors on the bank's device, and works on the current stream. A
place that it could not fill holds -1.
"""

from __future__ import annotations

import platform
import re
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError, first_line

_ADDED_AT_ONCE = 2**16
_CPU_SCORES, _GPU_SCORES = 2**22, 2**27  # In one tile of the exact search.
_FAISS_TILE = 2**17  # Vectors in one call to FAISS. Its scratch memory is capped at 1.5 GiB.


def faiss_scratch(vectors: int, width: int) -> int:
    """The bytes that FAISS needs on a GPU to search that many vectors in one call.

    Its `chooseTileSize` ignores how much scratch memory it has. What does not fit comes from
    `cudaMalloc`, and the `cudaFree` after it waits for every stream, training's too.
    """
    queries = 1024 if width <= 32 else 512
    scores = min(2 * queries * vectors * 4, 2**30)  # One fp32 tile for each of its two streams.
    return scores + 2**26  # The rest holds the hits.


def _best_of_tiles(
    search: Callable[[Tensor, int], tuple[Tensor, Tensor]], bank: Tensor, tile: int, k: int
) -> Tensor:
    """Merges the scores and rows that `search` finds in each `tile` vectors of the bank."""
    best: list[Tensor] = []
    found: list[Tensor] = []
    for start in range(0, len(bank), tile):
        part = bank[start : start + tile]
        scores, rows = search(part, min(k, len(part)))
        merged = torch.cat([*best, scores.masked_fill(rows < 0, -torch.inf)], 1)
        top = merged.topk(min(k, merged.shape[1]))
        best, found = [top.values], [torch.cat([*found, rows + start], 1).gather(1, top.indices)]
    return found[0].masked_fill_(best[0] == -torch.inf, -1)


class ExactSearch:
    name = "exact PyTorch"

    def __init__(self, device: torch.device) -> None:
        self._scores = _CPU_SCORES if device.type == "cpu" else _GPU_SCORES
        self.scratch = 4 * self._scores  # The bytes that a search needs beside the bank.

    def build(self, bank: Tensor) -> None:
        self._bank = bank

    def __call__(self, queries: Tensor, k: int) -> Tensor:
        # fp16 scores near 1 are 0.0005 apart, and neighbours are often closer than that.
        wide: dict[str, Any] = (
            {} if queries.dtype == torch.float32 else {"out_dtype": torch.float32}
        )

        def search(part: Tensor, count: int) -> tuple[Tensor, Tensor]:
            scores = torch.mm(queries, part.T, **wide)
            return scores.nan_to_num_(-torch.inf).topk(count, sorted=False)

        return _best_of_tiles(search, self._bank, max(self._scores // len(queries), k), k)


class FaissSearch:
    """Searches the bank where it lies, or with `factory` builds that kind of index from it."""

    def __init__(
        self, device: torch.device, size: int, width: int, factory: str | None, nprobe: int
    ) -> None:
        import faiss
        import faiss.contrib.torch_utils

        self._faiss, self._device, self._factory, self._nprobe = faiss, device, factory, nprobe
        self.name = f"FAISS on the {'CPU' if device.type == 'cpu' else 'GPU'}, {factory or 'exact'}"
        self.scratch = 0
        if device.type == "cuda":
            self.scratch = faiss_scratch(size if factory else min(size, _FAISS_TILE), width)
            self._resources = faiss.StandardGpuResources()
            self._resources.setTempMemory(self.scratch)  # FAISS allocates it on first use.
        if factory:
            self._check_index(factory, size, width)

    def _check_index(self, factory: str, size: int, width: int) -> None:
        """An index is first built after the warm-up, which is too late to learn that it can't be."""
        try:
            index = self._new_index(width)
        except RuntimeError as error:
            raise UserError(
                f"FAISS can't make --index {factory} here: {first_line(error)[-160:]}"
            ) from None
        # FAISS leaves such a wrapper on the CPU, where it can't take a GPU's tensors.
        on_host = self._device.type == "cuda" and not hasattr(index, "getDevice")
        if on_host or isinstance(index, self._faiss.IndexIDMap):
            raise UserError(
                f"--index {factory} starts with {factory.partition(',')[0]}, which can't be used "
                f"on {self._device}. Leave that part out, as in IVF4096,PQ16."
            )
        bits = [int(found or 8) for found in re.findall(r"PQ\d+(?:x(\d+))?", factory)]
        if size < (needed := max([self._lists, *(2**each for each in bits)])):
            raise UserError(
                f"--index {factory} needs {needed:,} sentences to train on, and there are "
                f"{size:,}. Choose a smaller index, or leave --index out."
            )

    def _new_index(self, width: int) -> Any:
        faiss = self._faiss
        index = faiss.index_factory(width, self._factory, faiss.METRIC_INNER_PRODUCT)
        self._lists = 0
        if (inverted := faiss.try_extract_index_ivf(index)) is not None:
            inverted.nprobe, self._lists = self._nprobe, inverted.nlist
        if self._device.type == "cuda":
            return faiss.index_cpu_to_gpu(self._resources, self._device.index, index)
        return index

    def build(self, bank: Tensor) -> None:
        self._bank, self._index = bank, None
        if self._factory:
            self._index = index = self._new_index(bank.shape[1])
            sample = max(64 * self._lists, _ADDED_AT_ONCE)
            index.train(bank[:: max(len(bank) // sample, 1)].float().contiguous().nan_to_num())
            for part in bank.split(_ADDED_AT_ONCE):
                index.add(part.float().nan_to_num())

    def __call__(self, queries: Tensor, k: int) -> Tensor:
        if self._index is not None:
            return self._index.search(queries.float(), k)[1]
        faiss, metric = self._faiss, self._faiss.METRIC_INNER_PRODUCT

        def search(part: Tensor, count: int) -> tuple[Tensor, Tensor]:
            if self._device.type == "cuda":
                gpu = self._device.index
                return faiss.knn_gpu(
                    self._resources, queries, part, count, metric=metric, device=gpu
                )
            scores, rows = faiss.knn(queries.numpy(), part.numpy(), count, metric)
            return torch.from_numpy(scores), torch.from_numpy(rows)

        return _best_of_tiles(search, self._bank, _FAISS_TILE, k)


def has_faiss(device: torch.device) -> bool:
    if find_spec("faiss") is None:
        return False
    import faiss

    return device.type == "cpu" or (
        hasattr(faiss, "StandardGpuResources") and faiss.get_num_gpus() > 0
    )


def choose_search(
    choice: str,
    device: torch.device,
    size: int,
    width: int,
    factory: str | None = None,
    nprobe: int = 1,
) -> ExactSearch | FaissSearch:
    """A search among `size` vectors of `width` values."""
    if choice not in ("auto", "faiss", "torch") or (choice == "torch" and factory):
        raise UserError(f"The search is {choice}. Choose auto, faiss, or (with no index) torch.")
    # On macOS the wheels of FAISS and torch each bring an OpenMP, and the two crash together.
    avoided = choice == "torch" or (
        choice == "auto" and not factory and platform.system() == "Darwin"
    )
    if not avoided and has_faiss(device):
        return FaissSearch(device, size, width, factory, nprobe)
    if choice == "faiss" or factory:
        remedy = (
            "pip install faiss-cpu"
            if device.type == "cpu"
            else "pip uninstall -y faiss-cpu && pip install faiss-gpu"  # The two share files.
        )
        raise UserError(f"--search faiss and --index need FAISS for this device. Run: {remedy}")
    return ExactSearch(device)
