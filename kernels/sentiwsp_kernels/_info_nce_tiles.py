"""InfoNCE's scores in Triton, a tile at a time. Both of its registered ops start with this kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._backend import cdiv, jit, launch, tl


@jit
def products(
    a: tl.tensor,
    b: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    NORMS: tl.constexpr,
) -> tl.tensor:
    """The dot products of rows `i` of `a` and rows `j` of `b`, and with `NORMS` their squared lengths."""
    depth = tl.arange(0, DEPTH)
    a += i.to(tl.int64)[:, None] * WIDTH + depth[None, :]
    b += j.to(tl.int64)[None, :] * WIDTH + depth[:, None]
    s = tl.zeros((i.shape[0], j.shape[0]), tl.float32)
    a_squares, b_squares = tl.zeros(i.shape, tl.float32), tl.zeros(j.shape, tl.float32)
    for start in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            x, y = tl.load(a + start), tl.load(b + start)
        else:
            x = tl.load(a + start, (start + depth < WIDTH)[None, :], 0.0)
            y = tl.load(b + start, (start + depth < WIDTH)[:, None], 0.0)
        s = tl.dot(x, y, s, input_precision="tf32x3")
        if NORMS:
            a_squares += tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)
            b_squares += tl.sum(y.to(tl.float32) * y.to(tl.float32), 0)
    return s, a_squares, b_squares


@jit
def inverse_length(squares: tl.tensor) -> tl.tensor:
    norm = tl.sqrt(squares)
    return tl.where(norm < 1e-12, 0.0, 1 / tl.maximum(norm, 1e-12))


@jit
def inverse_temperature(temperature: tl.tensor, fixed: tl.tensor) -> tl.tensor:
    """`fixed` is the temperature unless a tensor holds it."""
    if temperature is not None:
        fixed = tl.load(temperature).to(tl.float32)
    return 1 / fixed


@jit
def _score_kernel(
    queries: tl.tensor,
    candidates: tl.tensor,
    query_inverse: tl.tensor,
    candidate_inverse: tl.tensor,
    temperature: tl.tensor,
    ids: tl.tensor,
    scores: tl.tensor,
    partial: tl.tensor,
    positive: tl.tensor,
    peaks: tl.tensor,
    places: tl.tensor,
    fixed: tl.tensor,
    count: tl.tensor,
    pool: tl.tensor,
    first: tl.tensor,
    NORMS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # The grid is flat, since CUDA allows only 65,535 programs along a second axis.
    row_tiles, tiles = tl.cdiv(count, SIDE), tl.cdiv(pool, SIDE)
    row_tile, tile = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles
    rows, columns = row_tile * SIDE + tl.arange(0, SIDE), tile * SIDE + tl.arange(0, SIDE)
    # A ragged tile wraps round to real rows, which spares the inner loop its masks.
    i, j, inside = rows % count, columns % pool, rows < count
    s, query_squares, candidate_squares = products(queries, candidates, i, j, WIDTH, DEPTH, NORMS)
    # Raw vectors go through the tensor cores and the norms follow in fp32, so nothing is rounded.
    s *= inverse_temperature(temperature, fixed)
    if NORMS:
        of_query, of_candidate = inverse_length(query_squares), inverse_length(candidate_squares)
        if tile == 0:
            tl.store(query_inverse + rows, of_query, inside)
        if row_tile == 0:
            tl.store(candidate_inverse + columns, of_candidate, columns < pool)
        s *= of_query[:, None] * of_candidate[None, :]
    elif query_inverse is not None:
        s *= tl.load(query_inverse + i)[:, None] * tl.load(candidate_inverse + j)[None, :]
    own = columns[None, :] == (first + rows)[:, None]
    counted = (columns < pool)[None, :]
    if ids is not None:
        counted = counted & (own | (tl.load(ids + first + i)[:, None] != tl.load(ids + j)[None, :]))
    s = tl.where(counted, s, -1e30)
    peak, at = tl.max(s, 1), rows * tiles + tile
    tl.store(partial + at, peak + tl.log(tl.sum(tl.exp(s - peak[:, None]), 1)), inside)
    holds_own = (first + rows) // SIDE == tile
    tl.store(positive + rows, tl.sum(tl.where(own, s, 0.0), 1), inside & holds_own)
    if peaks is not None:
        tl.store(peaks + at, peak, inside)
        tl.store(places + at, tile * SIDE + tl.argmax(s, 1), inside)
    if scores is not None:
        cells = rows.to(tl.int64)[:, None] * (tiles * SIDE) + columns[None, :]
        tl.store(scores + cells, s, inside[:, None])


def score_tiles(
    queries: Tensor,
    candidates: Tensor,
    inverses: tuple[Tensor | None, Tensor | None],
    temperature: Tensor | None,
    fixed: float,
    ids: Tensor | None,
    first: int,
    predictions: Tensor | None,
    *,
    finds_norms: bool,
    keeps_scores: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each query's log-sum-exp in each tile, its positive's score, and the scores if they are kept.

    `inverses` are the inverse lengths, or None for dot products. With `finds_norms` they are written.
    """
    (count, width), pool = queries.shape, len(candidates)
    large = count >= 1024 and queries.element_size() == 2 and not finds_norms
    side = 128 if large else 64 if count >= 256 else 32
    tiles = cdiv(pool, side)
    partial = queries.new_empty(count, tiles, dtype=torch.float32)
    positive = partial.new_empty(count)
    scores = partial.new_empty(count, tiles * side) if keeps_scores else None
    best: tuple[Any, Any] = None, None
    if predictions is not None:
        best = torch.empty_like(partial), torch.empty_like(partial, dtype=torch.int64)
    launch(
        _score_kernel,
        (cdiv(count, side) * tiles,),
        *(queries, candidates, *inverses, temperature, ids, scores, partial, positive, *best),
        *(fixed, count, pool, first),
        NORMS=finds_norms,
        WIDTH=width,
        SIDE=side,
        DEPTH=128 // queries.element_size(),
        num_warps=8 if large else 4,
        num_stages=3,
        maxnreg=255,  # Left to choose, the assembler spills a few values to fit more programs.
    )
    if predictions is not None and count:
        peaks, places = best
        torch.gather(places, 1, peaks.argmax(1, keepdim=True), out=predictions[:, None])
    return partial, positive, scores
