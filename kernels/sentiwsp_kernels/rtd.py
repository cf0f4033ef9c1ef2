"""Replaced-token detection: projection, sigmoid-BCE, mask and reduction in one pass.

z = hidden . weight + bias              hidden [rows, H], weight [1, H], bias [1]
loss = mask * (softplus(z) - replaced * z)
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import as_rows, check, check_reduction, check_rows
from ._backend import Kernel, cdiv, define, differentiable, jit, launch, row_tile, tl
from ._chunked import grad_dtype
from .sums import add_up, partial_sums


@jit
def _forward_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    replaced: tl.tensor,
    mask: tl.tensor,
    losses: tl.tensor,
    logits: tl.tensor,
    d_logits: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    inside = rows < count
    tile = inside[:, None] & (columns < width)[None, :]
    h = tl.load(hidden + rows[:, None] * width + columns[None, :], tile, 0.0).to(tl.float32)
    w = tl.load(weight + columns, columns < width, 0.0).to(tl.float32)
    z = tl.sum(h * w[None, :], 1) + tl.load(bias).to(tl.float32)
    y = tl.load(replaced + rows, inside, 0).to(tl.float32)
    counted = inside
    if mask is not None:
        counted = tl.load(mask + rows, inside, 0) != 0
    loss = tl.where(counted, tl.maximum(z, 0.0) - y * z + tl.log(1 + tl.exp(-tl.abs(z))), 0.0)
    tl.store(logits + rows, z, inside)
    tl.store(d_logits + rows, tl.where(counted, tl.sigmoid(z) - y, 0.0), inside)
    tl.store(losses + rows, loss, inside)


@jit
def _total_kernel(
    losses: tl.tensor,
    mask: tl.tensor,
    total: tl.tensor,
    divisor: tl.tensor,
    count: tl.tensor,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sums, counted = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        sums += tl.load(losses + rows, rows < count, 0.0)
        if mask is not None:
            counted += (tl.load(mask + rows, rows < count, 0) != 0).to(tl.int32)
        else:
            counted += (rows < count).to(tl.int32)
    by = tl.maximum(tl.sum(counted) * MEAN, 1).to(tl.float32)
    tl.store(total, tl.sum(sums) / by)
    tl.store(divisor, by)


@jit
def _backward_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    d_logits: tl.tensor,
    upstream: tl.tensor,
    divisor: tl.tensor,
    d_hidden: tl.tensor,
    partial: tl.tensor,
    upstream_stride: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    w = tl.load(weight + columns, columns < width, 0.0).to(tl.float32)
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_bias = tl.zeros((ROWS,), tl.float32)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)
        inside = rows < count
        dz = tl.load(d_logits + rows, inside, 0.0)
        dz *= tl.load(upstream + rows * upstream_stride, inside, 0.0) / tl.load(divisor)
        at = rows[:, None] * width + columns[None, :]
        tile = inside[:, None] & (columns < width)[None, :]
        h = tl.load(hidden + at, tile & (dz != 0)[:, None], 0.0).to(tl.float32)
        tl.store(d_hidden + at, dz[:, None] * w[None, :], tile)
        d_weight += dz[:, None] * h
        d_bias += dz
    mine = partial + tl.program_id(0) * (width + 1)
    tl.store(mine + columns, tl.sum(d_weight, 0), columns < width)
    tl.store(mine + width, tl.sum(d_bias))


def _forward_triton(hidden: Tensor, *tensors: Tensor | None) -> None:
    tile = row_tile(hidden.shape[1], 4096)
    grid = (cdiv(len(hidden), tile["ROWS"]),)
    launch(_forward_kernel, grid, hidden, *tensors, *hidden.shape, **tile)


def _total_triton(
    losses: Tensor, mask: Tensor | None, total: Tensor, divisor: Tensor, mean: bool
) -> None:
    options = {"MEAN": int(mean), "BLOCK": 4096, "num_warps": 16}
    launch(_total_kernel, (1,), losses, mask, total, divisor, len(losses), **options)


def _backward_triton(
    hidden: Tensor, weight: Tensor, d_logits: Tensor, upstream: Tensor, *rest: Tensor
) -> None:
    grid, tile = (len(rest[-1]),), row_tile(hidden.shape[1], 4096)
    tensors = hidden, weight, d_logits, upstream, *rest
    launch(_backward_kernel, grid, *tensors, upstream.dim(), *hidden.shape, **tile)


def _forward_reference(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    replaced: Tensor,
    mask: Tensor | None,
    losses: Tensor,
    logits: Tensor,
    d_logits: Tensor,
) -> None:
    dtype, y = grad_dtype(hidden.dtype), replaced.float()
    torch.add(F.linear(hidden.to(dtype), weight.to(dtype))[:, 0].float(), bias, out=logits)
    losses.copy_(F.binary_cross_entropy_with_logits(logits, y, reduction="none"))
    torch.sub(logits.sigmoid(), y, out=d_logits)
    if mask is not None:
        losses.masked_fill_(~mask, 0)
        d_logits.masked_fill_(~mask, 0)


def _total_reference(
    losses: Tensor, mask: Tensor | None, total: Tensor, divisor: Tensor, mean: bool
) -> None:
    divisor.fill_(1 if not mean else len(losses) if mask is None else mask.count_nonzero())
    torch.div(losses.sum(), divisor.clamp_min_(1), out=total)


def _backward_reference(
    hidden: Tensor,
    weight: Tensor,
    d_logits: Tensor,
    upstream: Tensor,
    divisor: Tensor,
    d_hidden: Tensor,
    partial: Tensor,
) -> None:
    dtype, dz = grad_dtype(hidden.dtype), d_logits * (upstream / divisor)
    column = dz.to(dtype)[:, None]
    d_weight = column.T @ hidden.to(dtype) if hidden.is_cpu else None
    # Zero times a NaN in a masked row is NaN. A CPU can look first, and so save a pass over the rows.
    if d_weight is None or not math.isfinite(d_weight.sum()):
        d_weight = column.T @ hidden.to(dtype).where(column != 0, 0)
    torch.cat([d_weight[0].float(), dz.sum()[None]], out=partial[0])
    torch.mul(column, weight.to(dtype), out=d_hidden)


_forward = Kernel(triton=_forward_triton, numba="rtd.forward", reference=_forward_reference)
_total = Kernel(triton=_total_triton, numba="rtd.add_losses", reference=_total_reference)
_backward = Kernel(triton=_backward_triton, numba="rtd.backward", reference=_backward_reference)


def _outputs(hidden: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The loss, the logits, their gradients, and what the sum of the losses was divided by."""
    rows, reduction = hidden.shape[:1], rest[-1]
    shapes = rows if reduction == "none" else (), rows, rows, ()
    return tuple(hidden.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, mask, reduction = arguments
    loss, logits, d_logits, divisor = outputs = _outputs(*arguments)
    losses = loss if reduction == "none" else torch.empty_like(logits)
    _forward(*tensors, mask, losses, logits, d_logits)
    if reduction == "none":
        divisor.fill_(1)
    else:
        _total(losses, mask, loss, divisor, reduction == "mean")
    return outputs


def _gradients(hidden: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Those of the states, and of the weight with the bias after it."""
    return hidden.new_empty(hidden.shape), weight.new_empty(hidden.shape[1] + 1)


def _run_backward(hidden: Tensor, weight: Tensor, d_logits: Tensor, *rest: Any) -> Any:
    d_hidden, d_head = _gradients(hidden, weight)
    partial = d_logits.new_empty(partial_sums(hidden, 2), len(d_head))
    _backward(hidden, weight, d_logits, *rest, d_hidden, partial)
    add_up(partial, d_head)
    return d_hidden, d_head


_forward_op = define(
    "rtd_loss(Tensor hidden, Tensor weight, Tensor bias, Tensor replaced, Tensor? mask,"
    " str reduction) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_forward,
    _outputs,
)
_backward_op = define(
    "rtd_loss_backward(Tensor hidden, Tensor weight, Tensor d_logits, Tensor upstream,"
    " Tensor divisor) -> (Tensor, Tensor)",
    _run_backward,
    _gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], *output[2:])


def _differentiate(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    *tensors, divisor = ctx.saved_tensors
    d_hidden, d_head = _backward_op(*tensors, upstream, divisor)
    return d_hidden, d_head[None, :-1], d_head[-1:], None, None, None


_apply = differentiable(_forward_op, _save, _differentiate)


def rtd_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    replaced: Tensor,
    *,
    mask: Tensor | None = None,
    reduction: str = "mean",
    return_logits: bool = False,
    return_predictions: bool = False,
) -> Any:
    """ELECTRA's detection loss, in fp32, from the states that enter the head's last layer.

    `hidden` is `[..., H]`, `weight` `[1, H]` and `bias` `[1]`. `replaced` and `mask` are bool
    `[...]`; only positions where `mask` is true count, and the mean over none is 0.
    `return_logits` adds the logits `[...]`, which carry no gradient. `return_predictions` adds,
    last, whether each token is taken for replaced.
    """
    width, shape, device = check_rows("hidden", hidden), hidden.shape[:-1], hidden.device
    check("weight", weight, (1, width), device)
    check("bias", bias, (1,), device)
    check("replaced", replaced, shape, device, (torch.bool,))
    check_reduction(reduction)
    if mask is not None:
        check("mask", mask, shape, device, (torch.bool,))
        mask = mask.reshape(-1)
    rows = as_rows(hidden)
    loss, logits, *_ = _apply(rows, weight, bias, replaced.reshape(-1), mask, reduction)
    results = [loss.view(shape) if reduction == "none" else loss]
    results += [logits.view(shape)] if return_logits else []
    results += [logits.view(shape) > 0] if return_predictions else []
    return tuple(results) if len(results) > 1 else results[0]
