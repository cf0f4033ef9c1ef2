"""The end of a transformer block in one pass: bias, dropout, residual and LayerNorm.

total = residual + dropout(x + x_bias)      x, residual [rows, H]
out = layer_norm(total) * weight + bias     x_bias, weight, bias [H]

A post-norm model carries `out` on as its residual, and a pre-norm model carries `total`. With
`drops_out`, the kernels apply the dropout to `out` instead, as the embeddings need.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._arguments import check, check_rows
from ._backend import Kernel, cdiv, define, differentiable, jit, launch, row_tile, tl
from .dropout import dropped, keep_like, keyed_dropout, row_keys, threshold
from .sums import column_sums, partial_sums


@jit
def _forward_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    x_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    stats: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    site: tl.tensor,
    cut: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    DROPS_OUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    inside, real = rows < count, columns < width
    at, tile = rows[:, None] * width + columns[None, :], inside[:, None] & real[None, :]
    v = tl.load(x + at, tile, 0.0).to(tl.float32)
    if x_bias is not None:
        v += tl.load(x_bias + columns, real, 0.0).to(tl.float32)[None, :]
    if not DROPS_OUT:
        v = dropped(v, keys, rows, inside, columns, site, cut, gain)
    if residual is not None:
        v += tl.load(residual + at, tile, 0.0).to(tl.float32)
    # Round before taking the statistics, so that they describe what the backward pass reads.
    rounded = v.to(total.dtype.element_ty)
    tl.store(total + at, rounded, tile)
    v = rounded.to(tl.float32)
    mean = tl.sum(v, 1) / width
    v = tl.where(tile, v - mean[:, None], 0.0)
    rstd = 1 / tl.sqrt(tl.sum(v * v, 1) / width + eps)
    w = tl.load(weight + columns, real, 0.0).to(tl.float32)
    v = v * rstd[:, None] * w[None, :]
    if bias is not None:
        v += tl.load(bias + columns, real, 0.0).to(tl.float32)[None, :]
    if DROPS_OUT:
        v = dropped(v, keys, rows, inside, columns, site, cut, gain)
    tl.store(out + at, v, tile)
    tl.store(stats + rows, mean, inside)
    tl.store(stats + count + rows, rstd, inside)


@jit
def _backward_kernel(
    upstream: tl.tensor,
    d_total: tl.tensor,
    total: tl.tensor,
    stats: tl.tensor,
    weight: tl.tensor,
    keys: tl.tensor,
    dx: tl.tensor,
    d_residual: tl.tensor,
    partial: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    site: tl.tensor,
    cut: tl.tensor,
    gain: tl.tensor,
    DROPS_OUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    real = columns < width
    w = tl.load(weight + columns, real, 0.0).to(tl.float32)
    d_x_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    # Few programs leave few partial sums. Loading tiles ahead keeps the memory busy all the same.
    for start in tl.range(
        tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS, num_stages=STAGES
    ):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)
        inside = rows < count
        at, tile = rows[:, None] * width + columns[None, :], inside[:, None] & real[None, :]
        g = tl.load(upstream + at, tile, 0.0).to(tl.float32)
        if DROPS_OUT:
            g = dropped(g, keys, rows, inside, columns, site, cut, gain)
        rstd = tl.load(stats + count + rows, inside, 0.0)[:, None]
        v = tl.load(total + at, tile, 0.0).to(tl.float32)
        unit = (v - tl.load(stats + rows, inside, 0.0)[:, None]) * rstd
        d_weight += g * unit
        d_bias += g
        g *= w[None, :]
        d = (g - (tl.sum(g, 1)[:, None] + unit * tl.sum(g * unit, 1)[:, None]) / width) * rstd
        if d_total is not None:
            d += tl.load(d_total + at, tile, 0.0).to(tl.float32)
        if d_residual is not None:
            tl.store(d_residual + at, d, tile)
        if not DROPS_OUT:
            d = dropped(d, keys, rows, inside, columns, site, cut, gain)
        tl.store(dx + at, d, tile)
        d_x_bias += d
    mine = partial + tl.program_id(0) * 3 * width + columns
    tl.store(mine, tl.sum(d_x_bias, 0), real)
    tl.store(mine + width, tl.sum(d_weight, 0), real)
    tl.store(mine + 2 * width, tl.sum(d_bias, 0), real)


def _forward_triton(
    x: Tensor,
    residual: Tensor | None,
    x_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    keys: Tensor | None,
    out: Tensor,
    total: Tensor,
    stats: Tensor,
    site: int,
    p: float,
    eps: float,
    drops_out: bool = False,
) -> None:
    tensors = x, residual, x_bias, weight, bias, keys, out, total, stats
    tile, mask = row_tile(x.shape[1], 2048), (site, threshold(p), 1 / (1 - p))
    launch(
        _forward_kernel,
        (cdiv(len(x), tile["ROWS"]),),
        *tensors,
        *x.shape,
        *mask,
        eps,
        drops_out,
        **tile,
    )


def _backward_triton(
    upstream: Tensor,
    d_total: Tensor | None,
    total: Tensor,
    stats: Tensor,
    weight: Tensor,
    keys: Tensor | None,
    dx: Tensor,
    d_residual: Tensor | None,
    partial: Tensor,
    site: int,
    p: float,
    drops_out: bool = False,
) -> None:
    tensors = upstream, d_total, total, stats, weight, keys, dx, d_residual, partial
    # Three running sums a value: half the usual values to a thread keeps them in registers.
    tile, mask = (
        row_tile(total.shape[1], 4096) | {"num_warps": 16},
        (site, threshold(p), 1 / (1 - p)),
    )
    stages = 3 if tile["COLUMNS"] <= 4096 else 1  # Wider rows would not fit in shared memory.
    launch(
        _backward_kernel,
        (len(partial),),
        *tensors,
        *total.shape,
        *mask,
        drops_out,
        STAGES=stages,
        **tile,
    )


def _norm_dtype(x: Tensor) -> torch.dtype:
    """Only the CPU's LayerNorm takes 16-bit values with fp32 weights."""
    return x.dtype if x.is_cpu else torch.float32


def _forward_reference(
    x: Tensor,
    residual: Tensor | None,
    x_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    keys: Tensor | None,
    out: Tensor,
    total: Tensor,
    stats: Tensor,
    site: int,
    p: float,
    eps: float,
    drops_out: bool = False,
) -> None:
    y = x if x_bias is None else x + x_bias.to(x.dtype)
    gain = 1 if drops_out else 1 / (1 - p)
    if keys is not None and not drops_out:
        y = keep_like(y, keys, site, p).mul_(y)
    if residual is None:
        torch.mul(y, gain, out=total)
    else:
        torch.add(residual, y, alpha=gain, out=total)
    normal, mean, rstd = torch.native_layer_norm(
        total.to(_norm_dtype(total)),
        weight.shape,
        weight.float(),
        None if bias is None else bias.float(),
        eps,
    )
    out.copy_(keyed_dropout(normal, p, keys, site) if drops_out else normal)
    torch.cat([mean, rstd], out=stats.view(-1, 1))


def _backward_reference(
    upstream: Tensor,
    d_total: Tensor | None,
    total: Tensor,
    stats: Tensor,
    weight: Tensor,
    keys: Tensor | None,
    dx: Tensor,
    d_residual: Tensor | None,
    partial: Tensor,
    site: int,
    p: float,
    drops_out: bool = False,
) -> None:
    if drops_out:
        upstream, keys = keyed_dropout(upstream, p, keys, site), None
    dtype, w, mean, rstd = _norm_dtype(total), weight.float(), stats[0, :, None], stats[1, :, None]
    # The CPU's LayerNorm sums its weight's gradient in the values' dtype, so 16 bits would not do.
    d, _, _ = torch.ops.aten.native_layer_norm_backward(
        upstream.to(dtype), total.to(dtype), w.shape, mean, rstd, w, w, (True, False, False)
    )
    unit = total - mean.to(total.dtype)
    d_weight = column_sums(unit.mul_(rstd.to(total.dtype)).mul_(upstream))
    d_bias = column_sums(upstream)
    d = d if d_total is None else d.add_(d_total)
    if d_residual is not None:
        d_residual.copy_(d)
    dx.copy_(d if keys is None else d.mul_(keep_like(d, keys, site, p)).mul_(1 / (1 - p)))
    torch.cat([column_sums(dx), d_weight, d_bias], out=partial[0])


# `stats` [2, rows] gets each row's mean and inverse deviation. `total` may be `x`.
forward = Kernel(triton=_forward_triton, numba="layer_norm.forward", reference=_forward_reference)
# A row of `partial` is the gradients of `x_bias`, `weight` and `bias`. `dx` may be `total`.
backward = Kernel(
    triton=_backward_triton, numba="layer_norm.backward", reference=_backward_reference
)


def _forward_outputs(x: Tensor, residual: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty(x.shape),
        residual.new_empty(x.shape),
        x.new_empty(2, x.shape[0], dtype=torch.float32),
    )


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *tensors, site, p, eps = arguments
    outputs = _forward_outputs(*tensors)
    forward(*tensors, *outputs, site, p, eps)
    return outputs


def _run_backward(
    upstream: Tensor, d_total: Tensor | None, total: Tensor, stats: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    weight, keys, site, p = rest
    dx, d_residual = torch.empty_like(upstream), torch.empty_like(total)
    partial = stats.new_empty(partial_sums(total), 3 * len(weight))
    backward(upstream, d_total, total, stats, weight, keys, dx, d_residual, partial, site, p)
    return dx, d_residual, partial.sum(0).view(3, -1)


_forward_op = define(
    "dropout_add_layer_norm(Tensor x, Tensor residual, Tensor? x_bias, Tensor weight, Tensor? bias,"
    " Tensor? keys, int site, float p, float eps) -> (Tensor, Tensor, Tensor)",
    _run_forward,
    _forward_outputs,
)
_backward_op = define(
    "dropout_add_layer_norm_backward(Tensor upstream, Tensor? d_total, Tensor total, Tensor stats,"
    " Tensor weight, Tensor? keys, int site, float p) -> (Tensor, Tensor, Tensor)",
    _run_backward,
    lambda g, _d_total, x, stats, *_: (
        g.new_empty(x.shape),
        x.new_empty(x.shape),
        stats.new_empty(3, x.shape[1]),
    ),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, x_bias, weight, bias, keys, ctx.site, ctx.p, _ = inputs
    _, total, stats = output
    ctx.has_x_bias, ctx.has_bias, ctx.dtype = x_bias is not None, bias is not None, x.dtype
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(total, stats, weight, keys)


def _differentiate(
    ctx: Any, upstream: Tensor | None, d_total: Tensor | None, _: Any
) -> tuple[Tensor | None, ...]:
    total, *rest = ctx.saved_tensors
    if upstream is None:  # Only the total was used.
        upstream = torch.zeros_like(total, dtype=ctx.dtype)
    dx, d_residual, sums = _backward_op(upstream, d_total, total, *rest, ctx.site, ctx.p)
    d_x_bias, d_weight, d_bias = sums.unbind()
    d_x_bias, d_bias = d_x_bias if ctx.has_x_bias else None, d_bias if ctx.has_bias else None
    return dx, d_residual, d_x_bias, d_weight, d_bias, None, None, None, None


_apply = differentiable(_forward_op, _save, _differentiate)


def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    x_bias: Tensor | None = None,
    eps: float = 1e-12,
    dropout: float = 0.0,
    keys: Tensor | None = None,
    site: int = 0,
    prenorm: bool = False,
) -> Any:
    """`layer_norm(residual + dropout(x + x_bias))` for `[..., H]`, in the wider of their dtypes.

    With `prenorm` it returns that in the dtype of `x`, and also the sum, in the wider dtype.
    `keys`, random int32 `[...]`, and `site` fix the dropout mask; by default it follows torch's
    generator.
    """
    width, shape, device = check_rows("x", x), x.shape, x.device
    check("residual", residual, shape, device)
    check("weight", weight, (width,), device)
    for name, optional in (("bias", bias), ("x_bias", x_bias)):
        if optional is not None:
            check(name, optional, (width,), device)
    keys = row_keys(dropout, keys, site, shape[:-1], device)
    wider = torch.promote_types(x.dtype, residual.dtype)
    x, residual = x.reshape(-1, width), residual.reshape(-1, width).to(wider)
    out, total, _ = _apply(
        x if prenorm else x.to(wider), residual, x_bias, weight, bias, keys, site, dropout, eps
    )
    return (out.view(shape), total.view(shape)) if prenorm else out.view(shape)
