"""Replaced-token detection: projection, sigmoid-BCE, mask and reduction in one pass.

z = hidden . weight + bias              hidden [rows, H], weight [1, H], bias [1]
loss = mask * (softplus(z) - replaced * z)
"""

from __future__ import annotations

import math
from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import check, check_reduction, check_rows
from ._backend import cdiv, define, differentiable, jit, launch, reducing_programs, row_tile, tl
from ._chunked import grad_dtype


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
    partial: tl.tensor,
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
    if partial is not None:
        tl.store(partial + tl.program_id(0), tl.sum(loss))
    else:
        tl.store(losses + rows, loss, inside)


@jit
def _backward_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    d_logits: tl.tensor,
    upstream: tl.tensor,
    upstream_stride: tl.tensor,
    d_hidden: tl.tensor,
    partial: tl.tensor,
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
        dz *= tl.load(upstream + rows * upstream_stride, inside, 0.0)
        at = rows[:, None] * width + columns[None, :]
        tile = inside[:, None] & (columns < width)[None, :]
        h = tl.load(hidden + at, tile & (dz != 0)[:, None], 0.0).to(tl.float32)
        tl.store(d_hidden + at, dz[:, None] * w[None, :], tile)
        d_weight += dz[:, None] * h
        d_bias += dz
    mine = partial + tl.program_id(0) * (width + 1)
    tl.store(mine + columns, tl.sum(d_weight, 0), columns < width)
    tl.store(mine + width, tl.sum(d_bias))


def _forward_triton(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    replaced: Tensor,
    mask: Tensor | None,
    summed: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    count, width = hidden.shape
    tile = row_tile(width, 4096)
    programs = cdiv(count, tile["ROWS"])
    out = hidden.new_empty(programs if summed else count, dtype=torch.float32)
    logits, d_logits = out.new_empty(count), out.new_empty(count)
    launch(
        _forward_kernel,
        (programs,),
        hidden,
        weight,
        bias,
        replaced,
        mask,
        out,
        logits,
        d_logits,
        out if summed else None,
        count,
        width,
        **tile,
    )
    return out.sum() if summed else out, logits, d_logits


def _backward_triton(
    hidden: Tensor, weight: Tensor, d_logits: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    count, width = hidden.shape
    tile = row_tile(width, 4096)
    programs = reducing_programs(cdiv(count, tile["ROWS"]))
    d_hidden, partial = torch.empty_like(hidden), d_logits.new_empty(programs, width + 1)
    launch(
        _backward_kernel,
        (programs,),
        hidden,
        weight,
        d_logits,
        upstream,
        upstream.dim(),
        d_hidden,
        partial,
        count,
        width,
        **tile,
    )
    return d_hidden, partial.sum(0)


def _forward_reference(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    replaced: Tensor,
    mask: Tensor | None,
    summed: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, y = grad_dtype(hidden.dtype), replaced.float()
    logits = F.linear(hidden.to(dtype), weight.to(dtype))[:, 0].float().add_(bias)
    losses = F.binary_cross_entropy_with_logits(logits, y, reduction="none")
    d_logits = logits.sigmoid().sub_(y)
    if mask is not None:
        losses, d_logits = losses.where(mask, 0.0), d_logits.where(mask, 0.0)
    return losses.sum() if summed else losses, logits, d_logits


def _backward_reference(
    hidden: Tensor, weight: Tensor, d_logits: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    dtype, dz = grad_dtype(hidden.dtype), d_logits * upstream
    column = dz.to(dtype)[:, None]
    d_weight = column.T @ hidden.to(dtype) if hidden.is_cpu else None
    # Zero times a NaN in a masked row is NaN. A CPU can look first, and so save a pass over the rows.
    if d_weight is None or not math.isfinite(d_weight.sum()):
        d_weight = column.T @ hidden.to(dtype).where(column != 0, 0)
    d_head = torch.cat([d_weight[0].float(), dz.sum()[None]])
    return (column @ weight.to(dtype)).to(hidden.dtype), d_head


def _forward_fake(hidden: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    rows, summed = hidden.shape[:1], rest[-1]
    return tuple(
        hidden.new_empty(s, dtype=torch.float32) for s in (() if summed else rows, rows, rows)
    )


_forward = define(
    "rtd_loss(Tensor hidden, Tensor weight, Tensor bias, Tensor replaced, Tensor? mask, bool summed)"
    " -> (Tensor, Tensor, Tensor)",
    triton=_forward_triton,
    reference=_forward_reference,
    fake=_forward_fake,
)
_backward = define(
    "rtd_loss_backward(Tensor hidden, Tensor weight, Tensor d_logits, Tensor upstream)"
    " -> (Tensor, Tensor)",
    triton=_backward_triton,
    reference=_backward_reference,
    fake=lambda h, w, d_logits, _: (h.new_empty(h.shape), d_logits.new_empty(h.shape[1] + 1)),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(inputs[0], inputs[1], output[2])


def _differentiate(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    d_hidden, d_head = _backward(*ctx.saved_tensors, upstream)
    return d_hidden, d_head[None, :-1], d_head[-1:], None, None, None


_apply = differentiable(_forward, _save, _differentiate)


@overload
def rtd_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    replaced: Tensor,
    *,
    mask: Tensor | None = ...,
    reduction: str = ...,
    return_logits: Literal[False] = ...,
) -> Tensor: ...
@overload
def rtd_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    replaced: Tensor,
    *,
    mask: Tensor | None = ...,
    reduction: str = ...,
    return_logits: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def rtd_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    replaced: Tensor,
    *,
    mask: Tensor | None = None,
    reduction: str = "mean",
    return_logits: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """ELECTRA's detection loss, in fp32, from the states that enter the head's last layer.

    `hidden` is `[..., H]`, `weight` `[1, H]` and `bias` `[1]`. `replaced` and `mask` are bool
    `[...]`; only positions where `mask` is true count, and the mean over none is 0.
    `return_logits` adds the logits `[...]`, which carry no gradient.
    """
    width, shape, device = check_rows("hidden", hidden), hidden.shape[:-1], hidden.device
    check("weight", weight, (1, width), device)
    check("bias", bias, (1,), device)
    check("replaced", replaced, shape, device, (torch.bool,))
    check_reduction(reduction)
    if mask is not None:
        check("mask", mask, shape, device, (torch.bool,))
        mask = mask.reshape(-1)
    rows = hidden.reshape(-1, width)
    loss, logits, _ = _apply(rows, weight, bias, replaced.reshape(-1), mask, reduction != "none")
    if reduction == "none":
        loss = loss.view(shape)
    elif reduction == "mean":
        loss = loss / (max(rows.shape[0], 1) if mask is None else mask.sum().clamp_min(1))
    return (loss, logits.view(shape)) if return_logits else loss
