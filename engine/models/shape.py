"""All that tells one padding-free encoder from another. A family reads it from a config."""

from __future__ import annotations

from dataclasses import dataclass

from .pooling import Pooling


@dataclass(frozen=True)
class DropoutRates:
    embedding: float = 0
    attention: float = 0  # On the probabilities.
    attention_output: float = 0
    activation: float = 0  # Inside the MLP. A family has this or `mlp_output`, which share a site.
    mlp_output: float = 0


@dataclass(frozen=True)
class Attention:
    """How one layer attends."""

    rotary_base: float | None = None
    window: int | None = None  # The neighbours that a token sees on each side, if not all.


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    layers: int
    heads: int
    inner: int
    positions: int
    embedding: int  # If it differs from `hidden`, a projection follows the embeddings.
    types: int  # Rows in the table of token types, or 0 if there is none.
    pad: int | None
    eps: float
    dropout: DropoutRates
    first_position: int = 0
    # The defaults below are BERT's.
    position_table: bool = True
    attention: tuple[Attention, ...] = ()  # For each layer, unless all are plain.
    prenorm: bool = False
    gated: bool = False  # Whether the MLP is GeGLU.
    bias: bool = True  # In the blocks' products, and in every LayerNorm.
    pooling: Pooling = Pooling()  # noqa: RUF009
