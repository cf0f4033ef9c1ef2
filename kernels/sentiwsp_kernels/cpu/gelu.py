"""Bias and GELU on a CPU."""

from __future__ import annotations

from torch import Tensor

from ..gelu import tail_over_density
from .launching import Program, launch, programs_for, share
from .memory import Float32s, Floats, advance, load, store
from .sums import add_to, clear
from .vectors import LANES, LOG2_E, Vector, absolute, exp2, inline, jit, where

inline(tail_over_density)  # Lets Numba compile the function that Triton's kernels call too.


@inline
def normal(z: Vector) -> tuple[Vector, Vector]:
    """The standard normal's distribution function and its density."""
    density = exp2(z * z * (-0.5 * LOG2_E)) * 0.3989422804014327
    tail = density * tail_over_density(absolute(z))
    return where(z < 0, tail, 1 - tail), density


@jit
def _forward_kernel(
    program: Program, x: Floats, bias: Floats, out: Floats, count: int, width: int
) -> None:
    for row in share(program, count):
        for column in range(0, width, LANES):
            at, left = row * width + column, width - column
            z = load(x, at, left) + load(bias, column, left)
            store(out, at, z * normal(z)[0], left)


@jit
def _backward_kernel(
    program: Program,
    x: Floats,
    bias: Floats,
    upstream: Floats,
    dx: Floats,
    partial: Float32s,
    out: Floats,
    count: int,
    width: int,
) -> None:
    sums = advance(partial, program.number * width)
    clear(sums, width)
    for row in share(program, count):
        for column in range(0, width, LANES):
            at, left = row * width + column, width - column
            z = load(x, at, left) + load(bias, column, left)
            below, density = normal(z)
            dz = load(upstream, at, left) * (below + z * density)
            store(dx, at, dz, left)
            store(out, at, z * below, left)
            add_to(sums, column, dz, left)


def forward(x: Tensor, bias: Tensor, out: Tensor) -> None:
    launch(_forward_kernel, programs_for(x), x, bias, out, *x.shape)


def backward(
    x: Tensor, bias: Tensor, upstream: Tensor, dx: Tensor, partial: Tensor, out: Tensor | None
) -> None:
    launch(_backward_kernel, len(partial), x, bias, upstream, dx, partial, out, *x.shape)
