"""The generator's head: cross-entropy and a sample from the softmax, in one pass over the logits.

    p = softmax(hidden @ weight.T + bias)   hidden [rows, H], weight [V, H], bias [V]
    loss = -log p[label]
    sample = the first id at which the running sum of p passes the row's uniform draw

A library product makes a chunk of logits. One row pass takes the loss and the sample from them, and
leaves their gradient, p - onehot(label), in their place.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _chunked
from ._arguments import INTEGERS, check, check_reduction, check_rows, product_dtype
from ._backend import define, form_for
from ._mlm_rows import row_pass
from .products import add_outer_sum, linear, plus_linear

# Every chunk adds to the gradient of the whole table, so a chunk needs about 1,000 rows of BERT's
# vocabulary before its products outweigh that.
_CPU_LOGITS = 2**25
_ALIGNMENT = 64


def _table_parts(weight: Tensor) -> list[slice]:
    """cuBLAS has its fast kernels for aligned sizes, so the last few rows get products of their own."""
    aligned = len(weight) // _ALIGNMENT * _ALIGNMENT
    splits = 0 < aligned < len(weight) and form_for(weight.device) == "triton"
    return [slice(aligned), slice(aligned, len(weight))] if splits else [slice(len(weight))]


def score_rows(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any, spare: Tensor | None = None
) -> Tensor:
    """Makes the logits and takes the row pass, whose other arguments are `rest`. Returns what that
    leaves in their place, which may have more columns than the vocabulary. `spare` is an earlier
    result, whose memory it may take."""
    *tensors, ignore_index, with_grads = rest
    logits = None if spare is None else spare[: len(hidden)]
    if len(parts := _table_parts(weight)) == 1:
        logits = linear(hidden, weight, out=logits)
    else:
        padding = -len(weight) % _ALIGNMENT
        if logits is None:
            logits = hidden.new_empty(len(hidden), len(weight) + padding)
        bias = None if bias is None else F.pad(bias, (0, padding))
        for part in parts:
            linear(hidden, weight[part], out=logits[:, part])
    row_pass(logits, bias, *tensors, len(weight), ignore_index, with_grads)
    return logits


def backward_products(
    d_logits: Tensor,
    hidden: Tensor,
    weight: Tensor,
    row_weights: Tensor,
    d_weight: Tensor,
    overwrite: bool = False,
) -> tuple[Tensor, Tensor]:
    """Adds to `d_weight`, and returns the gradients of `hidden` and the bias.

    `row_weights` is the gradient of each row's loss, as [rows, 1] or as [1] for them all. A row of
    `hidden` must be finite even if it is ignored.
    """
    first, *others = parts = _table_parts(weight)
    d_hidden = linear(d_logits[:, first], weight[first].T)
    for part in others:
        d_hidden = plus_linear(d_hidden, d_logits[:, part], weight[part].T)
    weighted = torch.mul(hidden, row_weights, out=torch.empty_like(hidden))
    for part in parts:
        add_outer_sum(d_weight[part], d_logits[:, part], weighted, overwrite)
    alike, d_bias = row_weights.dim() == 1, row_weights.new_empty(1, d_logits.shape[1])
    each = hidden.new_ones(len(hidden), 1) if alike else row_weights.to(hidden.dtype)
    add_outer_sum(d_bias, each, d_logits, overwrite=True)
    d_bias = d_bias[0, : len(weight)]
    return d_hidden.mul_(row_weights), d_bias * row_weights if alike else d_bias


def _run(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    uniform: Tensor,
    ignore_index: int,
    predicts: bool,
    row_weights: Tensor | None,
    summed: bool,
    with_grads: bool,
) -> tuple[Tensor, ...]:
    count, dtype = len(hidden), _chunked.grad_dtype(hidden.dtype)
    if form_for(hidden.device) != "triton":
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    losses, samples = uniform.new_empty(count), uniform.new_empty(count, dtype=torch.int64)
    predictions = samples.new_empty(count if predicts else 0)
    step = _chunked.chunk_rows(len(weight), hidden.device, _CPU_LOGITS)
    d_hidden = hidden.new_empty(hidden.shape if with_grads else 0, dtype=dtype)
    d_bias = uniform.new_zeros(len(weight) if with_grads else 0)
    d_weight = _chunked.total_over_chunks(weight, count, step) if with_grads else d_hidden.clone()
    d_logits = None
    for start in range(0, count, step):
        rows = slice(start, start + step)
        outputs = losses[rows], samples[rows], predictions[rows] if predicts else None
        options = ignore_index, with_grads
        d_logits = score_rows(
            hidden[rows],
            weight,
            bias,
            labels[rows],
            uniform[rows],
            *outputs,
            *options,
            spare=d_logits,
        )
        if with_grads:
            # An ignored row's gradient is zero, but zero times a NaN in its state would be NaN.
            h = hidden[rows].masked_fill(labels[rows, None] == ignore_index, 0)
            each = losses.new_ones(1) if row_weights is None else row_weights[rows, None]
            d_hidden[rows], part = backward_products(
                d_logits, h, weight, each, d_weight, overwrite=start == 0
            )
            d_bias += part
    gradients = d_hidden, d_weight.to(dtype), d_bias
    return losses.sum() if summed else losses, samples, predictions, *gradients


def _fake(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    rows, (*_, predicts, _row_weights, summed, with_grads) = hidden.shape[:1], rest
    dtype = _chunked.grad_dtype(hidden.dtype)
    return (
        hidden.new_empty(() if summed else rows, dtype=torch.float32),
        hidden.new_empty(rows, dtype=torch.int64),
        hidden.new_empty(rows if predicts else 0, dtype=torch.int64),
        hidden.new_empty(hidden.shape if with_grads else 0, dtype=dtype),
        hidden.new_empty(weight.shape if with_grads else 0, dtype=dtype),
        hidden.new_empty(weight.shape[0] if with_grads else 0, dtype=torch.float32),
    )


_op = define(
    "mlm_loss_and_sample(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor uniform,"
    " int ignore_index, bool predicts, Tensor? row_weights, bool summed, bool with_grads)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run,
    _fake,
)
_apply = _chunked.with_gradient(_op)


def mlm_loss_and_sample(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    uniform: Tensor | None = None,
    return_predictions: bool = False,
) -> tuple[Tensor, ...]:
    """The fp32 cross-entropy of a vocabulary head, and one int64 id `[...]` drawn from each softmax.

    `hidden` is `[..., H]`, `weight` `[V, H]`, `bias` `[V]` or None, and `labels` `[...]`. An ignored
    position adds no loss but is still sampled, so select the masked positions first. Any other label
    outside the vocabulary raises on a CPU, and makes the loss NaN on a GPU.
    `uniform` `[...]`, in [0, 1], replaces the draws from torch's generator. `return_predictions`
    adds the likeliest id `[...]`.
    """
    width, shape, device = check_rows("hidden", hidden), hidden.shape[:-1], hidden.device
    check_rows("weight", weight)
    check("weight", weight, (max(weight.shape[0], 1), width), device)
    if bias is not None:
        check("bias", bias, weight.shape[:1], device)
    check("labels", labels, shape, device, INTEGERS)
    check_reduction(reduction)
    if uniform is None:
        uniform = torch.rand(shape, dtype=torch.float32, device=device)
    check("uniform", uniform, shape, device, (torch.float32,))
    dtype = product_dtype(hidden, weight)
    loss, samples, predictions, *_ = _apply(
        hidden.reshape(-1, width).to(dtype),
        weight.to(dtype),
        bias,
        labels.reshape(-1),
        uniform.reshape(-1),
        ignore_index,
        return_predictions,
        None,
        reduction != "none",
        _chunked.wants_grads(reduction, hidden, weight, bias),
    )
    if reduction == "none":
        loss = loss.view(shape)
    elif reduction == "mean":
        loss = loss / (labels != ignore_index).sum().clamp_min(1)
    return loss, samples.view(shape), *([predictions.view(shape)] if return_predictions else [])
