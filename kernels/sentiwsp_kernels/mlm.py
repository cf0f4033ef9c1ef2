"""The generator's head: cross-entropy and a sample from the softmax, in one pass over the logits.

    p = softmax(hidden @ weight.T + bias)   hidden [rows, H], weight [V, H], bias [V]
    loss = -log p[label]
    sample = the first id at which the running sum of p passes the row's uniform draw

A library product makes a chunk of logits. One row pass takes the loss and the sample from them, and
leaves their gradient, p - onehot(label), in their place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _chunked
from ._arguments import INTEGERS, check, check_reduction, check_rows, product_dtype
from ._backend import cdiv, define, jit, launch, power_of_two, tl

# Every chunk adds to the gradient of the whole table, so a chunk needs about 1,000 rows of BERT's
# vocabulary before its products outweigh that.
_CPU_LOGITS = 2**25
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
    for start in range(0, vocabulary, BLOCK):
        x = _load_logits(row, bias, start + tl.arange(0, BLOCK), vocabulary, stride)
        new_peak = tl.maximum(peak, tl.max(x))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak))
        peak = new_peak
    tl.store(losses + index, tl.where(counted, peak - target + tl.log(total), 0.0))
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
    ignore_index: int,
    with_grads: bool,
) -> None:
    count, vocabulary = logits.shape
    counted, safe = labels != ignore_index, labels.clamp(0, vocabulary - 1)[:, None].long()
    unknown = counted & (safe[:, 0] != labels)
    if labels.is_cpu and unknown.any():
        raise ValueError(f"labels holds {labels[unknown][0]}; expected 0 to {vocabulary - 1}")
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


def _by_chunks(
    row_pass: Callable[..., None],
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    uniform: Tensor,
    ignore_index: int,
    row_weights: Tensor | None,
    summed: bool,
    with_grads: bool,
) -> tuple[Tensor, ...]:
    count, columns = len(hidden), len(weight)
    losses, samples = uniform.new_empty(count), uniform.new_empty(count, dtype=torch.int64)
    d_hidden = hidden.new_empty(hidden.shape if with_grads else 0)
    d_weight, d_bias = None, uniform.new_zeros(columns if with_grads else 0)
    step = _chunked.chunk_rows(columns, hidden.device, _CPU_LOGITS)
    buffer = hidden.new_empty(min(step, count), columns)
    for start in range(0, count, step):
        rows = slice(start, start + step)
        h = hidden[rows]
        d_logits = torch.mm(h, weight.T, out=buffer[: len(h)])
        row_pass(d_logits, labels[rows], uniform[rows], losses[rows], samples[rows])
        if not with_grads:
            continue
        torch.mm(d_logits, weight, out=d_hidden[rows])
        # An ignored row's gradient is zero, but zero times a NaN in its state would be NaN.
        h = h.masked_fill(labels[rows, None] == ignore_index, 0)
        if row_weights is None:
            d_bias += d_logits.sum(0, dtype=torch.float32)
        else:
            w = row_weights[rows, None]
            d_hidden[rows] *= w
            d_bias += (w.T.to(h.dtype) @ d_logits)[0]
            h = (h * w).to(h.dtype)
        d_weight = _chunked.add_product(d_weight, d_logits.T, h)
    if d_weight is None:
        d_weight = weight.new_zeros(weight.shape if with_grads else 0)
    return losses.sum() if summed else losses, samples, d_hidden, d_weight, d_bias


def _triton(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    uniform: Tensor,
    ignore_index: int,
    row_weights: Tensor | None,
    summed: bool,
    with_grads: bool,
) -> tuple[Tensor, ...]:
    vocabulary, dtype = len(weight), _chunked.grad_dtype(hidden.dtype)
    if padding := -vocabulary % 64:  # Unaligned rows keep cuBLAS off its fast kernels.
        weight = F.pad(weight, (0, 0, 0, padding))
        bias = None if bias is None else F.pad(bias, (0, padding))

    def row_pass(logits: Tensor, *rest: Tensor) -> None:
        launch(
            _row_kernel,
            (len(logits),),
            logits,
            bias,
            *rest,
            vocabulary,
            len(weight),
            ignore_index,
            WITH_GRADS=with_grads,
            BLOCK=min(power_of_two(len(weight)), 4096),
            num_warps=8,
            maxnreg=128,
        )

    loss, samples, d_hidden, d_weight, d_bias = _by_chunks(
        row_pass, hidden, weight, labels, uniform, ignore_index, row_weights, summed, with_grads
    )
    return loss, samples, d_hidden.to(dtype), d_weight[:vocabulary].to(dtype), d_bias[:vocabulary]


def _reference(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    uniform: Tensor,
    ignore_index: int,
    row_weights: Tensor | None,
    summed: bool,
    with_grads: bool,
) -> tuple[Tensor, ...]:
    dtype = _chunked.grad_dtype(hidden.dtype)
    bias = None if bias is None else bias.float()
    if with_grads and row_weights is None:  # On a CPU a product sums bf16 rows faster than `sum`.
        row_weights = torch.ones_like(uniform)

    def row_pass(logits: Tensor, labels: Tensor, uniform: Tensor, *out: Tensor) -> None:
        _rows_reference(logits, bias, labels, uniform, out[0], out[1], ignore_index, with_grads)

    loss, samples, d_hidden, d_weight, d_bias = _by_chunks(
        row_pass,
        hidden.to(dtype),
        weight.to(dtype),
        labels,
        uniform,
        ignore_index,
        row_weights,
        summed,
        with_grads,
    )
    return loss, samples, d_hidden, d_weight.to(dtype), d_bias


def _fake(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    rows, (*_, summed, with_grads) = hidden.shape[:1], rest
    dtype = _chunked.grad_dtype(hidden.dtype)
    return (
        hidden.new_empty(() if summed else rows, dtype=torch.float32),
        hidden.new_empty(rows, dtype=torch.int64),
        hidden.new_empty(hidden.shape if with_grads else 0, dtype=dtype),
        hidden.new_empty(weight.shape if with_grads else 0, dtype=dtype),
        hidden.new_empty(weight.shape[0] if with_grads else 0, dtype=torch.float32),
    )


_op = define(
    "mlm_loss_and_sample(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor uniform,"
    " int ignore_index, Tensor? row_weights, bool summed, bool with_grads)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    triton=_triton,
    reference=_reference,
    fake=_fake,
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
) -> tuple[Tensor, Tensor]:
    """The fp32 cross-entropy of a vocabulary head, and one int64 id `[...]` drawn from each softmax.

    `hidden` is `[..., H]`, `weight` `[V, H]`, `bias` `[V]` or None, and `labels` `[...]`. An ignored
    position adds no loss but is still sampled, so select the masked positions first. Any other label
    outside the vocabulary raises in the PyTorch implementation on a CPU, and elsewhere makes the loss NaN.
    `uniform` `[...]`, in [0, 1], replaces the draws from torch's generator.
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
    loss, samples, *_ = _apply(
        hidden.reshape(-1, width).to(dtype),
        weight.to(dtype),
        bias,
        labels.reshape(-1),
        uniform.reshape(-1),
        ignore_index,
        None,
        reduction != "none",
        _chunked.wants_grads(reduction, hidden, weight, bias),
    )
    if reduction == "none":
        loss = loss.view(shape)
    elif reduction == "mean":
        loss = loss / (labels != ignore_index).sum().clamp_min(1)
    return loss, samples.view(shape)
