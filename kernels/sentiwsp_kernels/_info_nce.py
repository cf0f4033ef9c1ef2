"""InfoNCE at any size: each query's cross-entropy over a pool of candidates, a chunk at a time.

    score[i, j] = unit(queries[i]) . unit(candidates[j]) / temperature     [B, D], [N, D]
    loss[i] = logsumexp_j(score[i, j]) - score[i, first + i]

`first` is where these queries' positives start in the pool. Any other candidate with the id of a
query's positive is left out of its sum. A zero vector has cosine 0 and no gradient.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _chunked
from ._backend import Kernel, cdiv, define, form_for, jit, launch, power_of_two, row_tile, tl
from ._info_nce_tiles import inverse_length, score_tiles
from .products import add_outer_sum, linear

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
    factor = inverse_length(tl.sum(v * v, 1))
    tl.store(unit + at, v * factor[:, None], tile)
    tl.store(inverse + rows, factor, rows < count)


@jit
def _unit_backward_kernel(
    grad: tl.tensor,
    unit: tl.tensor,
    inverse: tl.tensor,
    temperature: tl.tensor,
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
    tl.store(out + at, g / tl.load(temperature), tile)
    tl.store(along + rows, radial, rows < count)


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
class Vectors:
    """Rows as given, scaled to unit length, and the inverse lengths (None for dot products)."""

    raw: Tensor
    unit: Tensor
    inverse: Tensor | None

    def __getitem__(self, rows: slice) -> Vectors:
        inverse = None if self.inverse is None else self.inverse[rows]
        return Vectors(self.raw[rows], self.unit[rows], inverse)


def _by_rows(kernel: Any, x: Tensor, *tensors: Tensor | None) -> None:
    tile = row_tile(x.shape[1], 2048)
    launch(kernel, (cdiv(len(x), tile["ROWS"]),), x, *tensors, *x.shape, **tile)


def _unit_reference(x: Tensor, unit: Tensor, inverse: Tensor) -> None:
    norm = torch.linalg.vector_norm(wide := x.float(), dim=1)
    torch.reciprocal(norm, out=inverse).masked_fill_(norm < 1e-12, 0)
    unit.copy_(wide * inverse[:, None])


def _unit_backward_reference(
    grad: Tensor,
    unit: Tensor,
    inverse: Tensor | None,
    temperature: Tensor,
    out: Tensor,
    along: Tensor,
) -> None:
    grad = grad.to(unit.dtype)
    along.copy_(radial := (grad * unit).sum(1))
    if inverse is None:
        out.copy_(_chunked.scaled(grad, 1 / temperature))
    else:
        grad.addcmul_(unit, radial[:, None], value=-1)
        torch.mul(grad, (inverse / temperature).to(grad.dtype)[:, None], out=out)


def _rows_triton(
    temperature: Tensor,
    q: Vectors,
    c: Vectors,
    ids: Tensor | None,
    losses: Tensor,
    predictions: Tensor | None,
    first: int,
    with_grads: bool,
) -> Tensor | None:
    arguments = q.raw, c.raw, (q.inverse, c.inverse), temperature, 1.0, ids, first, predictions
    partial, positive, scores = score_tiles(*arguments, finds_norms=False, keeps_scores=with_grads)
    d_scores = None if scores is None else torch.empty_like(scores, dtype=q.raw.dtype)
    (count, tiles), stride = partial.shape, 0 if scores is None else scores.shape[1]
    launch(
        _loss_kernel,
        (count,),
        *(partial, positive, losses, scores, d_scores, tiles, stride, first),
        TILES=min(power_of_two(tiles), _BLOCK),
        BLOCK=min(power_of_two(stride), _BLOCK),
    )
    return None if d_scores is None else d_scores[:, : len(c.raw)]


def _rows_reference(
    temperature: Tensor,
    q: Vectors,
    c: Vectors,
    ids: Tensor | None,
    losses: Tensor,
    predictions: Tensor | None,
    first: int,
    with_grads: bool,
) -> Tensor | None:
    own = slice(first, first + len(q.raw))
    scores = (q.unit @ c.unit.T).float().div_(temperature)
    positive = scores.diagonal(first).clone()
    if ids is not None:
        scores.masked_fill_(ids[own, None] == ids, -torch.inf).diagonal(first).copy_(positive)
    if predictions is not None:
        torch.argmax(scores, 1, out=predictions)
    if q.raw.dtype != torch.float32:
        # The positive has the largest score, which a 16-bit product rounds the most.
        positive = torch.linalg.vecdot(q.raw.float(), c.raw[own].float()) / temperature
        if q.inverse is not None and c.inverse is not None:
            positive *= q.inverse * c.inverse[own]
        scores.diagonal(first).copy_(positive)
    peak = scores.amax(1)
    p = torch.softmax(scores, 1, out=scores)
    torch.sub(peak.sub_(positive), p.amax(1).log_(), out=losses)
    p.diagonal(first).sub_(1)
    return p.to(q.raw.dtype) if with_grads else None


_to_unit = Kernel(
    triton=lambda *tensors: _by_rows(_unit_kernel, *tensors),
    numba="info_nce.to_unit",
    reference=_unit_reference,
)
_from_unit = Kernel(
    triton=lambda *tensors: _by_rows(_unit_backward_kernel, *tensors),
    numba="info_nce.from_unit",
    reference=_unit_backward_reference,
)
# It makes a chunk's scores, and returns their gradient.
_row_pass = Kernel(triton=_rows_triton, numba="info_nce.row_pass", reference=_rows_reference)


def _vectors(x: Tensor, cosine: bool) -> Vectors:
    if form_for(x.device) != "triton":
        x = x.to(_chunked.grad_dtype(x.dtype))
    if not cosine:
        return Vectors(x, x, None)
    vectors = Vectors(x, torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32))
    _to_unit(x, vectors.unit, vectors.inverse)
    return vectors


def _raw_gradient(grad: Tensor, x: Vectors, temperature: Tensor) -> tuple[Tensor, Tensor]:
    """From the unit vectors' gradient, that of the raw ones, and its part along each unit vector."""
    out = torch.empty_like(x.raw, dtype=_chunked.grad_dtype(x.raw.dtype))
    _from_unit(grad, x.unit, x.inverse, temperature, out, along := temperature.new_empty(len(out)))
    return out, along


def _run(
    queries: Tensor,
    candidates: Tensor,
    temperature: Tensor,
    ids: Tensor | None,
    first: int,
    cosine: bool,
    predicts: bool,
    row_weights: Tensor | None,
    summed: bool,
    with_grads: bool,
) -> tuple[Tensor, ...]:
    q, c, count = _vectors(queries, cosine), _vectors(candidates, cosine), len(queries)
    step = _chunked.chunk_rows(len(candidates), queries.device, 2**24)
    losses = temperature.new_empty(count)
    predictions = losses.new_empty(count if predicts else 0, dtype=torch.int64)
    if with_grads:
        d_queries = torch.empty_like(q.raw)
        d_candidates = _chunked.total_over_chunks(c.raw, count, step)
    for start in range(0, count, step):
        rows = slice(start, start + step)
        chunk, outputs = q[rows], (losses[rows], predictions[rows] if predicts else None)
        d_scores = _row_pass(temperature, chunk, c, ids, *outputs, first + start, with_grads)
        if with_grads:
            linear(d_scores, c.unit.T, out=d_queries[rows])
            unit = chunk.unit
            if row_weights is not None:
                d_queries[rows] *= row_weights[rows, None]
                unit = (unit * row_weights[rows, None]).to(unit.dtype)
            add_outer_sum(d_candidates, d_scores, unit, overwrite=start == 0)
        del d_scores  # The next chunk takes its memory.
    results = losses.sum() if summed else losses, predictions
    if not with_grads:
        return *results, *_blank_grads(queries, candidates, temperature, sized=False)
    d_queries, along = _raw_gradient(d_queries, q, temperature)
    d_temperature = along.sum().div_(temperature.square()).neg_()
    return *results, d_queries, _raw_gradient(d_candidates, c, temperature)[0], d_temperature


def _blank_grads(*inputs: Tensor, sized: bool) -> list[Tensor]:
    return [
        x.new_zeros(x.shape if sized else 0, dtype=_chunked.grad_dtype(x.dtype)) for x in inputs
    ]


def _fake(queries: Tensor, candidates: Tensor, temperature: Tensor, *rest: Any) -> Any:
    rows, (*_, predicts, _row_weights, summed, with_grads) = queries.shape[:1], rest
    return (
        temperature.new_empty(() if summed else rows),
        temperature.new_empty(rows if predicts else 0, dtype=torch.int64),
        *_blank_grads(queries, candidates, temperature, sized=with_grads),
    )


_op = define(
    "info_nce(Tensor queries, Tensor candidates, Tensor temperature, Tensor? ids, SymInt first,"
    " bool cosine, bool predicts, Tensor? row_weights, bool summed, bool with_grads)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run,
    _fake,
)
apply = _chunked.with_gradient(_op)
