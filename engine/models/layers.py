"""Layers whose weights stay in fp32 while their products run in a 16-bit type.

A matrix may carry a `shadow`, its 16-bit copy, which the optimizer keeps current. That spares the
cast that autocast would make of every weight in every pass.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sentiwsp_kernels.embedding import add_rows

Batch = dict[str, Tensor]


class _Shadow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Any) -> Tensor:
        ctx.weight = weight
        return weight.shadow.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        # A CPU widens all of `grad` before it adds, so it gets pieces that stay in cache.
        size = 2**19 if grad.is_cpu else grad.numel()
        totals = ctx.weight.grad.view(-1).split(size)
        for total, piece in zip(totals, grad.reshape(-1).split(size), strict=True):
            total.add_(piece)


def as_dtype(weight: Any, dtype: torch.dtype) -> Tensor:
    if weight.dtype == dtype or not hasattr(weight, "shadow"):
        return weight.to(dtype)
    return _Shadow.apply(weight) if torch.is_grad_enabled() else weight.shadow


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


class Table(nn.Module):
    def __init__(self, rows: int, width: int, pad: int | None = None) -> None:
        super().__init__()
        self.weight, self.pad = nn.Parameter(torch.empty(rows, width)), pad

    def forward(self, ids: Tensor) -> Tensor:
        return _Lookup.apply(self.weight, ids, self.pad)


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, as_dtype(self.weight, x.dtype), self.bias.to(x.dtype))

    def product(self, x: Tensor) -> Tensor:
        """Without the bias, for a fused op to add."""
        return F.linear(x, as_dtype(self.weight, x.dtype))


def initialise(module: nn.Module, seed: int) -> None:
    """BERT's start for matrices. Biases and LayerNorm are built with theirs."""
    draws = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for part in module.modules():
            if isinstance(part, Dense | Table):
                part.weight.normal_(0, 0.02, generator=draws)


def cast_shadows(model: nn.Module, dtype: torch.dtype) -> None:
    """Brings every shadow up to date, and gives one to each `Dense` that no optimizer has."""
    for part in model.modules() if dtype != torch.float32 else ():
        weights: dict[str, Any] = dict(part.named_parameters(recurse=False))
        for name, weight in weights.items():
            if hasattr(weight, "shadow"):
                weight.shadow.copy_(weight.detach())
            elif isinstance(part, Dense) and name == "weight":
                weight.shadow = weight.detach().to(dtype)
