"""InfoNCE on a CPU for so few vectors that calling a library's products would take longer."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .info_nce import counts, dot, inverse_length
from .launching import Program, launch, share
from .memory import Float32s, Floats, Int64s, advance, given, load, store
from .softmax import exponentiate, first_place, largest
from .sums import clear
from .vectors import LANES, full, jit


@jit
def _forward_kernel(
    program: Program,
    queries: Floats,
    candidates: Floats,
    ids: Int64s,
    losses: Float32s,
    predictions: Int64s,
    log_sums: Float32s,
    query_inverse: Float32s,
    candidate_inverse: Float32s,
    scale: float,
    factor: float,
    count: int,
    pool: int,
    width: int,
    first: int,
) -> None:
    row, inverses = program.scratch, advance(program.scratch, pool + LANES)
    masses, cosine = advance(inverses, pool), given(query_inverse)
    for column in range(pool):
        inverses[column] = inverse_length(candidates, column, width) if cosine else 1
        if cosine and program.number == 0:
            candidate_inverse[column] = inverses[column]
    for index in share(program, count):
        own, inverse = first + index, inverse_length(queries, index, width) if cosine else 1
        if cosine:
            query_inverse[index] = inverse
        store(row, pool, full(-math.inf))
        for column in range(pool):
            score = dot(queries, index, candidates, column, width) * inverse * inverses[column]
            row[column] = score * scale if counts(ids, own, column) else -math.inf
        peak, positive = largest(row, pool), row[own]
        if given(predictions):
            predictions[index] = first_place(row, pool, peak)
        spread = math.log(exponentiate(row, pool, peak, masses))
        log_sums[index], losses[index] = peak + spread, (peak - positive + spread) * factor


@jit
def _backward_kernel(
    program: Program,
    queries: Floats,
    candidates: Floats,
    ids: Int64s,
    log_sums: Float32s,
    query_inverse: Float32s,
    candidate_inverse: Float32s,
    upstream: Float32s,
    d_queries: Floats,
    d_candidates: Floats,
    d_temperature: Float32s,
    upstream_stride: int,
    scale: float,
    factor: float,
    count: int,
    pool: int,
    width: int,
    first: int,
) -> None:
    """The first `count` tasks are the queries' gradients, and the rest the candidates'."""
    total, cosine = program.scratch, given(query_inverse)
    for task in share(program, count + pool):
        is_query, along = task < count, 0.0
        mine, theirs = (queries, candidates) if is_query else (candidates, queries)
        index, inverse = task if is_query else task - count, 1.0
        if cosine:
            inverse = query_inverse[index] if is_query else candidate_inverse[index]
        clear(total, -(-width // LANES) * LANES)
        for other in range(pool if is_query else count):
            query, candidate = (index, other) if is_query else (other, index)
            if not counts(ids, first + query, candidate):
                continue
            norms = query_inverse[query] * candidate_inverse[candidate] if cosine else 1.0
            similarity = dot(mine, index, theirs, other, width) * norms
            d = math.exp(similarity * scale - log_sums[query]) - (candidate == first + query)
            d *= upstream[query * upstream_stride] * factor * scale
            along += d * similarity
            for column in range(0, width, LANES):
                v = load(theirs, other * width + column, width - column)
                store(total, column, load(total, column) + v * (d * norms))
        radial = along * inverse * inverse if cosine else 0.0
        for column in range(0, width, LANES):
            at, left = index * width + column, width - column
            gradient = load(total, column) - load(mine, at, left) * radial
            store(d_queries if is_query else d_candidates, at, gradient, left)
        if is_query:
            d_temperature[index] = -along * scale


def forward(
    queries: Tensor,
    candidates: Tensor,
    temperature: Tensor | None,
    ids: Tensor | None,
    loss: Tensor,
    *rest: Any,
) -> None:
    *outputs, fixed, factor, first = rest
    (count, width), pool = queries.shape, candidates.shape[0]
    losses = loss if loss.dim() else loss.new_empty(count)
    tensors = queries, candidates, None if ids is None else ids.long(), losses, *outputs
    scale = 1 / (fixed if temperature is None else temperature.item())
    programs, scratch = min(count, torch.get_num_threads()), 3 * pool + LANES
    options = scale, factor, count, pool, width, first
    launch(_forward_kernel, programs, *tensors, *options, scratch=scratch)
    if losses is not loss:
        torch.sum(losses, 0, out=loss)


def backward(
    queries: Tensor, candidates: Tensor, temperature: Tensor | None, ids: Tensor | None, *rest: Any
) -> None:
    *tensors, upstream_stride, fixed, factor, first = rest
    (count, width), pool = queries.shape, candidates.shape[0]
    inputs = queries, candidates, None if ids is None else ids.long()
    scale = 1 / (fixed if temperature is None else temperature.item())
    options = upstream_stride, scale, factor, count, pool, width, first
    programs = min(count + pool, 8 * torch.get_num_threads())
    launch(_backward_kernel, programs, *inputs, *tensors, *options, scratch=width)
