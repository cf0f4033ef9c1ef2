"""Bias and exact GELU in one pass; the backward pass also sums the bias's gradient.

out = gelu(x + bias)                    x [rows, width], bias [width]
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import check, check_rows
from ._backend import Kernel, cdiv, define, differentiable, form_for, jit, launch, tl
from .sums import column_sums, partial_sums

_ROWS, _COLUMNS = 16, 128


def tail_over_density(z: tl.tensor) -> tl.tensor:
    """The normal's mass above `z` >= 0, over its density there (Abramowitz and Stegun, 26.2.17).

    That mass is then right to 7.5e-8, as it is with `erf` in fp32, for a third of the instructions.
    """
    t = 1 / (1 + 0.2316419 * z)
    return t * (
        0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
    )


_tail_over_density = jit(tail_over_density)


@jit
def normal(z: tl.tensor) -> tl.tensor:
    """The standard normal's distribution function and its density."""
    density = tl.exp2(z * z * -0.7213475204444817) * 0.3989422804014327
    tail = density * _tail_over_density(tl.abs(z))
    return tl.where(z < 0, tail, 1 - tail), density


@jit
def _kernel(
    x: tl.tensor,
    bias: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The forward pass, or with `upstream` the backward pass."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    b = tl.load(bias + columns, columns < width, 0.0).to(tl.float32)
    d_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)
        at = rows[:, None] * width + columns[None, :]
        tile = (rows < count)[:, None] & (columns < width)[None, :]
        z = tl.load(x + at, tile, 0.0).to(tl.float32) + b[None, :]
        below, density = normal(z)
        if upstream is None:
            tl.store(out + at, z * below, tile)
        else:
            dz = tl.load(upstream + at, tile, 0.0).to(tl.float32) * (below + z * density)
            tl.store(out + at, dz, tile)
            d_bias += dz
    if upstream is not None:
        tl.store(partial + tl.program_id(0) * width + columns, tl.sum(d_bias, 0), columns < width)


def _forward_triton(x: Tensor, bias: Tensor, out: Tensor) -> None:
    grid = cdiv(len(x), _ROWS), cdiv(len(bias), _COLUMNS)
    launch(_kernel, grid, x, bias, None, out, None, *x.shape, ROWS=_ROWS, COLUMNS=_COLUMNS)


def _backward_triton(
    x: Tensor, bias: Tensor, upstream: Tensor, dx: Tensor, partial: Tensor, _: None
) -> None:
    grid = len(partial), cdiv(len(bias), _COLUMNS)
    launch(_kernel, grid, x, bias, upstream, dx, partial, *x.shape, ROWS=_ROWS, COLUMNS=_COLUMNS)


def _forward_reference(x: Tensor, bias: Tensor, out: Tensor) -> None:
    torch.ops.aten.gelu_(torch.add(x, bias.to(x.dtype), out=out))


def _backward_reference(
    x: Tensor, bias: Tensor, upstream: Tensor, dx: Tensor, partial: Tensor, _: None
) -> None:
    torch.ops.aten.gelu_backward(upstream, x + bias.to(x.dtype), grad_input=dx)
    partial[0] = column_sums(dx)


forward = Kernel(triton=_forward_triton, numba="gelu.forward", reference=_forward_reference)
# `partial` has `bias_sums` rows of the bias's gradient. `dx` may be `x`. The last argument is
# None, or for Numba a place to write the forward pass's result again, which may be `upstream`.
backward = Kernel(triton=_backward_triton, numba="gelu.backward", reference=_backward_reference)


def bias_sums(x: Tensor, width: int) -> int:
    """On a GPU, about six programs for each multiprocessor, over all the tiles of a row."""
    return partial_sums(x, 6 / cdiv(width, _COLUMNS))


def _run_forward(x: Tensor, bias: Tensor) -> Tensor:
    forward(x, bias, out := torch.empty_like(x))
    return out


def _run_backward(x: Tensor, bias: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    partial = x.new_empty(bias_sums(x, len(bias)), len(bias), dtype=torch.float32)
    backward(x, bias, upstream, dx := torch.empty_like(x), partial, None)
    return dx, partial.sum(0)


_forward_op = define(
    "bias_gelu(Tensor x, Tensor bias) -> Tensor", _run_forward, lambda x, _: x.new_empty(x.shape)
)
_backward_op = define(
    "bias_gelu_backward(Tensor x, Tensor bias, Tensor upstream) -> (Tensor, Tensor)",
    _run_backward,
    lambda x, bias, _: (x.new_empty(x.shape), x.new_empty(bias.shape, dtype=torch.float32)),
)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_apply = differentiable(
    _forward_op, _save, lambda ctx, grad: _backward_op(*ctx.saved_tensors, grad)
)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """`gelu(x + bias)` for `x` `[..., H]` and `bias` `[H]`, in the dtype of `x`."""
    width = check_rows("x", x)
    check("bias", bias, (width,), x.device)
    if x.requires_grad and x.dtype != torch.float16 and form_for(x.device) == "reference":
        return F.gelu(x + bias.to(x.dtype))  # Autograd keeps the sum, which the op would redo.
    return _apply(x.reshape(-1, width), bias).view(x.shape)
