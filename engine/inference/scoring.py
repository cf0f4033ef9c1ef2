"""Runs a classifier over many texts, in padding-free batches of about the same number of tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..data.ragged import Ragged, by_token_budget
from ..models.backbone import Backbone
from ..models.heads import Classifier
from ..models.layers import Batch
from ..runtime.backend import Backend
from ..tasks import Task

_GPU_TOKENS, _CPU_TOKENS = 32_768, 4096  # In one batch.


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
) -> Tensor:
    """`function`'s row for each text, in order and on the host. Ranks share the texts out."""
    result = torch.zeros(len(texts), width, device=backend.device)
    batches = by_token_budget(texts.lengths, _GPU_TOKENS if backend.on_gpu else _CPU_TOKENS)
    for rows in batches[backend.ranks.rank :: backend.ranks.size]:
        batch = backend.put(backend.pack(texts.take(rows), backbone) | {"rows": rows})
        result[batch["rows"]] = function(batch)[: len(rows)].float()
    return backend.ranks.sum(result).cpu()


def scores_of(model: Classifier, task: Task, texts: Ragged, backend: Backend) -> np.ndarray:
    """[texts, outputs]. A close call is scored again in fp32, with TF32 products on a GPU."""

    def logits_of(some: Ragged, dtype: torch.dtype) -> np.ndarray:
        run = partial(model, dtype=dtype)
        return apply(run, task.outputs, model.encoder, some, backend).numpy()

    logits = logits_of(texts, backend.dtype)
    if backend.dtype != torch.float32:
        close = np.flatnonzero(task.close_calls(logits))
        with _tf32() if backend.on_gpu else nullcontext():
            logits[close] = logits_of(texts.take(close), torch.float32)
    return task.scores(logits)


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
