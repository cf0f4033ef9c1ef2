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
        sums = load(bias, 0, 1)
        for column in range(0, width, LANES):
            left = width - column
            sums += load(hidden, row * width + column, left) * load(weight, column, left)
        logits[row] = z = sum_lanes(sums)
        losses[row] = d_logits[row] = 0
        if not given(mask) or mask[row]:
            y, small = replaced[row] != 0, math.exp(-abs(z))
            losses[row] = max(z, 0) - y * z + math.log(1 + small)
            d_logits[row] = (small if z < 0 else 1) / (1 + small) - y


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
