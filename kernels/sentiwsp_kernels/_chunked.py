"""What the two softmax losses share: they work through a score matrix a chunk of rows at a time.

A summed loss takes its gradients in the forward pass, while each chunk's scores are at hand. That
is three matrix products, as in eager PyTorch. A chunk is stored while it is worked on: on a GPU up
to 2**27 scores, so a matrix of 11,585 x 11,585 or less is held whole. None is kept for the backward
pass. A per-row loss cannot know its upstream weights yet, so that pass goes through the chunks again.

Such an op's arguments start with its three differentiable tensors and end with
`(row_weights, summed, with_grads)`. Its results start with the loss and end with three gradients,
which are empty unless `with_grads`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._backend import differentiable
from .sums import accumulate

_GPU_SCORES = (
    2**27
)  # 256 MiB in bf16: little of a GPU's memory, and 4,000 rows of BERT's vocabulary.


def chunk_rows(columns: int, device: torch.device, cpu_scores: int) -> int:
    """Rows a chunk: enough for full-speed products, and a multiple of 128."""
    scores = cpu_scores if device.type == "cpu" else _GPU_SCORES
    return max(scores // max(columns, 1) // 128, 1) * 128


def grad_dtype(dtype: torch.dtype) -> torch.dtype:
    """A sum over all rows can pass the range of fp16 before the mean scales it down."""
    return torch.float32 if dtype == torch.float16 else dtype


def total_over_chunks(like: Tensor, rows: int, step: int) -> Tensor:
    """Memory for a gradient to which each chunk of `step` rows adds. The first must overwrite it."""
    dtype = grad_dtype(like.dtype) if rows <= step else torch.float32
    return (torch.empty_like if rows else torch.zeros_like)(like, dtype=dtype)


def scaled(values: Tensor, scale: Tensor) -> Tensor:
    """`values` times the fp32 scalar `scale`, multiplied in fp32 and rounded once."""
    if values.dtype == torch.float32:
        return values * scale
    if values.is_cpu and not torch.compiler.is_compiling() and type(values) is Tensor:
        accumulate(out := torch.empty_like(values), values, scale, True)
        return out
    # CUDA would first round a tensor with no axes to the 16 bits of `values`.
    return torch.mul(values, scale.reshape(1), out=torch.empty_like(values))


def wants_grads(reduction: str, *tensors: Tensor | None) -> bool:
    tracked = any(t is not None and t.requires_grad for t in tensors)
    return reduction != "none" and tracked and torch.is_grad_enabled()


def _gradients(results: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
    *_, d_first, d_second, d_third = results
    return d_first, d_second, d_third


def with_gradient(op: Any) -> Any:
    def setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        *arguments, _row_weights, _summed, ctx.with_grads = inputs
        ctx.constants = [None if isinstance(a, Tensor) else a for a in arguments]
        tensors = [a if isinstance(a, Tensor) else None for a in arguments]
        ctx.save_for_backward(*(_gradients(output) if ctx.with_grads else tensors))

    def backward(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        grads, scale = ctx.saved_tensors, upstream
        if not ctx.with_grads:
            arguments = [c if t is None else t for t, c in zip(grads, ctx.constants, strict=True)]
            # Weights of at most one keep a loss scaler's 65,536 inside the range of fp16.
            scale = upstream.abs().amax() if upstream.numel() else upstream.sum()
            weights = (upstream / scale.clamp_min(1e-30)).expand(arguments[0].shape[0])
            with torch.no_grad():
                grads = _gradients(op(*arguments, weights, True, True))
        needed = ctx.needs_input_grad
        grads = [scaled(g, scale) if need else None for g, need in zip(grads, needed, strict=False)]
        return (*grads, *[None] * len(ctx.constants))

    return differentiable(op, setup, backward)
