"""The row pass of `mlm.py`: from a row of logits, its loss, a sample and its gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._arguments import check_labels
from ._backend import Kernel, cdiv, jit, launch, power_of_two, tl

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
row_pass = Kernel(triton=_rows_triton, numba="mlm.row_pass", reference=_rows_reference)
