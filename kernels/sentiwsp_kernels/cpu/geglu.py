"""The gated GELU on a CPU."""

from __future__ import annotations

from torch import Tensor

from .gelu import normal
from .launching import Program, launch, programs_for, share
from .memory import Floats, load, store
from .vectors import LANES, jit


@jit
def _forward_kernel(program: Program, x: Floats, out: Floats, count: int, width: int) -> None:
    for row in share(program, count):
        for column in range(0, width, LANES):
            wide, left = 2 * row * width + column, width - column
            z, gate = load(x, wide, left), load(x, wide + width, left)
            store(out, row * width + column, z * normal(z)[0] * gate, left)


@jit
def _backward_kernel(
    program: Program, x: Floats, upstream: Floats, dx: Floats, out: Floats, count: int, width: int
) -> None:
    for row in share(program, count):
        for column in range(0, width, LANES):
            wide, left = 2 * row * width + column, width - column
            z, gate = load(x, wide, left), load(x, wide + width, left)
            g, (below, density) = load(upstream, row * width + column, left), normal(z)
            store(dx, wide, g * gate * (below + z * density), left)
            store(dx, wide + width, g * z * below, left)
            store(out, row * width + column, z * below * gate, left)


def forward(x: Tensor, out: Tensor) -> None:
    launch(_forward_kernel, programs_for(x), x, out, *out.shape)


def backward(x: Tensor, upstream: Tensor, dx: Tensor, out: Tensor | None) -> None:
    launch(_backward_kernel, programs_for(x), x, upstream, dx, out, *upstream.shape)
