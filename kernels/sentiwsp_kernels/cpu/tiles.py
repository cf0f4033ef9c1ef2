"""A product of small fp32 matrices inside a kernel, where no library can be called."""

from __future__ import annotations

from .memory import Float32s, advance, load, store
from .vectors import LANES, full, jit

ROWS = 4  # In a tile. Their sums are independent, which keeps the multipliers busy.
_DEPTH = 64  # Terms that are added before the next tile, so that the factors stay in the cache.


@jit
def product(
    out: Float32s,
    a: Float32s,
    row_step: int,
    depth_step: int,
    b: Float32s,
    stride: int,
    rows: int,
    columns: int,
    depth: int,
    adds: bool,
) -> None:
    """`out = a @ b`, in whole tiles. `a` has any strides, and the rows of `b` and `out` have `stride`."""
    for begin in range(0, depth, _DEPTH):
        for row in range(0, rows, ROWS):
            for column in range(0, columns, LANES):
                tile = advance(out, row * stride + column)
                s0 = s1 = s2 = s3 = full(0)
                if adds or begin:
                    s0, s1 = load(tile, 0), load(tile, stride)
                    s2, s3 = load(tile, 2 * stride), load(tile, 3 * stride)
                x, y = (
                    advance(a, row * row_step + begin * depth_step),
                    advance(b, begin * stride + column),
                )
                for _ in range(min(_DEPTH, depth - begin)):
                    v = load(y, 0)
                    s0 += v * x[0]
                    s1 += v * x[row_step]
                    s2 += v * x[2 * row_step]
                    s3 += v * x[3 * row_step]
                    x, y = advance(x, depth_step), advance(y, stride)
                store(tile, 0, s0)
                store(tile, stride, s1)
                store(tile, 2 * stride, s2)
                store(tile, 3 * stride, s3)
