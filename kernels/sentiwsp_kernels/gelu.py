"""Bias and exact GELU in one pass; the backward pass also sums the bias's gradient.

out = gelu(x + bias)                    x [rows, width], bias [width]
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import check, check_rows
from ._backend import cdiv, define, differentiable, form_for, jit, launch, tl

_ROWS, _COLUMNS = 16, 128


@jit
def normal_cdf(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@jit
def normal_density(z: tl.tensor) -> tl.tensor:
    return tl.exp(-0.5 * z * z) * 0.3989422804014327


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
        below = normal_cdf(z)
        if upstream is None:
            tl.store(out + at, z * below, tile)
        else:
            derivative = below + z * normal_density(z)
            dz = tl.load(upstream + at, tile, 0.0).to(tl.float32) * derivative
            tl.store(out + at, dz, tile)
            d_bias += dz
    if upstream is not None:
        tl.store(partial + tl.program_id(0) * width + columns, tl.sum(d_bias, 0), columns < width)


def _forward_triton(x: Tensor, bias: Tensor) -> Tensor:
    out, grid = torch.empty_like(x), (cdiv(len(x), _ROWS), cdiv(len(bias), _COLUMNS))
    launch(_kernel, grid, x, bias, None, out, None, *x.shape, ROWS=_ROWS, COLUMNS=_COLUMNS)
    return out


def _backward_triton(x: Tensor, bias: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    grid = min(cdiv(len(x), _ROWS), 64), cdiv(len(bias), _COLUMNS)
    dx, partial = torch.empty_like(x), x.new_empty(grid[0], len(bias), dtype=torch.float32)
    launch(_kernel, grid, x, bias, upstream, dx, partial, *x.shape, ROWS=_ROWS, COLUMNS=_COLUMNS)
    return dx, partial.sum(0)


def column_sums(x: Tensor) -> Tensor:
    """Sums in fp32. PyTorch does so for bf16 already, and asking for it makes a CPU copy `x`."""
    return x.sum(0).float() if x.dtype == torch.bfloat16 else x.sum(0, dtype=torch.float32)


def _forward_reference(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias.to(x.dtype))


def _backward_reference(x: Tensor, bias: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    dx = torch.ops.aten.gelu_backward(upstream, x + bias.to(x.dtype))
    return dx, column_sums(dx)


_forward = define(
    "bias_gelu(Tensor x, Tensor bias) -> Tensor",
    triton=_forward_triton,
    reference=_forward_reference,
    fake=lambda x, bias: x.new_empty(x.shape),
)
_backward = define(
    "bias_gelu_backward(Tensor x, Tensor bias, Tensor upstream) -> (Tensor, Tensor)",
    triton=_backward_triton,
    reference=_backward_reference,
    fake=lambda x, bias, _: (x.new_empty(x.shape), x.new_empty(bias.shape, dtype=torch.float32)),
)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_apply = differentiable(_forward, _save, lambda ctx, grad: _backward(*ctx.saved_tensors, grad))


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """`gelu(x + bias)` for `x` `[..., H]` and `bias` `[H]`, in the dtype of `x`."""
    width = check_rows("x", x)
    check("bias", bias, (width,), x.device)
    if x.requires_grad and x.dtype != torch.float16 and form_for(x.device) == "reference":
        return _forward_reference(x, bias)  # Autograd keeps the sum, which the op would redo.
    return _apply(x.reshape(-1, width), bias).view(x.shape)
