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
from ._arguments import INTEGERS, check, check_labels, check_reduction, check_rows, product_dtype
from ._backend import Kernel, cdiv, define, form_for, jit, launch, power_of_two, tl
from .products import add_outer_sum, linear, plus_linear

# Every chunk adds to the gradient of the whole table, so a chunk needs about 1,000 rows of BERT's
# vocabulary before its products outweigh that.
_CPU_LOGITS = 2**25
_ALIGNMENT = 64
_BUCKET = 128  # The PyTorch sampler finds the bucket first, so it never sums along a whole row.


@jit
def _load_logits(
    row: tl.tensor, bias: tl.tensor, columns: tl.tensor, vocabulary: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    # Masking by the padded stride keeps the loads vectorised.
    x = tl.load(row + columns, columns < stride, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, columns < stride, 0.0).to(tl.float32)
    return tl.where(columns < vocabulary, x, float("-inf"))


@jit
def _row_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    uniform: tl.tensor,
    losses: tl.tensor,
    samples: tl.tensor,
    predictions: tl.tensor,
    vocabulary: tl.tensor,
    stride: tl.tensor,
    ignore_index: tl.tensor,
    WITH_GRADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * stride
    label = tl.load(labels + index)
    counted = label != ignore_index
    known = (label >= 0) & (label < vocabulary)
    target = tl.load(row + label, known, float("nan")).to(tl.float32)
    if bias is not None:
        target += tl.load(bias + label, known, 0.0).to(tl.float32)

    peak = tl.full((), -1e30, tl.float32)
    total = tl.zeros((), tl.float32)
    best = tl.zeros((), tl.int32)
    for start in range(0, vocabulary, BLOCK):
        x = _load_logits(row, bias, start + tl.arange(0, BLOCK), vocabulary, stride)
        new_peak = tl.maximum(peak, tl.max(x))
        if predictions is not None:
            best = tl.where(new_peak > peak, start + tl.argmax(x, 0), best)
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak))
        peak = new_peak
    tl.store(losses + index, tl.where(counted, peak - target + tl.log(total), 0.0))
    if predictions is not None:
        tl.store(predictions + index, best)
    tl.debug_barrier()  # Every thread has read the label's logit before one overwrites it.

    draw = tl.load(uniform + index) * total
    seen = tl.zeros((), tl.float32)
    sample = tl.zeros((), tl.int32)
    for start in range(0, vocabulary, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        e = tl.exp(_load_logits(row, bias, columns, vocabulary, stride) - peak)
        mass = tl.sum(e)
        # Rounding can leave this sum short of the draw, so the last of the mass is searched too.
        if (seen <= draw) & (mass > 0) & (tl.minimum(draw, 0.9999 * total) < seen + mass):
            before = seen + (tl.cumsum(e) - e)
            sample = tl.max(tl.where((before <= draw) & (e > 0), columns, 0))
        seen += mass
        if WITH_GRADS:
            derivative = e * (1 / total) - tl.where(columns == label, 1.0, 0.0)
            tl.store(row + columns, tl.where(counted, derivative, 0.0), columns < stride)
    tl.store(samples + index, sample)


def _rows_triton(logits: Tensor, *rest: Any) -> None:
    *tensors, vocabulary, ignore_index, with_grads = rest
    count, stride = logits.shape
    options = {"BLOCK": min(power_of_two(stride), 4096), "num_warps": 8, "maxnreg": 128}
    sizes = vocabulary, stride, ignore_index
    launch(_row_kernel, (count,), logits, *tensors, *sizes, WITH_GRADS=with_grads, **options)


def _draw(mass: Tensor, draw: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row's running sum passes `draw`, and how far into that entry the draw falls."""
    running = mass.cumsum(1)
    draw = draw.minimum(running[:, -1:] * 0.999999)
    index = torch.searchsorted(running, draw, right=True).clamp_max_(mass.shape[1] - 1)
    return index, (draw - (running - mass).gather(1, index)).clamp_min_(0)


def _rows_reference(
    logits: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    uniform: Tensor,
    losses: Tensor,
    samples: Tensor,
    predictions: Tensor | None,
    vocabulary: int,
    ignore_index: int,
    with_grads: bool,
) -> None:
    count = len(logits)
    counted, safe = labels != ignore_index, labels.clamp(0, vocabulary - 1)[:, None].long()
    unknown = counted & (safe[:, 0] != labels)
    if labels.is_cpu:
        check_labels(labels, vocabulary, ignore_index)
    step = min(max(2**20 // vocabulary, 1), count) if logits.is_cpu else count  # Stay in cache.
    scratch = losses.new_empty(step, cdiv(vocabulary, _BUCKET) * _BUCKET)
    scratch[:, vocabulary:] = -torch.inf
    for start in range(0, count, step):
        rows = slice(start, start + step)
        label = safe[rows]
        padded = scratch[: len(label)]
        x = padded[:, :vocabulary].copy_(logits[rows])
        if bias is not None:
            x += bias
        if predictions is not None:
            predictions[rows] = x.argmax(1)
        p = padded.softmax(1)
        # The largest probability gives the normaliser even where the label's own underflows.
        losses[rows] = x.amax(1) - x.gather(1, label)[:, 0] - p.amax(1).log()
        buckets = p.view(len(p), -1, _BUCKET)
        bucket, rest = _draw(buckets.sum(2), uniform[rows, None])
        place, _ = _draw(buckets.gather(1, bucket[:, :, None].expand(-1, 1, _BUCKET))[:, 0], rest)
        samples[rows] = (bucket * _BUCKET + place)[:, 0]
        if with_grads:
            logits[rows] = p.scatter_(1, label, p.gather(1, label) - 1)[:, :vocabulary]
    if with_grads and logits.is_cpu:  # Writing only the ignored rows saves a pass over the logits.
        logits.index_fill_(0, (~counted).nonzero()[:, 0], 0)
    elif with_grads:
        logits.masked_fill_(~counted[:, None], 0)
    samples.clamp_max_(vocabulary - 1)
    losses.masked_fill_(~counted, 0).masked_fill_(unknown, torch.nan)


# With `with_grads` it leaves the gradient of the logits in their place.
_row_pass = Kernel(triton=_rows_triton, numba="mlm.row_pass", reference=_rows_reference)


def _table_parts(weight: Tensor) -> list[slice]:
    """cuBLAS has its fast kernels for aligned sizes, so the last few rows get products of their own."""
    aligned = len(weight) // _ALIGNMENT * _ALIGNMENT
    splits = 0 < aligned < len(weight) and form_for(weight.device) == "triton"
    return [slice(aligned), slice(aligned, len(weight))] if splits else [slice(len(weight))]


def score_rows(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """Makes the logits and takes the row pass, whose other arguments are `rest`. Returns what that
    leaves in their place, which may have more columns than the vocabulary."""
    *tensors, ignore_index, with_grads = rest
    if len(parts := _table_parts(weight)) == 1:
        logits = linear(hidden, weight)
    else:
        padding = -len(weight) % _ALIGNMENT
        logits = hidden.new_empty(len(hidden), len(weight) + padding)
        bias = None if bias is None else F.pad(bias, (0, padding))
        for part in parts:
            linear(hidden, weight[part], out=logits[:, part])
    _row_pass(logits, bias, *tensors, len(weight), ignore_index, with_grads)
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

    `row_weights` [rows, 1] is the gradient of each row's loss. A row with none must be finite.
    """
    first, *others = parts = _table_parts(weight)
    d_hidden = linear(d_logits[:, first], weight[first].T)
    for part in others:
        d_hidden = plus_linear(d_hidden, d_logits[:, part], weight[part].T)
    weighted = torch.mul(hidden, row_weights, out=torch.empty_like(hidden))
    for part in parts:
        add_outer_sum(d_weight[part], d_logits[:, part], weighted, overwrite)
    d_bias = row_weights.new_empty(1, d_logits.shape[1])
    add_outer_sum(d_bias, row_weights.to(hidden.dtype), d_logits, overwrite=True)
    return d_hidden.mul_(row_weights), d_bias[0, : len(weight)]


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
    for start in range(0, count, step):
        rows = slice(start, start + step)
        outputs = losses[rows], samples[rows], predictions[rows] if predicts else None
        options = ignore_index, with_grads
        d_logits = score_rows(
            hidden[rows], weight, bias, labels[rows], uniform[rows], *outputs, *options
        )
        if with_grads:
            # An ignored row's gradient is zero, but zero times a NaN in its state would be NaN.
            h = hidden[rows].masked_fill(labels[rows, None] == ignore_index, 0)
            each = torch.ones_like(losses[rows]) if row_weights is None else row_weights[rows]
            d_hidden[rows], part = backward_products(
                d_logits, h, weight, each[:, None], d_weight, overwrite=start == 0
            )
            d_bias += part
        del d_logits  # The next chunk takes its memory.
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
