"""The padding-free encoder: one flat `[tokens, hidden]` tensor from the embedding to the loss.

A batch holds `ids` and `positions` [tokens], `offsets` [sequences + 1], and perhaps `types`.
Dropout is on when, and only when, it also holds `keys`, one random number a token. There is no
training mode to forget, and a pass that is recomputed drops the same values.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sentiwsp_kernels import bias_gelu, dropout_add_layer_norm, varlen_attention
from sentiwsp_kernels.dropout import keyed_dropout

from .layers import Batch, Dense, Table
from .shape import Shape

SITES = 512  # Dropout sites that one model may use: its own, from its `site` on.


def dropped(x: Tensor, p: float, keys: Tensor | None, site: int) -> Tensor:
    return x if keys is None else keyed_dropout(x, p, keys, site)


class Embeddings(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.first_position = shape.first_position
        self.words = Table(shape.vocabulary, shape.embedding, shape.pad)
        self.positions = Table(shape.positions, shape.embedding)
        self.types = Table(shape.types, shape.embedding)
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


class Layer(nn.Module):
    def __init__(self, shape: Shape, site: int) -> None:
        super().__init__()
        self.shape, self.site = shape, site
        self.qkv = Dense(shape.hidden, 3 * shape.hidden)
        self.mix = Dense(shape.hidden, shape.hidden)
        self.mix_norm = nn.LayerNorm(shape.hidden, shape.eps)
        self.up = Dense(shape.hidden, shape.inner)
        self.down = Dense(shape.inner, shape.hidden)
        self.down_norm = nn.LayerNorm(shape.hidden, shape.eps)

    def forward(
        self, x: Tensor, offsets: Tensor, keys: Tensor | None, rows: Tensor | None
    ) -> Tensor:
        shape, on = self.shape, keys is not None

        def close(y: Tensor, dense: Dense, norm: nn.LayerNorm, site: int) -> Tensor:
            return dropout_add_layer_norm(
                dense.product(y), x, norm.weight, norm.bias, x_bias=dense.bias, eps=norm.eps,
                dropout=shape.dropout * on, keys=keys, site=self.site + site,
            )  # fmt: skip

        qkv = self.qkv(x).unflatten(1, (3, shape.heads, -1))
        p = shape.attention_dropout * on
        attended = varlen_attention(qkv, offsets, dropout=p, keys=keys, site=self.site).flatten(1)
        if rows is not None:
            x, attended = x.index_select(0, rows), attended.index_select(0, rows)
            keys = None if keys is None else keys[rows]
        x = close(attended, self.mix, self.mix_norm, 1)
        return close(bias_gelu(self.up.product(x), self.up.bias), self.down, self.down_norm, 2)


class Encoder(nn.Module):
    def __init__(self, shape: Shape, site: int = 0) -> None:
        super().__init__()
        self.shape, self.site, self.recompute = shape, site, False
        self.embeddings = Embeddings(shape)
        self.project = (
            Dense(shape.embedding, shape.hidden) if shape.embedding != shape.hidden else None
        )
        self.layers = nn.ModuleList(Layer(shape, site + 3 + 3 * n) for n in range(shape.layers))

    def forward(self, batch: Batch, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        """The last layer's states. Given `rows`, that layer is finished for those tokens alone."""
        keys = batch.get("keys")
        x = dropped(self.embeddings(batch).to(dtype), self.shape.dropout, keys, self.site)
        if self.project is not None:
            x = self.project(x)
        for number, layer in enumerate(self.layers, 1):
            arguments = x, batch["offsets"], keys, rows if number == self.shape.layers else None
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(layer, *arguments, use_reentrant=False, preserve_rng_state=False)
            else:
                x = layer(*arguments)
        return x

    def embed(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        """Each sequence's [CLS] state."""
        return self(batch, dtype, batch["first"])
