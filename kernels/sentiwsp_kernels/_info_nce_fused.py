"""InfoNCE for small batches, in three launches and with no score matrix.

At these sizes a launch costs more than the arithmetic. The forward pass keeps each query's
log-sum-exp and the vectors' inverse lengths, and the backward pass computes the scores again.
`_info_nce.py` has the formula, and the only PyTorch implementation.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._backend import Kernel, cdiv, define, differentiable, form_for, jit, launch, power_of_two, tl
from ._info_nce_tiles import inverse_temperature, products, score_tiles

_GPU_QUERIES, _GPU_CANDIDATES = 1024, 16_384
_CPU_PRODUCTS = 2**21  # Multiplications for all the scores.
_OWN, _OTHER, _SLICE = (
    32,
    64,
    128,
)  # A backward program's rows, those it meets at a time, and width.


def suits(queries: Tensor, candidates: Tensor) -> bool:
    (count, width), pool, form = queries.shape, candidates.shape[0], form_for(queries.device)
    if form == "triton":
        return 0 < count <= _GPU_QUERIES and pool <= _GPU_CANDIDATES
    return form == "numba" and 0 < count * pool * max(width, 128) <= _CPU_PRODUCTS


@jit
def _loss_kernel(
    partial: tl.tensor,
    positive: tl.tensor,
    log_sums: tl.tensor,
    loss: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    factor: tl.tensor,
    SUMMED: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    total, tile = tl.zeros((ROWS,), tl.float32), tl.arange(0, TILES)[None, :]
    for start in range(0, count, ROWS):
        rows = start + tl.arange(0, ROWS)
        inside = rows < count
        parts = tl.load(
            partial + rows[:, None] * tiles + tile, inside[:, None] & (tile < tiles), -1e30
        )
        peak = tl.max(parts, 1)
        log_sum = peak + tl.log(tl.sum(tl.exp(parts - peak[:, None]), 1))
        tl.store(log_sums + rows, log_sum, inside)
        losses = tl.where(inside, log_sum - tl.load(positive + rows, inside, 0.0), 0.0)
        total += losses
        if not SUMMED:
            tl.store(loss + rows, losses, inside)
    if SUMMED:
        tl.store(loss, tl.sum(total) * factor)


@jit
def _gradient(
    mine: tl.tensor,
    theirs: tl.tensor,
    my_inverse: tl.tensor,
    their_inverse: tl.tensor,
    my_count: tl.tensor,
    their_count: tl.tensor,
    d_mine: tl.tensor,
    d_temperature: tl.tensor,
    tile: tl.tensor,
    ids: tl.tensor,
    log_sums: tl.tensor,
    upstream: tl.tensor,
    upstream_stride: tl.tensor,
    scale: tl.tensor,
    factor: tl.tensor,
    first: tl.tensor,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    SLICE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A slice of the gradient of a tile of queries, or of candidates."""
    rows, dims = tile * OWN + tl.arange(0, OWN), tl.program_id(1) * SLICE + tl.arange(0, SLICE)
    i, real = rows % my_count, (dims < WIDTH)[None, :]
    total, along = tl.zeros((OWN, SLICE), tl.float32), tl.zeros((OWN,), tl.float32)
    for start in range(0, their_count, OTHER):
        others = start + tl.arange(0, OTHER)
        j = others % their_count
        similarity, _, _ = products(mine, theirs, i, j, WIDTH, DEPTH, False)
        if my_inverse is not None:
            similarity *= tl.load(my_inverse + i)[:, None] * tl.load(their_inverse + j)[None, :]
        if QUERIES:
            query, candidate = i[:, None], j[None, :]
        else:
            query, candidate = j[None, :], i[:, None]
        own = candidate == first + query
        d = tl.exp(similarity * scale - tl.load(log_sums + query))
        if ids is not None:
            d = tl.where(own | (tl.load(ids + first + query) != tl.load(ids + candidate)), d, 0.0)
        d = (d - tl.where(own, 1.0, 0.0)) * (tl.load(upstream + query * upstream_stride) * factor)
        d = tl.where((others < their_count)[None, :], d, 0.0)
        along += tl.sum(d * similarity, 1)
        if my_inverse is not None:
            d *= tl.load(their_inverse + j)[None, :]
        vectors = tl.load(theirs + j[:, None] * WIDTH + dims[None, :], real, 0.0)
        if vectors.dtype == tl.float16:  # A loss scaler or a mean would take `d` out of its range.
            vectors = vectors.to(tl.float32)
        total = tl.dot(d.to(vectors.dtype), vectors, total, input_precision="tf32x3")
    at, inside = i[:, None] * WIDTH + dims[None, :], rows < my_count
    if my_inverse is not None:  # A cosine does not change along its own vector.
        inverse = tl.load(my_inverse + i)[:, None]
        unit = tl.load(mine + at, real, 0.0).to(tl.float32) * inverse
        total = (total - unit * along[:, None]) * inverse
    tl.store(d_mine + at, total * scale, inside[:, None] & real)
    if d_temperature is not None and tl.program_id(1) == 0:
        tl.store(d_temperature + rows, -along * scale * scale, inside)


@jit
def _backward_kernel(
    queries: tl.tensor,
    candidates: tl.tensor,
    temperature: tl.tensor,
    ids: tl.tensor,
    log_sums: tl.tensor,
    query_inverse: tl.tensor,
    candidate_inverse: tl.tensor,
    upstream: tl.tensor,
    d_queries: tl.tensor,
    d_candidates: tl.tensor,
    d_temperature: tl.tensor,
    upstream_stride: tl.tensor,
    fixed: tl.tensor,
    factor: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    pool: tl.tensor,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    SLICE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The first programs take the queries, and the rest the candidates."""
    scale, tile = inverse_temperature(temperature, fixed), tl.program_id(0)
    if tile < tl.cdiv(count, OWN):
        _gradient(
            *(queries, candidates, query_inverse, candidate_inverse, count, pool),
            *(d_queries, d_temperature, tile),
            *(ids, log_sums, upstream, upstream_stride, scale, factor, first),
            *(True, WIDTH, OWN, OTHER, SLICE, DEPTH),
        )
    else:
        _gradient(
            *(candidates, queries, candidate_inverse, query_inverse, pool, count),
            *(d_candidates, None, tile - tl.cdiv(count, OWN)),
            *(ids, log_sums, upstream, upstream_stride, scale, factor, first),
            *(False, WIDTH, OWN, OTHER, SLICE, DEPTH),
        )


def _forward_triton(queries: Tensor, candidates: Tensor, *rest: Any) -> None:
    temperature, ids, loss, predictions, log_sums, of_queries, of_candidates, *options = rest
    (fixed, factor, first), inverses = options, (of_queries, of_candidates)
    arguments = queries, candidates, inverses, temperature, fixed, ids, first, predictions
    partial, positive, _ = score_tiles(
        *arguments, finds_norms=of_queries is not None, keeps_scores=False
    )
    tensors, tiles = (partial, positive, log_sums, loss), power_of_two(partial.shape[1])
    tile = {"ROWS": min(4096 // tiles, 1024), "TILES": tiles, "num_warps": 16}
    launch(_loss_kernel, (1,), *tensors, *partial.shape, factor, SUMMED=not loss.dim(), **tile)


def _backward_triton(queries: Tensor, candidates: Tensor, *rest: Any) -> None:
    (count, width), pool = queries.shape, len(candidates)
    launch(
        _backward_kernel,
        (cdiv(count, _OWN) + cdiv(pool, _OWN), cdiv(width, _SLICE)),
        *(queries, candidates, *rest, count, pool),
        WIDTH=width,
        OWN=_OWN,
        OTHER=_OTHER,
        SLICE=_SLICE,
        DEPTH=128 // queries.element_size(),
        num_warps=8,
    )


_forward = Kernel(triton=_forward_triton, numba="info_nce_fused.forward", reference=None)
_backward = Kernel(triton=_backward_triton, numba="info_nce_fused.backward", reference=None)


def _outputs(queries: Tensor, candidates: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The loss, the predictions, the log-sums, and the queries' and candidates' inverse lengths."""
    *_, cosine, reduction, predicts = rest
    count, pool = queries.shape[0], candidates.shape[0]
    log_sums = queries.new_empty(count, dtype=torch.float32)
    return (
        log_sums.new_empty(count if reduction == "none" else ()),
        log_sums.new_empty(count if predicts else 0, dtype=torch.int64),
        log_sums,
        log_sums.new_empty(count if cosine else 0),
        log_sums.new_empty(pool if cosine else 0),
    )


def _factor(reduction: str, queries: Tensor) -> float:
    return 1 / queries.shape[0] if reduction == "mean" else 1.0


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, fixed, first, cosine, reduction, predicts = arguments
    loss, predictions, log_sums, *inverses = outputs = _outputs(*arguments)
    written = (
        loss,
        predictions if predicts else None,
        log_sums,
        *(inverses if cosine else [None] * 2),
    )
    _forward(*inputs, *written, fixed, _factor(reduction, inputs[0]), first)
    return outputs


def _gradients(queries: Tensor, candidates: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the queries and the candidates, and each query's part of the temperature's."""
    parts = queries.new_empty(queries.shape[0], dtype=torch.float32)
    return queries.new_empty(queries.shape), candidates.new_empty(candidates.shape), parts


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, of_queries, of_candidates, upstream, fixed, first, cosine, reduction = arguments
    gradients, inverses = _gradients(*inputs), (of_queries, of_candidates) if cosine else [None] * 2
    options = upstream.dim(), fixed, _factor(reduction, inputs[0]), first
    _backward(*inputs, *inverses, upstream, *gradients, *options)
    return gradients


_forward_op = define(
    "info_nce_fused(Tensor queries, Tensor candidates, Tensor? temperature, Tensor? ids,"
    " float fixed, SymInt first, bool cosine, str reduction, bool predicts)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_forward,
    _outputs,
)
_backward_op = define(
    "info_nce_fused_backward(Tensor queries, Tensor candidates, Tensor? temperature, Tensor? ids,"
    " Tensor log_sums, Tensor query_inverse, Tensor candidate_inverse, Tensor upstream,"
    " float fixed, SymInt first, bool cosine, str reduction) -> (Tensor, Tensor, Tensor)",
    _run_backward,
    _gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options = inputs[4:-1]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *output[2:])


def _differentiate(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    d_queries, d_candidates, parts = _backward_op(*ctx.saved_tensors, upstream, *ctx.options)
    return d_queries, d_candidates, parts.sum() if ctx.needs_input_grad[2] else None, *[None] * 6


apply = differentiable(_forward_op, _save, _differentiate)
