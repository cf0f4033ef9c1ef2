"""The padding-free encoder: one flat `[tokens, hidden]` tensor from the embedding to the loss.

Dropout follows the batch's `keys`, one random number a token, so a pass that is recomputed drops the
same values. Each place that drops has a `site` number, which gives it a mask of its own.
"""

from __future__ import annotations

import re

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sentiwsp_kernels import bias_gelu, dropout_add_layer_norm, varlen_attention

from .backbone import Backbone
from .layers import Batch, Dense, Embedding, dropout
from .shape import Shape

SITES = 512  # Dropout sites that one model may use, from its first on.
_SITES_A_BLOCK = 3


class Embeddings(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.first_position = shape.first_position
        self.words = Embedding(shape.vocabulary, shape.embedding, shape.pad)
        self.positions = Embedding(shape.positions, shape.embedding)
        self.types = Embedding(shape.types, shape.embedding)
        self.norm = nn.LayerNorm(shape.embedding, shape.eps)

    def forward(self, batch: Batch) -> Tensor:
        rest = self.positions(batch["positions"] + self.first_position)
        first_type: Tensor | None = self.types.weight[0]
        if "types" in batch and len(self.types.weight) > 1:
            rest, first_type = rest + self.types(batch["types"]), None
        words, norm = self.words(batch["ids"]), self.norm
        return dropout_add_layer_norm(
            words, rest, norm.weight, norm.bias, x_bias=first_type, eps=norm.eps
        )

    def equals(self, other: Embeddings) -> bool:
        ours, theirs = list(self.parameters()), list(other.parameters())
        return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


class Block(nn.Module):
    """x = norm(x + attention(x)), and then x = norm(x + mlp(x))."""

    def __init__(self, shape: Shape, site: int) -> None:
        super().__init__()
        self.shape, self.site = shape, site
        self.qkv = Dense(shape.hidden, 3 * shape.hidden)
        self.attention_output = Dense(shape.hidden, shape.hidden)
        self.norm_after_attention = nn.LayerNorm(shape.hidden, shape.eps)
        self.up = Dense(shape.hidden, shape.inner)
        self.down = Dense(shape.inner, shape.hidden)
        self.norm_after_mlp = nn.LayerNorm(shape.hidden, shape.eps)

    def forward(
        self, x: Tensor, offsets: Tensor, keys: Tensor | None, rows: Tensor | None
    ) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, self.shape.heads, -1))
        rates = self.shape.dropout if keys is not None else type(self.shape.dropout)(0, 0, 0, 0)
        attended = varlen_attention(
            qkv, offsets, dropout=rates.attention, keys=keys, site=self.site
        ).flatten(1)
        if rows is not None:
            x, attended = x.index_select(0, rows), attended.index_select(0, rows)
            keys = None if keys is None else keys[rows]
        x = _add_and_norm(
            x,
            attended,
            self.attention_output,
            self.norm_after_attention,
            rates.attention_output,
            keys,
            self.site + 1,
        )
        activated = bias_gelu(self.up.product(x), self.up.bias)
        return _add_and_norm(
            x, activated, self.down, self.norm_after_mlp, rates.mlp_output, keys, self.site + 2
        )


def _add_and_norm(
    residual: Tensor,
    x: Tensor,
    dense: Dense,
    norm: nn.LayerNorm,
    p: float,
    keys: Tensor | None,
    site: int,
) -> Tensor:
    """norm(residual + dropout(dense(x))), with all but the product in one fused op."""
    return dropout_add_layer_norm(
        dense.product(x),
        residual,
        norm.weight,
        norm.bias,
        x_bias=dense.bias,
        eps=norm.eps,
        dropout=p,
        keys=keys,
        site=site,
    )


class Encoder(Backbone):
    def __init__(self, shape: Shape, site: int = 0) -> None:
        super().__init__()
        self.shape, self.site, self.width, self._recompute = shape, site, shape.hidden, False
        self.embeddings = Embeddings(shape)
        self.project = (
            Dense(shape.embedding, shape.hidden) if shape.embedding != shape.hidden else None
        )
        # The embeddings and a classifier's head have the sites before the first block's.
        self.layers = nn.ModuleList(
            Block(shape, site + _SITES_A_BLOCK * (n + 1)) for n in range(shape.layers)
        )

    def forward(self, batch: Batch, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        """Given `rows`, the last layer is finished for those tokens alone."""
        keys = batch.get("keys")
        x = dropout(self.embeddings(batch).to(dtype), self.shape.dropout.embedding, keys, self.site)
        if self.project is not None:
            x = self.project(x)
        for number, block in enumerate(self.layers, 1):
            arguments = x, batch["offsets"], keys, rows if number == self.shape.layers else None
            if self._recompute and torch.is_grad_enabled():
                x = checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(*arguments)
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
