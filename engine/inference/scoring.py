"""Runs a classifier over many texts, in padding-free batches of about the same number of tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..data.ragged import Ragged, by_token_budget
from ..models.backbone import Backbone
from ..models.heads import Classifier
from ..models.layers import Batch
from ..runtime.backend import Backend
from ..runtime.graphs import Graphs
from ..tasks import Task

_GPU_TOKENS, _CPU_TOKENS = 32_768, 4096  # In one batch.
_GRAPHED_TOKENS = 4096  # A larger batch keeps a GPU busy while the next kernels are launched.


@contextmanager
def _tf32() -> Iterator[None]:
    """Lets a GPU's fp32 products use its tensor cores, and then restores the caller's setting."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if before == "tf32":
        yield
        return
    # This sets both of PyTorch's switches for TF32. It raises if it finds that they disagree.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before


@torch.no_grad()
def apply(
    function: Callable[[Batch], Tensor],
    width: int,
    backbone: Backbone,
    texts: Ragged,
    backend: Backend,
    graphs: Graphs | None = None,
) -> Tensor:
    """`function`'s row for each text, in order and on the host. Ranks share the texts out."""
    result = torch.zeros(len(texts), width, device=backend.device)
    batches = by_token_budget(texts.lengths, _GPU_TOKENS if backend.on_gpu else _CPU_TOKENS)
    for rows in batches[backend.ranks.rank :: backend.ranks.size]:
        arrays = backend.pack(texts.take(rows), backbone)
        if graphs is not None and len(arrays["ids"]) <= _GRAPHED_TOKENS:
            found = graphs.run(function, arrays)
        else:
            found = function(backend.put(arrays))
        result[backend.put({"rows": rows})["rows"]] = found[: len(rows)].float()
    return backend.ranks.sum(result).cpu()


class Scorer:
    """Scores texts with a classifier. Where the backend has graphs, small batches replay them."""

    def __init__(self, model: Classifier, backend: Backend) -> None:
        self._model, self._backend, self.graphs = model, backend, Graphs(backend)
        self._passes = {each: partial(model, dtype=each) for each in (backend.dtype, torch.float32)}

    def _logits(self, texts: Ragged, outputs: int, dtype: torch.dtype) -> np.ndarray:
        run, backbone = self._passes[dtype], self._model.encoder
        return apply(run, outputs, backbone, texts, self._backend, self.graphs).numpy()

    def scores(self, task: Task, texts: Ragged) -> np.ndarray:
        """[texts, outputs]. A close call is scored again in fp32, with TF32 products on a GPU."""
        backend = self._backend
        logits = self._logits(texts, task.outputs, backend.dtype)
        if backend.dtype != torch.float32 and len(
            close := np.flatnonzero(task.close_calls(logits))
        ):
            with _tf32() if backend.on_gpu else nullcontext():
                logits[close] = self._logits(texts.take(close), task.outputs, torch.float32)
        return task.scores(logits)


def scores_of(model: Classifier, task: Task, texts: Ragged, backend: Backend) -> np.ndarray:
    """For one call, which would not repay capturing a graph."""
    return Scorer(model, replace(backend, graphs=False)).scores(task, texts)


@torch.no_grad()
def word_weights(
    backbone: Backbone, texts: Ragged, pieces: Callable[[np.ndarray], list[str]], backend: Backend
) -> list[list[tuple[str, float]]]:
    """Each text's words with their attention. The special tokens hold the rest of it."""
    result: list[list[tuple[str, float]]] = [[] for _ in range(len(texts))]
    for rows in by_token_budget(texts.lengths, _CPU_TOKENS):
        weights = backbone.token_weights(backend.put(backend.pack(texts.take(rows), backbone)))
        for row, shares in zip(rows, weights.tolist(), strict=False):
            words, ids = (
                result[row],
                texts.columns["ids"][texts.starts[row] :][: texts.lengths[row]],
            )
            for piece, share in zip(pieces(ids), shares, strict=False):
                word, total = ("", 0.0) if piece.startswith(" ") or not words else words.pop()
                words.append((word + piece.strip(), total + share))
    return result
