"""Replaced-token detection on a CPU."""

from __future__ import annotations

import math

from torch import Tensor

from .launching import Program, launch, programs_for, share
from .memory import Bools, Float32s, Floats, advance, given, load, store
from .sums import add_to, clear
from .vectors import LANES, full, jit, sum_lanes


@jit
def _forward_kernel(
    program: Program,
    hidden: Floats,
    weight: Floats,
    bias: Floats,
    replaced: Bools,
    mask: Bools,
    losses: Float32s,
    logits: Float32s,
    d_logits: Float32s,
    count: int,
    width: int,
) -> None:
    for row in share(program, count):
        sums, others = load(bias, 0, 1), full(0)  # Two sums, so that neither waits for itself.
        for column in range(0, width, LANES):
            left = width - column
            product = load(hidden, row * width + column, left) * load(weight, column, left)
            sums, others = others, sums + product
        logits[row] = z = sum_lanes(sums + others)
        losses[row] = d_logits[row] = 0
        if not given(mask) or mask[row]:
            y, small = replaced[row] != 0, math.exp(-abs(z))
            losses[row] = max(z, 0) - y * z + math.log(1 + small)
            d_logits[row] = (small if z < 0 else 1) / (1 + small) - y


@jit
def _total_kernel(
    _: Program,
    losses: Float32s,
    mask: Bools,
    total: Float32s,
    divisor: Float32s,
    count: int,
    mean: bool,
) -> None:
    summed, counted = 0.0, 0
    for row in range(count):
        summed += losses[row]
        counted += not given(mask) or mask[row] != 0
    divisor[0] = max(counted, 1) if mean else 1
    total[0] = summed / divisor[0]


@jit
def _backward_kernel(
    program: Program,
    hidden: Floats,
    weight: Floats,
    d_logits: Float32s,
    upstream: Float32s,
    divisor: Float32s,
    d_hidden: Floats,
    partial: Float32s,
    upstream_stride: int,
    count: int,
    width: int,
) -> None:
    sums = advance(partial, program.number * (width + 1))
    clear(sums, width + 1)
    for row in share(program, count):
        dz = d_logits[row] * upstream[row * upstream_stride] / divisor[0]
        for column in range(0, width, LANES):
            at, left = row * width + column, width - column
            store(d_hidden, at, load(weight, column, left) * dz, left)
            # A masked row may hold NaN.
            add_to(sums, column, (load(hidden, at, left) if dz != 0 else full(0)) * dz, left)
        sums[width] += dz


def forward(hidden: Tensor, *tensors: Tensor | None) -> None:
    launch(_forward_kernel, programs_for(hidden), hidden, *tensors, *hidden.shape)


def add_losses(
    losses: Tensor, mask: Tensor | None, total: Tensor, divisor: Tensor, mean: bool
) -> None:
    launch(_total_kernel, 1, losses, mask, total, divisor, losses.shape[0], mean)


def backward(
    hidden: Tensor,
    weight: Tensor,
    d_logits: Tensor,
    upstream: Tensor,
    divisor: Tensor,
    d_hidden: Tensor,
    partial: Tensor,
) -> None:
    tensors = hidden, weight, d_logits, upstream, divisor, d_hidden, partial
    launch(_backward_kernel, len(partial), *tensors, upstream.dim(), *hidden.shape)
