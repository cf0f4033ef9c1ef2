"""Runs the encoder's blocks on weights that another model owns, and gives autograd their gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sentiwsp_kernels._backend import refuse_second_derivative, without_autocast

from ..models.encoder import Encoder
from ..models.gradients import Gradients
from ..models.layers import Batch


@dataclass(frozen=True)
class Call:
    """One forward pass."""

    encoder: Encoder  # It has no weights, and is never changed, so threads and copies can share it.
    pieces: Mapping[str, int]  # For each weight of the blocks, how many of the model's it joins.
    batch: Batch
    rows: Tensor | None
    dtype: torch.dtype
    recompute: bool


def _with_weights(module: Any, weights: Mapping[str, Tensor], prefix: str = "") -> Any:
    twin = copy(module)
    twin._parameters = {name: weights.get(prefix + name) for name in module._parameters}
    twin._modules = {
        name: _with_weights(part, weights, f"{prefix}{name}.")
        for name, part in module._modules.items()
    }
    return twin


def _joined(call: Call, theirs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Matrices are cast for the products, as autocast would. The kernels read vectors in fp32."""
    ours, start = {}, 0
    for name, count in call.pieces.items():
        parts = theirs[start : start + count]
        dtype = call.dtype if parts[0].dim() > 1 else torch.float32
        if count == 1:
            ours[name] = parts[0].detach().to(dtype).contiguous()
        else:
            ours[name] = parts[0].new_empty(count * len(parts[0]), *parts[0].shape[1:], dtype=dtype)
            torch._foreach_copy_(ours[name].chunk(count), list(parts))
        start += count
    return ours


def _forward(call: Call, x: Tensor, theirs: Sequence[Tensor], learning: bool) -> tuple[Any, ...]:
    """The states, and what a backward pass needs."""
    weights = _joined(call, theirs)
    encoder: Encoder = _with_weights(call.encoder, weights)
    if call.recompute:
        encoder.recompute_layers()
    context = encoder.context(call.batch, call.rows)
    residual = x.to(encoder.residual_dtype(call.dtype))
    states, kept = encoder.run_layers(residual, context, call.dtype, learning)
    return states, encoder, weights, context, kept


def _give_gradients(weights: Sequence[Tensor]) -> None:
    """A GPU wants one buffer, to take several layers in a product. A CPU reuses small ones."""
    sizes = [weight.numel() for weight in weights]
    if weights[0].is_cpu:
        buffers: Sequence[Tensor] = [
            torch.empty(n, dtype=torch.float32, device="cpu") for n in sizes
        ]
    else:
        buffers = weights[0].new_empty(sum(sizes), dtype=torch.float32).split(sizes)
    for weight, buffer in zip(weights, buffers, strict=True):
        weight.grad_dtype = torch.float32
        weight.grad = buffer.view(weight.shape)
    torch._foreach_zero_([b for w, b in zip(weights, buffers, strict=True) if w.dim() == 1])


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, *theirs: Tensor) -> Tensor:
        states, *ctx.kept = _forward(call, x, theirs, learning=True)
        ctx.call = call
        ctx.save_for_backward(x, *theirs)
        return states

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("An accelerated model")
        call, (x, *theirs) = ctx.call, ctx.saved_tensors
        with without_autocast(upstream.device):
            # A backward pass uses the activations up, so one with `retain_graph` makes them again.
            encoder, weights, context, kept = ctx.kept or _forward(call, x, theirs, True)[1:]
            ctx.kept, gradients = None, Gradients(in_bf16=False, overwrite=True)
            _give_gradients(list(weights.values()))
            dx = encoder.back_through_layers(upstream.contiguous(), kept, context, gradients)
            gradients.reduce()
        parts = (p for name, count in call.pieces.items() for p in weights[name].grad.chunk(count))
        return None, dx, *parts


def run_layers(call: Call, x: Tensor, theirs: Sequence[Tensor]) -> Tensor:
    """`x` is [tokens, hidden], and `theirs` are the model's weights in the order of `call.pieces`."""
    with without_autocast(x.device):
        if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *theirs)):
            return _Layers.apply(call, x, *theirs)
        with torch.no_grad():
            return _forward(call, x, theirs, learning=False)[0]
