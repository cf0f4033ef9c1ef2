"""The one transformer block, for every padding-free family.

    x, residual = add_and_norm(residual, attention(x))
    x, residual = add_and_norm(residual, mlp(x))

`x` is always the LayerNorm of the sum. In a post-norm model that is the next residual too. In a
pre-norm model the sum itself goes on, and so the norm after one part is the one that its checkpoint
stores before the next part. Either way, an addition and a norm are one fused op.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from sentiwsp_kernels import (
    bias_gelu,
    dropout_add_layer_norm,
    geglu,
    rotary_embedding,
    varlen_attention,
)

from .layers import Dense, dropout
from .shape import Attention, DropoutRates, Shape

SITES_A_BLOCK = 3  # The probabilities, the attention's output and the MLP each have a dropout mask.


@dataclass(frozen=True)
class Context:
    """What all blocks share in one pass."""

    offsets: Tensor  # [sequences + 1]
    angles: dict[float, Tensor]  # For each rotary base.
    keys: Tensor | None  # [tokens]
    rates: DropoutRates


class Block(nn.Module):
    def __init__(self, shape: Shape, attention: Attention, site: int) -> None:
        super().__init__()
        self.shape, self.attention, self.site = shape, attention, site
        hidden, bias = shape.hidden, shape.bias
        self.qkv = Dense(hidden, 3 * hidden, bias)
        self.attention_output = Dense(hidden, hidden, bias)
        self.norm_after_attention = nn.LayerNorm(hidden, shape.eps, bias=bias)
        self.up = Dense(hidden, 2 * shape.inner if shape.gated else shape.inner, bias)
        self.down = Dense(shape.inner, hidden, bias)
        self.norm_after_mlp = nn.LayerNorm(hidden, shape.eps, bias=bias)

    def forward(
        self, x: Tensor, residual: Tensor, context: Context, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`x` and `residual` are [tokens, hidden]. Given `rows`, only those go on past attention."""
        attended = self.attend(x, context)
        if rows is not None:
            attended, residual = attended.index_select(0, rows), residual.index_select(0, rows)
            context = replace(context, keys=None if context.keys is None else context.keys[rows])
        keys, rates = context.keys, context.rates
        x, residual = self.add_and_norm(
            residual,
            self.attention_output.product(attended),
            self.norm_after_attention,
            x_bias=self.attention_output.bias,
            dropout=rates.attention_output,
            keys=keys,
            site=self.site + 1,
        )
        activated = dropout(self.activate(x), rates.activation, keys, self.site + 2)
        return self.add_and_norm(
            residual,
            self.down.product(activated),
            self.norm_after_mlp,
            x_bias=self.down.bias,
            dropout=rates.mlp_output,
            keys=keys,
            site=self.site + 2,
        )

    def attend(self, x: Tensor, context: Context) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, self.shape.heads, -1))
        if self.attention.rotary_base is not None:
            qkv = rotary_embedding(qkv, context.angles[self.attention.rotary_base])
        attended = varlen_attention(
            qkv,
            context.offsets,
            window=self.attention.window,
            dropout=context.rates.attention,
            keys=context.keys,
            site=self.site,
        )
        return attended.flatten(1)

    def activate(self, x: Tensor) -> Tensor:
        if self.shape.gated:
            return geglu(self.up(x))
        return bias_gelu(self.up.product(x), self.up.bias)

    def add_and_norm(
        self, residual: Tensor, x: Tensor, norm: nn.LayerNorm, **options: Any
    ) -> tuple[Tensor, Tensor]:
        prenorm = self.shape.prenorm
        out = dropout_add_layer_norm(
            x, residual, norm.weight, norm.bias, eps=norm.eps, prenorm=prenorm, **options
        )
        return out if prenorm else (out, out)
