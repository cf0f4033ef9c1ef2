"""All that tells one padding-free encoder from another. A family reads it from a config."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class DropoutRates:
    embedding: float
    attention: float  # On the probabilities.
    attention_output: float
    mlp_output: float


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    layers: int
    heads: int
    inner: int
    positions: int
    embedding: int  # If it differs from `hidden`, a projection follows the embeddings.
    types: int
    pad: int | None
    eps: float
    dropout: DropoutRates
    first_position: int = 0
