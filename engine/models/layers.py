"""Layers whose weights stay in fp32 while their products run in bf16, on the weights' copies."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sentiwsp_kernels.dropout import keyed_dropout
from sentiwsp_kernels.embedding import add_rows
from sentiwsp_kernels.products import add_outer_sum, linear
from sentiwsp_kernels.sums import accumulate, column_sums

Batch = dict[str, Tensor]


def copy_of(weight: Any, dtype: torch.dtype) -> Any:
    """The weight in `dtype`, for code that autograd does not see. None stays None."""
    if weight is None or weight.dtype == dtype:
        return weight
    return weight.bf16_copy if hasattr(weight, "bf16_copy") else weight.to(dtype)


def gradient_of(weight: Any) -> Any:
    """The fp32 tensor that the weight's gradient adds up in. None stays None."""
    if weight is not None and weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return None if weight is None else weight.grad


class _Bf16Copy(torch.autograd.Function):
    """Stands in for the weight, and adds its gradient straight to the weight's."""

    @staticmethod
    def forward(ctx: Any, weight: Any) -> Tensor:
        ctx.weight = weight
        return weight.bf16_copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        accumulate(gradient_of(ctx.weight), grad.contiguous(), None, False)


def as_dtype(weight: Any, dtype: torch.dtype) -> Tensor:
    """As `copy_of`, under autograd."""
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
        add_rows(gradient_of(ctx.table), ctx.ids, grad, skip=ctx.pad)
        return None, None, None


class Embedding(nn.Module):
    def __init__(self, rows: int, width: int, pad: int | None = None) -> None:
        super().__init__()
        self.weight, self.pad = nn.Parameter(torch.empty(rows, width)), pad
        self.also_multiplied = False  # By a generator's head, which then needs a bf16 copy of it.

    def forward(self, ids: Tensor) -> Tensor:
        return _Lookup.apply(self.weight, ids, self.pad)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dense: Dense, with_bias: bool) -> Tensor:
        ctx.dense, ctx.with_bias = dense, with_bias
        ctx.save_for_backward(x)
        bias = copy_of(dense.bias, x.dtype) if with_bias else None
        return linear(x, copy_of(weight, x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        dx = ctx.dense.backward(upstream.contiguous(), *ctx.saved_tensors, ctx.with_bias)
        return dx, None, None, None


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias: Any = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x, with_bias=True)

    def product(self, x: Tensor) -> Tensor:
        """Leaves out the bias, for a fused op to add."""
        return self._multiply(x, with_bias=False)

    def _multiply(self, x: Tensor, with_bias: bool) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return _Linear.apply(rows, self.weight, self, with_bias).view(
            *x.shape[:-1], len(self.weight)
        )

    def backward(self, upstream: Tensor, x: Tensor, with_bias: bool) -> Tensor:
        """Adds to its weights' gradients, and returns that of `x`."""
        add_outer_sum(gradient_of(self.weight), upstream, x)
        if with_bias and self.bias is not None:
            gradient_of(self.bias).add_(column_sums(upstream))
        return linear(upstream, copy_of(self.weight, x.dtype).T)


def initialise(module: nn.Module, seed: int) -> None:
    """Gives matrices BERT's random start. Biases and LayerNorm are built with theirs."""
    draws = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for part in module.modules():
            if isinstance(part, Dense | Embedding):
                part.weight.normal_(0, 0.02, generator=draws)
