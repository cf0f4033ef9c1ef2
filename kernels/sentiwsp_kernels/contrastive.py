"""`info_nce`: builds the pool of candidates, from this rank or from all, and scores it."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _info_nce as chunked
from . import _info_nce_fused as fused
from ._arguments import (
    INTEGERS,
    as_rows,
    check,
    check_choice,
    check_reduction,
    check_rows,
    product_dtype,
)
from ._chunked import wants_grads


class _GatherRows(torch.autograd.Function):
    """Every rank's rows in rank order. A row's gradient is the sum of what all ranks find for it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        parts = rows.new_empty(dist.get_world_size(), *rows.shape)
        dist.all_gather(list(parts.unbind()), rows.contiguous())
        return parts.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.unflatten(0, (dist.get_world_size(), -1))[dist.get_rank()]


def _contrast(
    queries: Tensor,
    pool: Tensor,
    ids: Tensor | None,
    temperature: float | Tensor,
    first: int,
    cosine: bool,
    reduction: str,
    predicts: bool,
) -> tuple[Tensor, ...]:
    """The loss, and each query's best candidate if it `predicts`."""
    count, device = queries.shape[0], queries.device
    if fused.suits(queries, pool):
        learnt, fixed = (temperature, 1) if isinstance(temperature, Tensor) else (None, temperature)
        options = float(fixed), first, cosine, reduction, predicts
        return fused.apply(queries, pool, learnt, ids, *options)[:2]
    if not isinstance(temperature, Tensor):
        temperature = torch.full((), temperature, dtype=torch.float32, device=device)
    summed, with_grads = reduction != "none", wants_grads(reduction, queries, pool, temperature)
    loss, predictions, *_ = chunked.apply(
        queries, pool, temperature, ids, first, cosine, predicts, None, summed, with_grads
    )
    return loss / max(count, 1) if reduction == "mean" else loss, predictions


def info_nce(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor | None = None,
    *,
    temperature: float | Tensor = 0.05,
    reduction: str = "mean",
    similarity: str = "cosine",
    symmetric: bool = False,
    positive_ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    gather: bool = False,
    return_predictions: bool = False,
) -> Any:
    """The fp32 cross-entropy of each query's positive among all positives and all negatives.

    `queries` and `positives` are `[..., D]`, and `negatives` `[..., t, D]`; the leading axes are
    one batch. `temperature` may be a tensor that learns. `similarity` is "cosine" or "dot".
    `symmetric` averages in the loss of each positive among the queries. Given `positive_ids`
    `[...]` and `negative_ids` `[..., t]`, a copy of a query's positive is not held against it.

    `gather` adds the other ranks' candidates; every rank must pass the same shapes. The result is
    this rank's loss, and gradients averaged over ranks are those of the whole batch's mean.

    `return_predictions` adds each query's best candidate `[...]`. Positives are numbered first, and
    this rank's before the others', so query `i` is right where it is `i`.
    """
    width, shape, device = check_rows("queries", queries), queries.shape[:-1], queries.device
    check("positives", positives, queries.shape, device)
    check_reduction(reduction)
    check_choice("similarity", similarity, ("cosine", "dot"))
    if gather and not dist.is_initialized():
        raise ValueError("gather needs torch.distributed.init_process_group to have been called")
    if isinstance(temperature, Tensor):
        check("temperature", temperature, (1,) * temperature.dim(), device)
        temperature = temperature.float().reshape(())
    elif not temperature > 0:
        raise ValueError(f"temperature is {temperature}; expected a positive number")
    dtype, cosine = product_dtype(queries, positives), similarity == "cosine"
    queries, positives = as_rows(queries).to(dtype), as_rows(positives).to(dtype)
    if positive_ids is not None:
        check("positive_ids", positive_ids, shape, device, INTEGERS)
        positive_ids = positive_ids.reshape(-1)
    if (negative_ids is not None) != (negatives is not None and positive_ids is not None):
        raise ValueError("negative_ids is needed when, and only when, negatives have positive_ids")

    pool, pool_ids = positives, positive_ids
    if negatives is not None:
        check_rows("negatives", negatives)
        each = negatives.shape[-2] if negatives.dim() > 1 else 1
        check("negatives", negatives, (*shape, each, width), device)
        pool = torch.cat([positives, negatives.reshape(-1, width).to(dtype)])
        if positive_ids is not None and negative_ids is not None:
            check("negative_ids", negative_ids, (*shape, each), device, INTEGERS)
            pool_ids = torch.cat([positive_ids, negative_ids.reshape(-1)])

    def contrast(anchors: Tensor, candidates: Tensor, ids: Tensor | None, predicts: bool) -> Any:
        first = dist.get_rank() * candidates.shape[0] if gather else 0
        if gather:
            candidates = _GatherRows.apply(candidates)
            ids = None if ids is None else _GatherRows.apply(ids)
        options = temperature, first, cosine, reduction, predicts
        loss, best = _contrast(anchors, candidates, ids, *options)
        return loss, (best - first) % candidates.shape[0] if gather and predicts else best

    loss, predictions = contrast(queries, pool, pool_ids, return_predictions)
    if symmetric:
        loss = (loss + contrast(positives, queries, positive_ids, False)[0]) / 2
    loss = loss.view(shape) if reduction == "none" else loss
    return (loss, predictions.view(shape)) if return_predictions else loss
