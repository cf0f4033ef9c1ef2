"""Runs a classifier over many texts, in padding-free batches of about the same number of tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..data.ragged import Arrays, Ragged, by_token_budget
from ..models.bilstm import BiLSTM, time_major
from ..models.layers import Batch
from ..runtime.backend import Backend

# bf16 moves a logit by a few hundredths. A closer call than this is made again in fp32.
CLOSE_CALL = 0.1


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


def model_inputs(model: nn.Module, texts: Ragged, backend: Backend) -> Arrays:
    batch = texts.packed(backend.round_tokens, backend.round_sequences(len(texts)))
    if isinstance(model, BiLSTM):
        batch |= time_major(texts, len(batch["ids"]), len(batch["first"]), one_chunk=backend.on_gpu)
    return batch


@torch.no_grad()
def apply(
    function: Callable[[Batch], Tensor],
    width: int,
    model: nn.Module,
    texts: Ragged,
    backend: Backend,
) -> Tensor:
    """`function`'s row for each text, in order and on the host. Ranks share the texts out."""
    result = torch.zeros(len(texts), width, device=backend.device)
    batches = by_token_budget(texts.lengths, 32_768 if backend.on_gpu else 4096)
    for rows in batches[backend.ranks.rank :: backend.ranks.size]:
        batch = backend.put(model_inputs(model, texts.take(rows), backend) | {"rows": rows})
        result[batch["rows"]] = function(batch)[: len(rows)].float()
    return backend.ranks.sum(result).cpu()


def probabilities(model: nn.Module, classes: int, texts: Ragged, backend: Backend) -> np.ndarray:
    """[texts, classes]. A close call is scored again in fp32, with TF32 products on a GPU."""
    logits = apply(lambda batch: model(batch, backend.dtype), classes, model, texts, backend)
    if backend.dtype != torch.float32:
        best = logits.topk(2).values
        close = np.flatnonzero((best[:, 0] - best[:, 1] < CLOSE_CALL).numpy())
        exact = partial(model, dtype=torch.float32)
        with _tf32() if backend.on_gpu else nullcontext():
            logits[close] = apply(exact, classes, model, texts.take(close), backend)
    return logits.softmax(1).numpy()


@torch.no_grad()
def word_weights(
    model: BiLSTM, texts: Ragged, pieces: Callable[[np.ndarray], list[str]], backend: Backend
) -> list[list[tuple[str, float]]]:
    """Each text's words with their attention. The special tokens hold the rest of it."""
    result: list[list[tuple[str, float]]] = [[] for _ in range(len(texts))]
    for rows in by_token_budget(texts.lengths, 4096):
        weights = model.pool(
            backend.put(model_inputs(model, texts.take(rows), backend)), torch.float32
        )[1]
        assert weights is not None
        for row, shares in zip(rows, weights.tolist(), strict=False):
            words = result[row]
            for piece, share in zip(
                pieces(texts.columns["ids"][texts.starts[row] :][: texts.lengths[row]]),
                shares,
                strict=False,
            ):
                word, total = ("", 0.0) if piece.startswith(" ") or not words else words.pop()
                words.append((word + piece.strip(), total + share))
    return result
