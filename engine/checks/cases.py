"""Each public op beside its formula in plain PyTorch. The doctor and the tests both go by this list."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import sentiwsp_kernels as ops
from sentiwsp_kernels.dropout import keyed_dropout

Tensors = dict[str, Tensor]


@dataclass
class Case:
    make: Callable[[int, int], Tensors]  # Random arguments, given the rows and the width.
    run: Callable[..., Tensor]
    formula: Callable[..., Tensor]
    loss: bool = False  # Whether it takes `reduction`.
    drops: bool = False  # Whether it takes `dropout` and `keys`.


def _reduce(losses: Tensor, reduction: str, count: Any) -> Tensor:
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / max(count, 1)}[reduction]


def rtd_formula(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    replaced: Tensor,
    mask: Tensor,
    reduction: str = "mean",
) -> Tensor:
    z = F.linear(hidden, weight, bias)[..., 0]
    losses = F.binary_cross_entropy_with_logits(z, replaced.to(z.dtype), reduction="none")
    return _reduce(losses * mask, reduction, mask.sum())


def mlm_formula(
    hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, reduction: str = "mean"
) -> Tensor:
    logits = F.linear(hidden, weight, bias).reshape(-1, len(weight))
    losses = F.cross_entropy(logits, labels.reshape(-1), reduction="none").view(labels.shape)
    return _reduce(losses, reduction, (labels != -100).sum())


def info_nce_formula(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor | None = None,
    temperature: float | Tensor = 0.05,
    reduction: str = "mean",
    similarity: str = "cosine",
    symmetric: bool = False,
    positive_ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
) -> Tensor:
    shape, width = queries.shape[:-1], queries.shape[-1]
    q, p = queries.reshape(-1, width), positives.reshape(-1, width)
    pool = p if negatives is None else torch.cat([p, negatives.reshape(-1, width)])

    def direction(a: Tensor, b: Tensor, others: Tensor | None) -> Tensor:
        if similarity == "cosine":
            a, b = F.normalize(a, dim=1), F.normalize(b, dim=1)
        scores, own = a @ b.T / temperature, torch.arange(len(a), device=a.device)
        if positive_ids is not None:
            ids = torch.cat([i.flatten() for i in (positive_ids, others) if i is not None])
            repeats = ids[: len(a), None] == ids
            repeats[own, own] = False
            scores = scores.masked_fill(repeats, -torch.inf)
        return F.cross_entropy(scores, own, reduction="none")

    losses = direction(q, pool, negative_ids)
    if symmetric:
        losses = (losses + direction(p, q, None)) / 2
    return _reduce(losses.view(shape), reduction, len(q))


def layer_norm_formula(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_bias: Tensor,
    dropout: float = 0,
    keys: Tensor | None = None,
) -> Tensor:
    x = keyed_dropout(x + x_bias, dropout, keys, 0)
    return F.layer_norm(residual + x, weight.shape, weight, bias, 1e-12)


def attention_formula(
    qkv: Tensor,
    offsets: Tensor,
    dropout: float = 0,
    keys: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    parts = [qkv[:0, 0]]
    for start, end in pairwise(offsets.tolist()):
        q, k, v = qkv[start:end].unbind(1)
        scores = torch.einsum("ihd,jhd->ijh", q, k) / q.shape[2] ** 0.5
        if window is not None:
            places = torch.arange(end - start, device=q.device)
            scores[(places[:, None] - places).abs() > window] = -torch.inf
        weights = scores.softmax(1)
        if keys is not None:
            weights = keyed_dropout(weights.flatten(1), dropout, keys[start:end], 0).view_as(
                weights
            )
        parts.append(torch.einsum("ijh,jhd->ihd", weights, v))
    return torch.cat([*parts, qkv[offsets[-1] :, 0] * 0])


def _prenorm(x: Tensor, residual: Tensor, weight: Tensor, **options: Any) -> Tensor:
    out, total = ops.dropout_add_layer_norm(x, residual, weight, None, prenorm=True, **options)
    return out + total / 2


def _prenorm_formula(
    x: Tensor, residual: Tensor, weight: Tensor, dropout: float = 0, keys: Tensor | None = None
) -> Tensor:
    total = residual + keyed_dropout(x, dropout, keys, 0)
    return F.layer_norm(total, weight.shape, weight, None, 1e-12) + total / 2


def _geglu_formula(x: Tensor) -> Tensor:
    z, gate = x.chunk(2, -1)
    return F.gelu(z) * gate


def _rotary(qkv: Tensor) -> Tensor:
    positions = torch.arange(qkv.shape[0], device=qkv.device)
    return ops.rotary_embedding(qkv, ops.rotary_angles(positions, qkv.shape[3]))


def _rotary_formula(qkv: Tensor) -> Tensor:
    """Each pair of values is a complex number, which turns by its position times its frequency."""
    tokens, _, _, dim = qkv.shape
    angles = torch.outer(
        torch.arange(tokens).double(), 10_000 ** -(torch.arange(0, dim, 2).double() / dim)
    )
    turned = torch.complex(*qkv[:, :2].chunk(2, 3)) * torch.exp(1j * angles)[:, None, None]
    return torch.cat([torch.cat([turned.real, turned.imag], 3), qkv[:, 2:]], 1)


def normal(**shapes: Any) -> Tensors:
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def _make_rtd(rows: int, width: int) -> Tensors:
    return normal(hidden=(rows, width), bias=1) | {
        "weight": torch.randn(1, width) / width**0.5,
        "replaced": torch.rand(rows) < 0.3,
        "mask": torch.arange(rows) % 5 != 3,
    }


def make_mlm(rows: int, width: int, vocabulary: int = 301) -> Tensors:
    labels = torch.randint(vocabulary, (rows,))
    labels[1::4] = -100
    return {
        "hidden": torch.randn(rows, width),
        "weight": torch.randn(vocabulary, width) / width**0.5,
        "bias": torch.randn(vocabulary),
        "labels": labels,
    }


def _make_info_nce(rows: int, width: int) -> Tensors:
    vectors = normal(queries=(rows, width), positives=(rows, width), negatives=(rows, 2, width))
    return vectors | {"temperature": torch.tensor(0.25)}


def _make_attention(rows: int, width: int) -> Tensors:
    cuts = torch.randint(rows + 1, (3,)).sort().values
    return {"qkv": torch.randn(rows, 3, 2, width), "offsets": F.pad(cuts, (1, 0)).int()}


CASES = {
    "rtd_loss": Case(_make_rtd, ops.rtd_loss, rtd_formula, loss=True),
    "mlm_loss_and_sample": Case(
        make_mlm, lambda **k: ops.mlm_loss_and_sample(**k)[0], mlm_formula, loss=True
    ),
    "info_nce": Case(_make_info_nce, ops.info_nce, info_nce_formula, loss=True),
    "bias_gelu": Case(
        lambda n, w: normal(x=(n, w), bias=w), ops.bias_gelu, lambda x, bias: F.gelu(x + bias)
    ),
    "dropout_add_layer_norm": Case(
        lambda n, w: normal(x=(n, w), residual=(n, w), weight=w, bias=w, x_bias=w),
        ops.dropout_add_layer_norm,
        layer_norm_formula,
        drops=True,
    ),
    "varlen_attention": Case(_make_attention, ops.varlen_attention, attention_formula, drops=True),
    "varlen_attention in a window": Case(
        _make_attention,
        partial(ops.varlen_attention, window=3),
        partial(attention_formula, window=3),
        drops=True,
    ),
    "dropout_add_layer_norm, pre-norm": Case(
        lambda n, w: normal(x=(n, w), residual=(n, w), weight=w),
        _prenorm,
        _prenorm_formula,
        drops=True,
    ),
    "geglu": Case(lambda n, w: normal(x=(n, 2 * w)), ops.geglu, _geglu_formula),
    "rotary_embedding": Case(lambda n, w: normal(qkv=(n, 3, 2, 2 * w)), _rotary, _rotary_formula),
}


def place(
    tensors: Tensors, device: torch.device | str, dtype: torch.dtype = torch.float32
) -> Tensors:
    return {
        k: t.to(device, dtype if t.is_floating_point() else t.dtype) for k, t in tensors.items()
    }


def evaluate(
    function: Callable[..., Tensor],
    tensors: Tensors,
    upstream: Tensor | None = None,
    **options: Any,
) -> Tensors:
    """The result, and the gradient of each float argument."""
    leaves = {k: t.detach().requires_grad_(t.is_floating_point()) for k, t in tensors.items()}
    out = function(**leaves, **options)
    if upstream is None:
        upstream = torch.arange(1.0, out.numel() + 1).sin().view(out.shape).bfloat16()
    floats = {k: t for k, t in leaves.items() if t.requires_grad}
    grads = torch.autograd.grad(out, list(floats.values()), upstream.to(out))
    return {"out": out.detach()} | dict(zip(floats, grads, strict=True))
