"""Rotary positions for the queries and keys of a packed QKV tensor, in one pass.

    a, b = a * cos - b * sin, b * cos + a * sin     a, b: the halves of each query and key head
    qkv [tokens, 3, heads, dim], angles [tokens, 2, dim / 2] holding cos and sin

The values are copied as they are. The gradient is the rotation by the opposite angle.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._arguments import check, check_rows
from ._backend import Kernel, cdiv, define, differentiable, jit, launch, row_tile, tl


@jit
def _kernel(
    qkv: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    sign: tl.tensor,
    IN_PLACE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row here is one head of one token's query, key or value."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    tile = (rows < count)[:, None] & (columns < HALF)[None, :]
    turns = (rows // HEADS % 3 < 2)[:, None]
    if IN_PLACE:
        tile &= turns
    at = rows[:, None] * (2 * HALF) + columns[None, :]
    a = tl.load(qkv + at, tile, 0.0).to(tl.float32)
    b = tl.load(qkv + at + HALF, tile, 0.0).to(tl.float32)
    angle = angles + (rows // (3 * HEADS))[:, None] * (2 * HALF) + columns[None, :]
    cos = tl.load(angle, tile & turns, 0.0).to(tl.float32)
    sin = tl.load(angle + HALF, tile & turns, 0.0).to(tl.float32) * sign
    tl.store(out + at, tl.where(turns, a * cos - b * sin, a), tile)
    tl.store(out + at + HALF, tl.where(turns, b * cos + a * sin, b), tile)


def _triton(qkv: Tensor, angles: Tensor, out: Tensor, sign: float) -> None:
    tokens, _, heads, dim = qkv.shape
    count, tile = 3 * tokens * heads, row_tile(dim // 2, 1024)
    grid, sizes = (cdiv(count, tile["ROWS"]),), {"HEADS": heads, "HALF": dim // 2}
    launch(_kernel, grid, qkv, angles, out, count, sign, IN_PLACE=out is qkv, **sizes, **tile)


def _reference(qkv: Tensor, angles: Tensor, out: Tensor, sign: float) -> None:
    cos, sin = angles.to(qkv.dtype)[:, None, None].unbind(3)
    turned = qkv[:, :2] * torch.cat([cos, cos], 3)
    (a, b), (first, second) = qkv[:, :2].chunk(2, 3), turned.chunk(2, 3)
    first.addcmul_(b, sin, value=-sign)
    second.addcmul_(a, sin, value=sign)
    out[:, :2], out[:, 2] = turned, qkv[:, 2]


# `out` may be `qkv`. A `sign` of -1 turns the other way.
rotate = Kernel(triton=_triton, numba="rotary.rotate", reference=_reference)


def _run(qkv: Tensor, angles: Tensor, sign: float) -> Tensor:
    rotate(qkv, angles, out := torch.empty_like(qkv), sign)
    return out


_op = define(
    "rotary_embedding(Tensor qkv, Tensor angles, float sign) -> Tensor",
    _run,
    lambda qkv, *_: qkv.new_empty(qkv.shape),
)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    _, angles, ctx.sign = inputs
    ctx.save_for_backward(angles)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
    return _op(upstream, *ctx.saved_tensors, -ctx.sign), None, None


_apply = differentiable(_op, _save, _differentiate)


def rotary_angles(positions: Tensor, dim: int, base: float = 10_000.0) -> Tensor:
    """The fp32 cosines and sines `[tokens, 2, dim / 2]` for integer `positions` `[tokens]`."""
    exponents = torch.arange(0, dim, 2, dtype=torch.float32, device=positions.device) / dim
    angles = positions[:, None].float() * (1 / base**exponents)
    return torch.stack([angles.cos(), angles.sin()], 1)


def rotary_embedding(qkv: Tensor, angles: Tensor) -> Tensor:
    """`qkv` with its queries and keys rotated by `angles`, from `rotary_angles`.

    The angles are constants, and every layer with the same base can share them.
    """
    dim = check_rows("qkv", qkv)
    if qkv.dim() != 4 or qkv.shape[1] != 3 or dim % 2:
        raise ValueError(f"qkv has shape {list(qkv.shape)}; expected [tokens, 3, heads, even]")
    check("angles", angles, (len(qkv), 2, dim // 2), qkv.device)
    if angles.requires_grad:
        raise ValueError("angles requires a gradient, but gets none. Detach it.")
    return _apply(qkv, angles, 1.0)
