"""What the two softmax losses do to a row of fp32 logits, which `-inf` fills up to whole vectors."""

from __future__ import annotations

import math

from .memory import Float32s, Floats, load, store
from .vectors import (
    LANES,
    LOG2_E,
    exp2,
    full,
    jit,
    lane_numbers,
    max_lanes,
    maximum,
    sum_lanes,
    where,
)

BUCKET = 256  # Values that are added up in fp32, before their sum joins the row's in fp64.


@jit
def largest(row: Float32s, width: int) -> float:
    even = odd = full(-math.inf)  # Two chains, since each comparison waits for the one before it.
    for column in range(0, width, LANES):
        even, odd = odd, maximum(even, load(row, column))
    return max_lanes(maximum(even, odd))


@jit
def first_place(row: Float32s, width: int, peak: float) -> int:
    for column in range(width):
        if row[column] == peak:
            return column
    return 0


@jit
def exponentiate(row: Float32s, width: int, peak: float, masses: Float32s) -> float:
    """Puts `exp(x - peak)` in place of each `x`, and each bucket's sum in `masses`. Returns their sum."""
    total = 0.0
    for start in range(0, width, BUCKET):
        sums = full(0)
        for column in range(start, min(start + BUCKET, width), LANES):
            e = exp2((load(row, column) - peak) * LOG2_E)
            store(row, column, e)
            sums += e
        masses[start // BUCKET] = mass = sum_lanes(sums)
        total += mass
    return total


@jit
def store_gradient(
    out: Floats, start: int, row: Float32s, width: int, total: float, label: int
) -> None:
    """The probabilities, less 1 at `label`."""
    inverse = 1 / total
    for column in range(0, width, LANES):
        p, place = load(row, column) * inverse, lane_numbers() + (column - label)
        store(out, start + column, where((place >= 0) & (place < 1), p - 1, p), width - column)
