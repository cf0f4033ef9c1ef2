"""Sums in fp32 memory on a CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from .launching import Program, launch, programs_for, share
from .memory import Float32s, Floats, load, store
from .vectors import LANES, Vector, full, inline, jit, sum_lanes

_RUN = 4096  # Values whose squares are added up in fp32, before their sum joins the others in fp64.


@inline
def add_to(sums: Float32s, index: int, x: Vector, left: int) -> None:
    store(sums, index, load(sums, index, left) + x, left)


@inline
def clear(sums: Float32s, count: int) -> None:
    for index in range(0, count, LANES):
        store(sums, index, full(0), count - index)


@jit
def _accumulate_kernel(
    program: Program,
    total: Floats,
    before: Floats,
    values: Floats,
    more: Floats,
    scale: float,
    count: int,
) -> None:
    for vector in share(program, -(-count // LANES)):
        at = vector * LANES
        left = min(count - at, LANES)
        v = load(values, at, left) + load(more, at, left)
        store(total, at, load(before, at, left) + v * scale, left)


@jit
def _squares_kernel(program: Program, x: Floats, out: Float32s, count: int) -> None:
    total = 0.0
    for run in share(program, -(-count // _RUN)):
        sums = full(0)
        for at in range(run * _RUN, min(run * _RUN + _RUN, count), LANES):
            v = load(x, at, min(count - at, LANES))
            sums += v * v
        total += sum_lanes(sums)
    out[program.number] = total


def accumulate(total: Tensor, values: Tensor, scale: Tensor | None, overwrite: bool) -> None:
    factor, before = 1.0 if scale is None else scale.item(), None if overwrite else total
    launch(
        _accumulate_kernel, programs_for(total), total, before, values, None, factor, total.numel()
    )


def add_halves(total: Tensor, halves: Tensor, overwrite: bool) -> None:
    tensors = total, None if overwrite else total, halves[0], halves[1]
    launch(_accumulate_kernel, programs_for(total), *tensors, 1.0, total.numel())


def sums_of_squares(x: Tensor) -> Tensor:
    out = x.new_empty(64, dtype=torch.float32)  # The same on any number of threads.
    launch(_squares_kernel, len(out), x, out, len(x))
    return out
