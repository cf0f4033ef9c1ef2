"""Layers whose weights stay in fp32 while their products run in bf16, on the weights' copies."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sentiwsp_kernels.dropout import keyed_dropout
from sentiwsp_kernels.embedding import add_rows

Batch = dict[str, Tensor]
_CACHED_VALUES = 2**19  # A piece of this many, widened to fp32, stays in a CPU's cache.


class _Bf16Copy(torch.autograd.Function):
    """Stands in for the weight, and adds its gradient straight to the weight's."""

    @staticmethod
    def forward(ctx: Any, weight: Any) -> Tensor:
        ctx.weight = weight
        return weight.bf16_copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        size = _CACHED_VALUES if grad.is_cpu else grad.numel()  # A CPU widens before it adds.
        totals = ctx.weight.grad.view(-1).split(size)
        for total, piece in zip(totals, grad.reshape(-1).split(size), strict=True):
            total.add_(piece)


def as_dtype(weight: Any, dtype: torch.dtype) -> Tensor:
    if weight.dtype == dtype or not hasattr(weight, "bf16_copy"):
        return weight.to(dtype)
    return _Bf16Copy.apply(weight) if torch.is_grad_enabled() else weight.bf16_copy


def dropout(x: Tensor, p: float, keys: Tensor | None, site: int) -> Tensor:
    return x if keys is None else keyed_dropout(x, p, keys, site)


class _Lookup(torch.autograd.Function):
    """Adds to the rows that were used; `F.embedding` would fill a whole table with zeros first."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, pad: int | None) -> Tensor:
        ctx.table, ctx.ids, ctx.pad = table, ids, pad
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        if ctx.table.grad is None:
            ctx.table.grad = torch.zeros_like(ctx.table)
        add_rows(ctx.table.grad, ctx.ids, grad, skip=ctx.pad)
        return None, None, None


class Embedding(nn.Module):
    def __init__(self, rows: int, width: int, pad: int | None = None) -> None:
        super().__init__()
        self.weight, self.pad = nn.Parameter(torch.empty(rows, width)), pad
        self.also_multiplied = False  # By a generator's head, which then needs a bf16 copy of it.

    def forward(self, ids: Tensor) -> Tensor:
        return _Lookup.apply(self.weight, ids, self.pad)


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias: Any = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(x, as_dtype(self.weight, x.dtype), bias)

    def product(self, x: Tensor) -> Tensor:
        """Leaves out the bias, for a fused op to add."""
        return F.linear(x, as_dtype(self.weight, x.dtype))


def initialise(module: nn.Module, seed: int) -> None:
    """Gives matrices BERT's random start. Biases and LayerNorm are built with theirs."""
    draws = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for part in module.modules():
            if isinstance(part, Dense | Embedding):
                part.weight.normal_(0, 0.02, generator=draws)
