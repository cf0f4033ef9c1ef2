"""The gated GELU of ModernBERT's MLP in one pass, forward and backward.

out = gelu(x[:, :width]) * x[:, width:]         x [rows, 2 * width], out [rows, width]
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import check_rows
from ._backend import Kernel, cdiv, define, differentiable, jit, launch, tl
from .gelu import normal

_ROWS, _COLUMNS = 16, 128


@jit
def _kernel(
    x: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Runs the forward pass, or with `upstream` the backward pass."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tile = (rows < count)[:, None] & (columns < width)[None, :]
    narrow = rows[:, None] * width + columns[None, :]
    wide = narrow + rows[:, None] * width
    z = tl.load(x + wide, tile, 0.0).to(tl.float32)
    gate = tl.load(x + wide + width, tile, 0.0).to(tl.float32)
    below, density = normal(z)
    if upstream is None:
        tl.store(out + narrow, z * below * gate, tile)
    else:
        g = tl.load(upstream + narrow, tile, 0.0).to(tl.float32)
        tl.debug_barrier()  # `out` may be `x`, and the gate's gradient does not wait for the gate.
        tl.store(out + wide, g * gate * (below + z * density), tile)
        tl.store(out + wide + width, g * z * below, tile)


def _triton(x: Tensor, upstream: Tensor | None, out: Tensor) -> None:
    width = x.shape[1] // 2
    grid = cdiv(len(x), _ROWS), cdiv(width, _COLUMNS)
    launch(_kernel, grid, x, upstream, out, len(x), width, ROWS=_ROWS, COLUMNS=_COLUMNS)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    z, gate = x.chunk(2, 1)
    return z.contiguous(), gate  # A CPU's fast GELU takes only contiguous values.


def _forward_reference(x: Tensor, out: Tensor) -> None:
    z, gate = _halves(x)
    torch.mul(F.gelu(z), gate, out=out)


def _backward_reference(x: Tensor, upstream: Tensor, dx: Tensor, _: None) -> None:
    (z, gate), (dz, d_gate) = _halves(x), dx.chunk(2, 1)
    through_gelu = torch.ops.aten.gelu_backward(upstream * gate, z)
    torch.mul(F.gelu(z), upstream, out=d_gate)
    dz.copy_(through_gelu)


forward = Kernel(
    triton=lambda x, out: _triton(x, None, out), numba="geglu.forward", reference=_forward_reference
)
# `dx` may be `x`, and the last argument is as in `gelu.backward`.
backward = Kernel(
    triton=lambda x, upstream, dx, _: _triton(x, upstream, dx),
    numba="geglu.backward",
    reference=_backward_reference,
)


def _output(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // 2)


def _run_forward(x: Tensor) -> Tensor:
    forward(x, out := _output(x))
    return out


def _run_backward(x: Tensor, upstream: Tensor) -> Tensor:
    backward(x, upstream, dx := torch.empty_like(x), None)
    return dx


_forward_op = define("geglu(Tensor x) -> Tensor", _run_forward, _output)
_backward_op = define(
    "geglu_backward(Tensor x, Tensor upstream) -> Tensor",
    _run_backward,
    lambda x, _: x.new_empty(x.shape),
)


def _save(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_apply = differentiable(
    _forward_op, _save, lambda ctx, grad: _backward_op(*ctx.saved_tensors, grad)
)


def geglu(x: Tensor) -> Tensor:
    """`gelu(a) * b`, where `a` and `b` are the halves of the last axis of `x` `[..., 2 * H]`."""
    width = check_rows("x", x)
    if width % 2:
        raise ValueError(f"x has shape {list(x.shape)}; expected an even width")
    return _apply(x.reshape(-1, width)).view(*x.shape[:-1], width // 2)
