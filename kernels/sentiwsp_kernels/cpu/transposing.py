"""Transposing a matrix on a CPU, a square of vectors at a time."""

from __future__ import annotations

from torch import Tensor

from .launching import Program, launch, programs_for, share
from .memory import Float32s, advance, load, store, transpose
from .vectors import LANES, jit

_STRIP = 256  # Rows of the source, whose lines then stay in the cache from one square to the next.


@jit
def _kernel(
    program: Program, x: Float32s, out: Float32s, rows: int, columns: int, adds: bool
) -> None:
    square, turned = program.scratch, advance(program.scratch, LANES * LANES)
    across = -(-columns // LANES)
    for task in share(program, -(-rows // _STRIP) * across):
        top, column = task // across * _STRIP, task % across * LANES
        width = min(LANES, columns - column)
        for row in range(top, min(top + _STRIP, rows), LANES):
            height = min(LANES, rows - row)
            for n in range(height):
                store(square, n * LANES, load(x, (row + n) * columns + column, width))
            transpose(square, LANES, turned, LANES)
            for n in range(width):
                at, v = (column + n) * rows + row, load(turned, n * LANES)
                store(out, at, v + load(out, at, height) if adds else v, height)


def transposed(x: Tensor, out: Tensor | None = None, adds: bool = False) -> Tensor:
    """The fp32 `x.T`, in a new tensor or in `out`. With `adds`, it is added to what `out` holds."""
    out = x.new_empty(x.shape[::-1]) if out is None else out
    launch(_kernel, programs_for(x), x.contiguous(), out, *x.shape, adds, scratch=2 * LANES * LANES)
    return out
