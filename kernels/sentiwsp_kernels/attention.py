"""Self-attention with dropout over sequences that lie end to end, with no padding.

out = dropout(softmax(q @ k.T / sqrt(dim))) @ v      within each sequence and head
qkv [tokens, 3, heads, dim], offsets [sequences + 1], out [tokens, heads, dim]

With a window, token i attends only to the tokens j with |i - j| <= window.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _attention_reference as reference
from . import _attention_triton as triton
from ._arguments import INTEGERS, check, check_rows
from ._backend import Kernel, define, differentiable, form_for
from .dropout import row_keys

MAX_HEAD_DIM = 256
_WIDEST_WINDOW = 2**30  # The kernels add it to 32-bit positions.

# Only the Triton kernels use `log_sums` [tokens, heads], and read `out` again in the backward pass.
forward = Kernel(triton=triton.forward, numba="attention.forward", reference=reference.forward)
# `partial`, if given, has `bias_sums` rows of the gradients of the queries' and the values' biases.
# That of the keys' is zero, since it moves all of a query's scores alike.
backward = Kernel(triton=triton.backward, numba="attention.backward", reference=reference.backward)


def bias_sums(qkv: Tensor, offsets: Tensor) -> int:
    form = form_for(qkv.device)
    if form == "triton":
        return len(offsets) * triton.tiling(qkv, offsets, backward=True).programs
    return len(offsets) if form == "numba" else 1


def _outputs(qkv: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    tokens, _, heads, dim = qkv.shape
    return qkv.new_empty(tokens, heads, dim), qkv.new_empty(tokens, heads, dtype=torch.float32)


def _run_forward(
    qkv: Tensor, offsets: Tensor, keys: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    out, log_sums = _outputs(qkv)
    if form_for(qkv.device) != "triton":
        log_sums.zero_()  # An op's results must follow from its arguments.
    forward(qkv, offsets, keys, out, log_sums, *options)
    return out, log_sums


def _run_backward(qkv: Tensor, *rest: Any) -> Tensor:
    *tensors, site, p, window = rest
    backward(qkv, *tensors, d_qkv := torch.empty_like(qkv), None, site, p, window)
    return d_qkv


_forward_op = define(
    "varlen_attention(Tensor qkv, Tensor offsets, Tensor? keys, int site, float p, int? window)"
    " -> (Tensor, Tensor)",
    _run_forward,
    _outputs,
)
_backward_op = define(
    "varlen_attention_backward(Tensor qkv, Tensor offsets, Tensor? keys, Tensor out,"
    " Tensor log_sums, Tensor upstream, int site, float p, int? window) -> Tensor",
    _run_backward,
    lambda qkv, *_: qkv.new_empty(qkv.shape),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.site, ctx.p, ctx.window = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *output)


def _differentiate(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    d_qkv = _backward_op(*ctx.saved_tensors, upstream, ctx.site, ctx.p, ctx.window)
    return d_qkv, None, None, None, None, None


_apply = differentiable(_forward_op, _save, _differentiate)


def varlen_attention(
    qkv: Tensor,
    offsets: Tensor,
    *,
    dropout: float = 0.0,
    keys: Tensor | None = None,
    site: int = 0,
    window: int | None = None,
) -> Tensor:
    """Bidirectional attention within each sequence `offsets[i]:offsets[i + 1]` of `qkv`.

    `offsets` starts at 0. Tokens past its last entry get zeros. With `window`, a token sees only
    that many neighbours on each side. `keys`, random int32 `[tokens]`, and `site` fix the dropout
    mask; by default it follows torch's generator.
    """
    dim, device = check_rows("qkv", qkv), qkv.device
    if qkv.dim() != 4 or qkv.shape[1] != 3 or dim > MAX_HEAD_DIM:
        expected = f"[tokens, 3, heads, at most {MAX_HEAD_DIM}]"
        raise ValueError(f"qkv has shape {list(qkv.shape)}; expected {expected}")
    entries = offsets.numel() if isinstance(offsets, Tensor) else 0
    check("offsets", offsets, (max(entries, 1),), device, INTEGERS)
    if window is not None and not 0 <= window <= _WIDEST_WINDOW:
        raise ValueError(f"window is {window}; expected None, or 0 to {_WIDEST_WINDOW}")
    keys = row_keys(dropout, keys, site, qkv.shape[:1], device)
    return _apply(qkv, offsets, keys, site, dropout, window)[0]
