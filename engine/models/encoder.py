"""The padding-free encoder: one flat `[tokens, hidden]` tensor from the embedding to the loss.

Dropout follows the batch's `keys`, one random number a token, so a pass that is recomputed drops the
same values. Each place that drops has a `site` number, which gives it a mask of its own.

The backward pass is written by hand, here, in `embeddings.py` and in `block.py`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from sentiwsp_kernels import form_for, rotary_angles
from sentiwsp_kernels._backend import refuse_second_derivative, without_autocast
from sentiwsp_kernels.products import linear

from .backbone import Backbone, Role
from .block import SITES_A_BLOCK, Block, Context, Norm, Saved, Upstream
from .embeddings import Embeddings
from .gradients import Gradients, Stacks
from .layers import Batch, Dense, copy_of
from .shape import Attention, DropoutRates, Shape

SITES = 512  # Dropout sites that one model may use, from its first on.
LAYERS_TOGETHER = 4  # On a GPU, in one product for their weights' gradients, which then fills it.
# For each layer, its activations, or with recomputing only its `x` and its residual.
Activations = list[Saved | tuple[Tensor, Tensor]]


@dataclass(eq=False)
class _Pass:
    """What a forward pass keeps for its backward pass."""

    batch: Batch
    context: Context
    norm: Norm  # Of the embeddings.
    embedded: Tensor
    layers: Activations


class _Encode(torch.autograd.Function):
    """The whole encoder is one node to autograd. `weight` is there so that autograd tracks it."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        encoder: Encoder,
        batch: Batch,
        dtype: torch.dtype,
        rows: Tensor | None,
    ) -> Tensor:
        states, ctx.kept = encoder.run(batch, dtype, rows, learning=True)
        ctx.encoder = encoder
        return states

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, ...]:
        refuse_second_derivative("The encoder")
        kept, ctx.kept = ctx.kept, None
        if kept is None:
            raise RuntimeError("The encoder's backward pass uses up its activations, and runs once")
        with without_autocast(upstream.device):
            ctx.encoder.backward(upstream.contiguous(), kept)
        return (None,) * 5


class Encoder(Backbone):
    layers: Any  # A list of `Block`.

    def __init__(self, shape: Shape, site: int = 0) -> None:
        super().__init__()
        self.shape, self.site, self._recompute = shape, site, False
        self.width, self.pooling = shape.hidden, shape.pooling
        self.embeddings = Embeddings(shape)
        self.project = (
            Dense(shape.embedding, shape.hidden) if shape.embedding != shape.hidden else None
        )
        # The embeddings and a classifier's head have the sites before the first block's.
        self.layers = nn.ModuleList(
            Block(shape, attention, number, site + SITES_A_BLOCK * (number + 1))
            for number, attention in enumerate(shape.attention or [Attention()] * shape.layers)
        )
        # It is called when a backward pass has finished the matrices of some layers, and is told
        # whether that is the only pass under way.
        self.on_finished: Callable[[range, bool], None] | None = None
        self._under_way: WeakSet[_Pass] = WeakSet()
        self.bf16_gradients = False  # Whether its blocks' matrices add theirs up in `.bf16_grad`.

    def context(self, batch: Batch, rows: Tensor | None) -> Context:
        shape, keys = self.shape, batch.get("keys")
        bases = {each.rotary_base for each in shape.attention if each.rotary_base is not None}
        dim = shape.hidden // shape.heads
        angles = {base: rotary_angles(batch["positions"], dim, base) for base in sorted(bases)}
        rates = DropoutRates() if keys is None else shape.dropout
        return Context(batch["offsets"], angles, keys, rates, rows)

    def _spans(self, context: Context, learning: bool) -> list[range]:
        """The runs of layers whose weights' gradients are taken together."""
        batched = learning and not self._recompute and form_for(context.offsets.device) == "triton"
        size, count = LAYERS_TOGETHER if batched else 1, self.shape.layers
        alike = count - (context.rows is not None)  # A last layer with fewer rows stands apart.
        spans = [range(first, min(first + size, alike)) for first in range(0, alike, size)]
        return spans if alike == count else [*spans, range(alike, count)]

    def forward(self, batch: Batch, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        """Given `rows`, the last layer is finished for those tokens alone."""
        weight = self.embeddings.norm.weight
        with without_autocast(weight.device):
            if torch.is_grad_enabled() and weight.requires_grad:
                return _Encode.apply(weight, self, batch, dtype, rows)
            return self.run(batch, dtype, rows, learning=False)[0]

    def residual_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """A pre-norm residual grows to thousands, and bf16 would round away what each layer adds."""
        return torch.float32 if self.shape.prenorm else dtype

    def run(
        self, batch: Batch, dtype: torch.dtype, rows: Tensor | None, learning: bool
    ) -> tuple[Tensor, _Pass]:
        context, wide = self.context(batch, rows), self.residual_dtype(dtype)
        embedded, norm = self.embeddings(batch, wide, self.site, context.rates.embedding)
        residual = embedded
        if self.project is not None:
            weight, bias = (copy_of(each, dtype) for each in self.project.parameters())
            residual = linear(residual, weight, bias)
        states, layers = self.run_layers(residual, context, dtype, learning)
        self._under_way.add(kept := _Pass(batch, context, norm, embedded, layers))
        return states, kept

    def run_layers(
        self, residual: Tensor, context: Context, dtype: torch.dtype, learning: bool
    ) -> tuple[Tensor, Activations]:
        x, kept = residual.to(dtype), Activations()
        for span in self._spans(context, learning):
            stacks = Stacks(span)
            for number in span:
                inputs = x, residual
                x, residual, saved = self.layers[number].forward(*inputs, context, stacks)
                if learning:
                    kept.append(inputs if self._recompute else saved)
                del saved
        return x, kept

    def back_through_layers(
        self, d_states: Tensor, kept: Activations, context: Context, gradients: Gradients
    ) -> Tensor:
        """The gradient of the first layer's input. Each layer's activations are freed on the way."""
        upstream: Upstream = d_states, None
        for span in reversed(self._spans(context, learning=True)):
            stacks = Stacks(span)
            for number in reversed(span):
                block, saved = self.layers[number], kept.pop()
                if not isinstance(saved, Saved):
                    saved = block.forward(*saved, context, stacks)[2]
                upstream = block.backward(upstream, saved, context, stacks, gradients)
            gradients.flush()
            if self.on_finished:
                self.on_finished(span, not self._under_way)
        dx, d_residual = upstream
        return dx if d_residual is None else d_residual.add_(dx)

    def backward(self, d_states: Tensor, kept: _Pass) -> None:
        """Adds to every weight's gradient."""
        gradients = Gradients(self.bf16_gradients)
        self._under_way.discard(kept)
        dx = self.back_through_layers(d_states, kept.layers, kept.context, gradients)
        if self.project is not None:
            dx = self.project.backward(dx, kept.embedded, with_bias=True)
        self.embeddings.backward(dx, kept.norm, kept.batch, gradients)
        gradients.reduce()

    def roles(self) -> dict[Tensor, Role]:
        roles = super().roles()
        for block in self.layers:
            roles |= {each: roles[each]._replace(in_block=True) for each in block.matrices()}
        for dense in (self.project, *(block.qkv for block in self.layers)):
            if dense is not None and dense.bias is not None:  # The product itself adds these.
                roles[dense.bias] = roles[dense.bias]._replace(has_copy=True)
        return roles

    def depth_of(self, name: str) -> int:
        layer = re.match(r"layers\.(\d+)\.", name)
        return int(layer[1]) + 1 if layer else 0

    def recompute_layers(self) -> None:
        self._recompute = True

    def word_table(self) -> Tensor:
        return self.embeddings.words.weight

    def share_embeddings(self, other: Backbone, even_if_different: bool) -> bool:
        if not isinstance(other, Encoder):
            return False
        if not (even_if_different or self.embeddings.equals(other.embeddings)):
            return False
        other.embeddings.words.also_multiplied |= self.embeddings.words.also_multiplied
        self.embeddings = other.embeddings
        return True
