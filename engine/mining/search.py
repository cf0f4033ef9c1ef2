"""Nearest neighbours by inner product: FAISS on a GPU or a CPU, or exact tiles in PyTorch.

Each back end takes and returns tensors on the bank's device, and works on the current stream. A
place that it could not fill holds -1.
"""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError, first_line

_FAISS_SCRATCH = 2**28  # Bytes on a GPU. FAISS would take up to 1.5 GiB.
_ADDED_AT_ONCE = 2**16


class ExactSearch:
    name = "exact PyTorch"

    def build(self, bank: Tensor) -> None:
        self._bank = bank

    def __call__(self, queries: Tensor, k: int) -> Tensor:
        columns = max((2**22 if queries.is_cpu else 2**27) // len(queries), k)
        # fp16 scores near 1 are 0.0005 apart, and neighbours are often closer than that.
        wide: dict[str, Any] = (
            {} if queries.dtype == torch.float32 else {"out_dtype": torch.float32}
        )
        best, found = (
            queries.new_empty(len(queries), 0, dtype=torch.float32),
            queries.new_empty(len(queries), 0, dtype=torch.int64),
        )
        for start in range(0, len(self._bank), columns):
            scores = torch.mm(queries, self._bank[start : start + columns].T, **wide)
            top = scores.nan_to_num_(-torch.inf).topk(min(k, scores.shape[1]), sorted=False)
            best = torch.cat([best, top.values], 1)
            best, kept = best.topk(min(k, best.shape[1]))
            found = torch.cat([found, top.indices + start], 1).gather(1, kept)
        return found.masked_fill_(best == -torch.inf, -1)


class FaissSearch:
    """Searches the bank where it lies, or with `factory` builds that kind of index from it."""

    def __init__(
        self, device: torch.device, size: int, width: int, factory: str | None, nprobe: int
    ) -> None:
        import faiss
        import faiss.contrib.torch_utils

        self._faiss, self._device, self._factory, self._nprobe = faiss, device, factory, nprobe
        self.name = f"FAISS on the {'CPU' if device.type == 'cpu' else 'GPU'}, {factory or 'exact'}"
        if device.type == "cuda":
            self._resources = faiss.StandardGpuResources()
            self._resources.setTempMemory(_FAISS_SCRATCH)
        if factory:
            try:
                self._new_index(width)
            except RuntimeError as error:
                raise UserError(
                    f"FAISS can't make --index {factory} here: {first_line(error)[-160:]}"
                ) from None
            if size < (needed := max(self._lists, 256 * ("PQ" in factory))):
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
        faiss, metric = self._faiss, self._faiss.METRIC_INNER_PRODUCT
        if self._index is not None:
            return self._index.search(queries.float(), k)[1]
        if queries.is_cpu:
            return torch.from_numpy(faiss.knn(queries.numpy(), self._bank.numpy(), k, metric)[1])
        return faiss.knn_gpu(
            self._resources, queries, self._bank, k, metric=metric, device=self._device.index
        )[1]


def has_faiss(device: torch.device) -> bool:
    if find_spec("faiss") is None:
        return False
    import faiss

    return device.type == "cpu" or (
        hasattr(faiss, "StandardGpuResources") and faiss.get_num_gpus() > 0
    )


def choose_search(
    choice: str, device: torch.device, size: int, width: int, factory: str | None, nprobe: int
) -> ExactSearch | FaissSearch:
    if choice not in ("auto", "faiss", "torch") or (choice == "torch" and factory):
        raise UserError(f"The search is {choice}. Choose auto, faiss, or (with no index) torch.")
    if choice != "torch" and has_faiss(device):
        return FaissSearch(device, size, width, factory, nprobe)
    if choice == "faiss" or factory:
        package = "faiss-cpu" if device.type == "cpu" else "faiss-gpu"
        raise UserError(
            f"--search faiss and --index need FAISS for this device. Run: pip install {package}"
        )
    return ExactSearch()
