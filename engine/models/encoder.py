"""The padding-free encoder: one flat `[tokens, hidden]` tensor from the embedding to the loss.

Dropout follows the batch's `keys`, one random number a token, so a pass that is recomputed drops the
same values. Each place that drops has a `site` number, which gives it a mask of its own.
"""

from __future__ import annotations

import re

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sentiwsp_kernels import dropout_add_layer_norm, rotary_angles

from .backbone import Backbone
from .block import SITES_A_BLOCK, Block, Context
from .layers import Batch, Dense, Embedding, dropout
from .shape import Attention, DropoutRates, Shape

SITES = 512  # Dropout sites that one model may use, from its first on.


class Embeddings(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.first_position = shape.embedding, shape.first_position
        self.words = Embedding(shape.vocabulary, width, shape.pad)
        self.positions = Embedding(shape.positions, width) if shape.position_table else None
        self.types = Embedding(shape.types, width) if shape.types else None
        self.norm = nn.LayerNorm(width, shape.eps, bias=shape.bias)

    def forward(self, batch: Batch) -> Tensor:
        if self.positions is None:
            return self.norm(self.words(batch["ids"]))
        rest, first_type = self.positions(batch["positions"] + self.first_position), None
        if self.types is not None:
            if "types" in batch and len(self.types.weight) > 1:
                rest = rest + self.types(batch["types"])
            else:
                first_type = self.types.weight[0]
        words, norm = self.words(batch["ids"]), self.norm
        return dropout_add_layer_norm(
            words, rest, norm.weight, norm.bias, x_bias=first_type, eps=norm.eps
        )

    def equals(self, other: Embeddings) -> bool:
        ours, theirs = list(self.parameters()), list(other.parameters())
        alike = len(ours) == len(theirs) and self.first_position == other.first_position
        return alike and all(map(torch.equal, ours, theirs))


class Encoder(Backbone):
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
            Block(shape, attention, site + SITES_A_BLOCK * number)
            for number, attention in enumerate(shape.attention or [Attention()] * shape.layers, 1)
        )

    def _context(self, batch: Batch) -> Context:
        shape, keys = self.shape, batch.get("keys")
        bases = {each.rotary_base for each in shape.attention if each.rotary_base is not None}
        dim = shape.hidden // shape.heads
        angles = {base: rotary_angles(batch["positions"], dim, base) for base in sorted(bases)}
        return Context(
            batch["offsets"], angles, keys, DropoutRates() if keys is None else shape.dropout
        )

    def forward(self, batch: Batch, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        """Given `rows`, the last layer is finished for those tokens alone."""
        context = self._context(batch)
        # A pre-norm residual grows to thousands, and bf16 would round away what each layer adds.
        residual = self.embeddings(batch).to(torch.float32 if self.shape.prenorm else dtype)
        residual = dropout(residual, context.rates.embedding, context.keys, self.site)
        if self.project is not None:
            residual = self.project(residual)
        x = residual.to(dtype)
        for number, block in enumerate(self.layers, 1):
            arguments = x, residual, context, rows if number == len(self.layers) else None
            if self._recompute and torch.is_grad_enabled():
                x, residual = checkpoint(
                    block, *arguments, use_reentrant=False, preserve_rng_state=False
                )
            else:
                x, residual = block(*arguments)
        return x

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
