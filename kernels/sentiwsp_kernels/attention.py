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
from ._backend import define, differentiable, form_for, refuse_second_derivative, without_autocast
from .dropout import row_keys

MAX_HEAD_DIM = 256
_WIDEST_WINDOW = 2**30  # The kernels add it to 32-bit positions.


def _forward_reference(
    qkv: Tensor, offsets: Tensor, keys: Tensor | None, site: int, p: float, window: int | None
) -> tuple[Tensor, Tensor]:
    out, _ = reference.forward(qkv, offsets, keys, site, p, window, keep=False)
    return out, out.new_zeros(out.shape[:2], dtype=torch.float32)  # Only Triton needs log-sums.


def _backward_reference(
    qkv: Tensor,
    offsets: Tensor,
    keys: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    upstream: Tensor,
    site: int,
    p: float,
    window: int | None,
) -> Tensor:
    _, kept = reference.forward(qkv, offsets, keys, site, p, window, keep=True)
    return reference.backward(upstream, offsets, keys, site, p, window, kept)


_forward = define(
    "varlen_attention(Tensor qkv, Tensor offsets, Tensor? keys, int site, float p, int? window)"
    " -> (Tensor, Tensor)",
    triton=triton.forward,
    reference=_forward_reference,
    fake=triton.outputs,
)
_backward = define(
    "varlen_attention_backward(Tensor qkv, Tensor offsets, Tensor? keys, Tensor out,"
    " Tensor log_sums, Tensor upstream, int site, float p, int? window) -> Tensor",
    triton=triton.backward,
    reference=_backward_reference,
    fake=lambda qkv, *_: qkv.new_empty(qkv.shape),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.site, ctx.p, ctx.window = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *output)


def _differentiate(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    d_qkv = _backward(*ctx.saved_tensors, upstream, ctx.site, ctx.p, ctx.window)
    return d_qkv, None, None, None, None, None


_apply = differentiable(_forward, _save, _differentiate)


class _KeepProbabilities(torch.autograd.Function):
    """The PyTorch implementation without its second forward pass.

    The probabilities' shapes depend on the data, so a registered op cannot hand them on.
    """

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        offsets: Tensor,
        keys: Tensor | None,
        site: int,
        p: float,
        window: int | None,
    ) -> Tensor:
        with without_autocast(qkv.device):
            out, kept = reference.forward(qkv, offsets, keys, site, p, window, keep=True)
        ctx.options = site, p, window
        ctx.save_for_backward(offsets, keys, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("varlen_attention")
        offsets, keys, *kept = ctx.saved_tensors
        with without_autocast(upstream.device):
            site, p, window = ctx.options
            d_qkv = reference.backward(upstream, offsets, keys, site, p, window, kept)
        return d_qkv, None, None, None, None, None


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
    arguments = qkv, offsets, keys, site, dropout, window
    traced = torch.compiler.is_compiling() or qkv.is_meta
    if qkv.requires_grad and not traced and form_for(device) == "reference":
        return _KeepProbabilities.apply(*arguments)
    return _apply(*arguments)[0]
