"""InfoNCE's three passes on a CPU: to unit vectors, over the scores, and back from unit vectors."""

from __future__ import annotations

import math

from torch import Tensor

from .._info_nce import Vectors
from ..products import linear
from .launching import Program, launch, programs_for, share
from .memory import Float32s, Floats, Int64s, advance, given, load, store
from .softmax import BUCKET, exponentiate, first_place, largest, store_gradient
from .vectors import LANES, full, inline, jit, lane_numbers, sum_lanes, where


@inline
def dot(a: Floats, a_row: int, b: Floats, b_row: int, width: int) -> float:
    sums = full(0)
    for column in range(0, width, LANES):
        left = width - column
        sums += load(a, a_row * width + column, left) * load(b, b_row * width + column, left)
    return sum_lanes(sums)


@inline
def inverse_length(x: Floats, row: int, width: int) -> float:
    norm = math.sqrt(dot(x, row, x, row, width))
    return 0.0 if norm < 1e-12 else 1 / norm


@inline
def counts(ids: Int64s, own: int, candidate: int) -> bool:
    """A copy of a query's positive is not held against it."""
    return not given(ids) or candidate == own or ids[candidate] != ids[own]


@jit
def _unit_kernel(
    program: Program, x: Floats, unit: Floats, inverse: Float32s, count: int, width: int
) -> None:
    for row in share(program, count):
        inverse[row] = factor = inverse_length(x, row, width)
        for column in range(0, width, LANES):
            at, left = row * width + column, width - column
            store(unit, at, load(x, at, left) * factor, left)


@jit
def _unit_backward_kernel(
    program: Program,
    grad: Floats,
    unit: Floats,
    inverse: Float32s,
    temperature: Float32s,
    out: Floats,
    along: Float32s,
    count: int,
    width: int,
) -> None:
    for row in share(program, count):
        along[row] = dot(grad, row, unit, row, width)
        radial, factor = (along[row], inverse[row]) if given(inverse) else (0.0, 1.0)
        factor /= temperature[0]
        for column in range(0, width, LANES):
            at, left = row * width + column, width - column
            store(out, at, (load(grad, at, left) - load(unit, at, left) * radial) * factor, left)


@jit
def _row_kernel(
    program: Program,
    scores: Floats,
    queries: Floats,
    candidates: Floats,
    query_inverse: Float32s,
    candidate_inverse: Float32s,
    temperature: Float32s,
    ids: Int64s,
    losses: Float32s,
    predictions: Int64s,
    count: int,
    pool: int,
    width: int,
    first: int,
    with_grads: bool,
) -> None:
    row, masses, factor = (
        program.scratch,
        advance(program.scratch, pool + LANES),
        1 / temperature[0],
    )
    for index in share(program, count):
        own = first + index
        for column in range(0, pool, LANES):
            x = load(scores, index * pool + column, pool - column) * factor
            store(row, column, where(lane_numbers() < pool - column, x, -math.inf))
        for column in range(pool if given(ids) else 0):
            if not counts(ids, own, column):
                row[column] = -math.inf
        if given(predictions):
            predictions[index] = first_place(row, pool, largest(row, pool))
        # The positive has the largest score, which a 16-bit product rounds the most.
        row[own] = dot(queries, index, candidates, own, width) * factor
        if given(query_inverse):
            row[own] *= query_inverse[index] * candidate_inverse[own]
        peak = largest(row, pool)
        gap, total = peak - row[own], exponentiate(row, pool, peak, masses)
        losses[index] = gap + math.log(total)
        if with_grads:
            store_gradient(scores, index * pool, row, pool, total, own)


def to_unit(x: Tensor, unit: Tensor, inverse: Tensor) -> None:
    launch(_unit_kernel, programs_for(x), x, unit, inverse, *x.shape)


def from_unit(grad: Tensor, *tensors: Tensor | None) -> None:
    launch(_unit_backward_kernel, programs_for(grad), grad, *tensors, *grad.shape)


def row_pass(
    temperature: Tensor,
    q: Vectors,
    c: Vectors,
    ids: Tensor | None,
    losses: Tensor,
    predictions: Tensor | None,
    first: int,
    with_grads: bool,
) -> Tensor:
    scores, ids = linear(q.unit, c.unit), None if ids is None else ids.long()
    tensors = scores, q.raw, c.raw, q.inverse, c.inverse, temperature, ids, losses, predictions
    options, pool = (*scores.shape, q.raw.shape[1], first, with_grads), scores.shape[1]
    scratch = pool + LANES + pool // BUCKET + 1
    launch(_row_kernel, programs_for(scores), *tensors, *options, scratch=scratch)
    return scores
