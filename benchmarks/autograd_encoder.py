"""BERT's encoder with an autograd node for each op, for the ladder's rungs below the engine's own."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import sentiwsp_kernels as ops
from engine.models.layers import Batch, Dense, as_dtype, dropout
from engine.models.shape import DropoutRates

FINISHES_ALL_ROWS = False  # Whether the last layer is finished for tokens that are not used.


def product(layer: Dense, x: Tensor) -> Tensor:
    return F.linear(x, as_dtype(layer.weight, x.dtype))


def dense(layer: Dense, x: Tensor) -> Tensor:
    return F.linear(x, as_dtype(layer.weight, x.dtype), layer.bias.to(x.dtype))


def _add_and_norm(residual: Tensor, x: Tensor, layer: Dense, norm: Any, **options: Any) -> Tensor:
    weights = norm.weight, norm.bias
    return ops.dropout_add_layer_norm(
        product(layer, x), residual, *weights, x_bias=layer.bias, eps=norm.eps, **options
    )


def encode(encoder: Any, batch: Batch, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    tables, keys = encoder.embeddings, batch.get("keys")
    rates = DropoutRates() if keys is None else encoder.shape.dropout
    summed = tables.words(batch["ids"]) + tables.positions(batch["positions"])
    x = tables.norm(summed + tables.types.weight[0]).to(dtype)
    x = dropout(x, rates.embedding, keys, encoder.site)
    x = x if encoder.project is None else dense(encoder.project, x)
    for block in encoder.layers:
        qkv = dense(block.qkv, x).unflatten(1, (3, encoder.shape.heads, -1))
        attended = ops.varlen_attention(
            qkv, batch["offsets"], dropout=rates.attention, keys=keys, site=block.site
        ).flatten(1)
        if rows is not None and block is encoder.layers[-1] and not FINISHES_ALL_ROWS:
            x, attended, keys = x[rows], attended[rows], None if keys is None else keys[rows]
        finish = partial(_add_and_norm, dropout=rates.mlp_output, keys=keys)
        first = block.attention_output, block.norm_after_attention
        x = finish(x, attended, *first, site=block.site + 1)
        activated = ops.bias_gelu(product(block.up, x), block.up.bias)
        x = finish(x, activated, block.down, block.norm_after_mlp, site=block.site + 2)
    return x[rows] if rows is not None and FINISHES_ALL_ROWS else x
