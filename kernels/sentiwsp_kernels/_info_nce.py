"""InfoNCE's registered op: each query's cross-entropy over a pool of candidates.

    score[i, j] = scale * unit(queries[i]) . unit(candidates[j])     [B, D], [N, D]
    loss[i] = logsumexp_j(score[i, j]) - score[i, first + i]

`first` is where these queries' positives start in the pool. Any other candidate with the id of a
query's positive is left out of its sum. A zero vector has cosine 0 and no gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _chunked
from ._backend import cdiv, define, jit, launch, power_of_two, row_tile, tl

_BLOCK = 2048  # The most values of one row that the loss kernel holds at once.


@jit
def _unit_kernel(
    x: tl.tensor,
    unit: tl.tensor,
    inverse: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    at = rows[:, None] * width + tl.arange(0, COLUMNS)[None, :]
    tile = (rows < count)[:, None] & (tl.arange(0, COLUMNS) < width)[None, :]
    v = tl.load(x + at, tile, 0.0).to(tl.float32)
    norm = tl.sqrt(tl.sum(v * v, 1))
    factor = tl.where(norm < 1e-12, 0.0, 1 / tl.maximum(norm, 1e-12))
    tl.store(unit + at, v * factor[:, None], tile)
    tl.store(inverse + rows, factor, rows < count)


@jit
def _unit_backward_kernel(
    grad: tl.tensor,
    unit: tl.tensor,
    inverse: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    along: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    at = rows[:, None] * width + tl.arange(0, COLUMNS)[None, :]
    tile = (rows < count)[:, None] & (tl.arange(0, COLUMNS) < width)[None, :]
    g = tl.load(grad + at, tile, 0.0).to(tl.float32)
    u = tl.load(unit + at, tile, 0.0).to(tl.float32)
    radial = tl.sum(g * u, 1)
    if inverse is not None:
        g = (g - u * radial[:, None]) * tl.load(inverse + rows, rows < count, 0.0)[:, None]
    tl.store(out + at, g * tl.load(scale), tile)
    tl.store(along + rows, radial, rows < count)


@jit
def _score_kernel(
    queries: tl.tensor,
    candidates: tl.tensor,
    query_inverse: tl.tensor,
    candidate_inverse: tl.tensor,
    scale: tl.tensor,
    ids: tl.tensor,
    scores: tl.tensor,
    partial: tl.tensor,
    positive: tl.tensor,
    count: tl.tensor,
    pool: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # The grid is flat, since CUDA allows only 65,535 programs along a second axis.
    row_tiles = tl.cdiv(count, ROWS)
    tile = tl.program_id(0) // row_tiles
    rows = tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    # A ragged tile wraps round to real rows, which spares the inner loop its masks.
    i, j = rows % count, columns % pool
    depth = tl.arange(0, DEPTH)
    q = queries + i.to(tl.int64)[:, None] * WIDTH + depth[None, :]
    c = candidates + j.to(tl.int64)[None, :] * WIDTH + depth[:, None]
    s = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            a, b = tl.load(q + start), tl.load(c + start)
        else:
            a = tl.load(q + start, (start + depth < WIDTH)[None, :], 0.0)
            b = tl.load(c + start, (start + depth < WIDTH)[:, None], 0.0)
        s = tl.dot(a, b, s, input_precision="tf32x3")
    # Raw vectors go through the tensor cores and the norms follow in fp32, so nothing is rounded.
    s *= tl.load(scale)
    if query_inverse is not None:
        s *= tl.load(query_inverse + i)[:, None] * tl.load(candidate_inverse + j)[None, :]
    own = columns[None, :] == (first + rows)[:, None]
    counted = (columns < pool)[None, :]
    if ids is not None:
        counted = counted & (own | (tl.load(ids + first + i)[:, None] != tl.load(ids + j)[None, :]))
    s = tl.where(counted, s, -1e30)
    peak = tl.max(s, 1)
    inside = rows < count
    log_sum = peak + tl.log(tl.sum(tl.exp(s - peak[:, None]), 1))
    tl.store(partial + rows * (stride // COLUMNS) + tile, log_sum, inside)
    holds_own = (first + rows) // COLUMNS == tile
    tl.store(positive + rows, tl.sum(tl.where(own, s, 0.0), 1), inside & holds_own)
    if scores is not None:
        at = rows.to(tl.int64)[:, None] * stride + columns[None, :]
        tl.store(scores + at, s, inside[:, None])


@jit
def _loss_kernel(
    partial: tl.tensor,
    positive: tl.tensor,
    losses: tl.tensor,
    scores: tl.tensor,
    d_scores: tl.tensor,
    tiles: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    peak = tl.full((), -1e30, tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, tiles, TILES):
        at = start + tl.arange(0, TILES)
        parts = tl.load(partial + row * tiles + at, at < tiles, -1e30)
        new_peak = tl.maximum(peak, tl.max(parts))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(parts - new_peak))
        peak = new_peak
    log_sum = peak + tl.log(total)
    tl.store(losses + row, log_sum - tl.load(positive + row))
    if scores is not None:
        for start in range(0, stride, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            p = tl.exp(tl.load(scores + row * stride + columns, columns < stride, -1e30) - log_sum)
            derivative = p - tl.where(columns == first + row, 1.0, 0.0)
            tl.store(d_scores + row * stride + columns, derivative, columns < stride)


@dataclass
class _Vectors:
    """Rows as given, scaled to unit length, and the inverse lengths (None for dot products)."""

    raw: Tensor
    unit: Tensor
    inverse: Tensor | None

    def __getitem__(self, rows: slice) -> _Vectors:
        inverse = None if self.inverse is None else self.inverse[rows]
        return _Vectors(self.raw[rows], self.unit[rows], inverse)


def _unit_triton(x: Tensor) -> _Vectors:
    unit, inverse = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
    tile = row_tile(x.shape[1], 2048)
    launch(_unit_kernel, (cdiv(len(x), tile["ROWS"]),), x, unit, inverse, *x.shape, **tile)
    return _Vectors(x, unit, inverse)


def _unit_reference(x: Tensor) -> _Vectors:
    wide = x.float()
    norm = torch.linalg.vector_norm(wide, dim=1, keepdim=True)
    inverse = norm.reciprocal().masked_fill_(norm < 1e-12, 0)
    return _Vectors(x, (wide * inverse).to(x.dtype), inverse)


def _unit_backward_triton(grad: Tensor, x: _Vectors, scale: Tensor) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(x.raw, dtype=_chunked.grad_dtype(x.raw.dtype))
    along, tile = scale.new_empty(len(out)), row_tile(out.shape[1], 2048)
    grid = (cdiv(len(out), tile["ROWS"]),)
    launch(
        _unit_backward_kernel, grid, grad, x.unit, x.inverse, scale, out, along, *out.shape, **tile
    )
    return out, along


def _unit_backward_reference(grad: Tensor, x: _Vectors, scale: Tensor) -> tuple[Tensor, Tensor]:
    grad = grad.to(x.unit.dtype)
    along = (grad * x.unit).sum(1, keepdim=True)
    if x.inverse is None:
        return _chunked.scaled(grad, scale), along
    return grad.addcmul_(x.unit, along, value=-1).mul_((x.inverse * scale).to(grad.dtype)), along


def _rows_triton(
    q: _Vectors, c: _Vectors, scale: Tensor, ids: Tensor | None, first: int, with_grads: bool
) -> tuple[Tensor, Tensor | None]:
    (count, width), pool = q.raw.shape, len(c.raw)
    large = count >= 1024 and q.raw.element_size() == 2
    side = 128 if large else 64 if count >= 256 else 32
    tiles = cdiv(pool, side)
    stride = tiles * side
    parts, positive, losses = (scale.new_empty(s) for s in ((count, tiles), count, count))
    scores = scale.new_empty(count, stride) if with_grads else None
    d_scores = q.raw.new_empty(count, stride) if with_grads else None
    launch(
        _score_kernel,
        (cdiv(count, side) * tiles,),
        q.raw,
        c.raw,
        q.inverse,
        c.inverse,
        scale,
        ids,
        scores,
        parts,
        positive,
        count,
        pool,
        stride,
        first,
        WIDTH=width,
        ROWS=side,
        COLUMNS=side,
        DEPTH=128 // q.raw.element_size(),
        num_warps=8 if large else 4,
        num_stages=3,
    )
    launch(
        _loss_kernel,
        (count,),
        parts,
        positive,
        losses,
        scores,
        d_scores,
        tiles,
        stride,
        first,
        TILES=min(power_of_two(tiles), _BLOCK),
        BLOCK=min(power_of_two(stride), _BLOCK),
    )
    return losses, None if d_scores is None else d_scores[:, :pool]


def _rows_reference(
    q: _Vectors, c: _Vectors, scale: Tensor, ids: Tensor | None, first: int, with_grads: bool
) -> tuple[Tensor, Tensor | None]:
    own = slice(first, first + len(q.raw))
    scores = (q.unit @ c.unit.T).float().mul_(scale)
    if q.raw.dtype == torch.float32:
        positive = scores.diagonal(first).clone()
    else:  # The positive has the largest score, which a 16-bit product rounds the most.
        positive = torch.linalg.vecdot(q.raw.float(), c.raw[own].float()) * scale
        if q.inverse is not None and c.inverse is not None:
            positive *= (q.inverse * c.inverse[own])[:, 0]
    if ids is not None:
        scores.masked_fill_(ids[own, None] == ids, -torch.inf)
    scores.diagonal(first).copy_(positive)
    peak = scores.amax(1)
    p = torch.softmax(scores, 1, out=scores)
    losses = peak.sub_(positive).sub_(p.amax(1).log_())
    if not with_grads:
        return losses, None
    p.diagonal(first).sub_(1)
    return losses, p.to(q.raw.dtype)


def _by_chunks(
    to_unit: Callable[[Tensor], _Vectors],
    row_pass: Callable[..., Any],
    from_unit: Callable[..., tuple[Tensor, Tensor]],
    queries: Tensor,
    candidates: Tensor,
    scale: Tensor,
    ids: Tensor | None,
    first: int,
    cosine: bool,
    row_weights: Tensor | None,
    summed: bool,
    with_grads: bool,
) -> tuple[Tensor, ...]:
    q, c = (to_unit(x) if cosine else _Vectors(x, x, None) for x in (queries, candidates))
    step = _chunked.chunk_rows(len(candidates), queries.device, 2**24)
    losses = scale.new_empty(len(queries))
    d_queries, d_candidates = queries.new_empty(queries.shape if with_grads else 0), None
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        chunk = q[rows]
        losses[rows], d_scores = row_pass(chunk, c, scale, ids, first + start, with_grads)
        if not with_grads:
            continue
        torch.mm(d_scores, c.unit, out=d_queries[rows])
        unit = chunk.unit
        if row_weights is not None:
            d_queries[rows] *= row_weights[rows, None]
            unit = (unit * row_weights[rows, None]).to(unit.dtype)
        d_candidates = _chunked.add_product(d_candidates, d_scores.T, unit)
    loss = losses.sum() if summed else losses
    if d_candidates is None:
        return loss, *_blank_grads(queries, candidates, scale, with_grads)
    d_queries, along = from_unit(d_queries, q, scale)
    return loss, d_queries, from_unit(d_candidates, c, scale)[0], along.sum(dtype=torch.float32)


def _blank_grads(queries: Tensor, candidates: Tensor, scale: Tensor, sized: bool) -> list[Tensor]:
    return [
        x.new_zeros(x.shape if sized else 0, dtype=_chunked.grad_dtype(x.dtype))
        for x in (queries, candidates, scale)
    ]


def _reference(queries: Tensor, candidates: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    dtype = _chunked.grad_dtype(queries.dtype)
    parts = _unit_reference, _rows_reference, _unit_backward_reference
    return _by_chunks(*parts, queries.to(dtype), candidates.to(dtype), *rest)


def _fake(queries: Tensor, candidates: Tensor, scale: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    summed, with_grads = rest[-2:]
    loss = scale.new_empty(() if summed else queries.shape[:1])
    return loss, *_blank_grads(queries, candidates, scale, with_grads)


_op = define(
    "info_nce(Tensor queries, Tensor candidates, Tensor scale, Tensor? ids, SymInt first,"
    " bool cosine, Tensor? row_weights, bool summed, bool with_grads)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    triton=partial(_by_chunks, _unit_triton, _rows_triton, _unit_backward_triton),
    reference=_reference,
    fake=_fake,
)
apply = _chunked.with_gradient(_op)
