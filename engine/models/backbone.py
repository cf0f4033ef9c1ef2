"""What phases and heads need of a model's body: token states, a pooled vector and parameter groups."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..data.ragged import Arrays, Ragged
from .layers import Batch, Embedding
from .pooling import Pooling


class Role(NamedTuple):
    """What the optimizer needs to know about a weight."""

    depth: int | None  # 0 for embeddings and n for layer n, from 1. None stands above them all.
    decays: bool
    has_copy: bool  # Whether it is kept in bf16 too, for matrix products.
    in_block: bool = False  # Whether it is a matrix of a `Block`, whose gradient is finished early.

    @classmethod
    def usual(cls, weight: Tensor, depth: int | None = None) -> Role:
        return cls(depth, weight.dim() > 1, weight.dim() > 1)


class Backbone(nn.Module, ABC):
    """It has no training mode. Dropout is on when, and only when, the batch holds `keys`."""

    width: int
    pooling = Pooling()  # How it makes the vector that its classifier reads.
    keyed_dropout = True  # Whether a token's masks are the same in whatever pass it is.
    weighs_tokens = False  # Whether it has `token_weights`.

    @abstractmethod
    def forward(self, batch: Batch, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        """The last layer's states [tokens, width], or just those of the tokens `rows`."""

    def pooled(self, batch: Batch, dtype: torch.dtype, pooling: Pooling | None = None) -> Tensor:
        """One vector for each sequence, by its own pooling unless another is given."""
        pooling = pooling or self.pooling
        if pooling.modes == ("cls",) and not pooling.normalise:
            return self(batch, dtype, batch["first"])
        return pooling(self(batch, dtype), batch["offsets"])

    def token_weights(self, batch: Batch) -> Tensor:
        """Each token's share of its sequence's pooled vector, as [sequences, longest]."""
        raise NotImplementedError

    def extra_arrays(self, texts: Ragged, tokens: int, sequences: int, on_gpu: bool) -> Arrays:
        """What it reads beside the packed batch, which has that many tokens and sequences."""
        return {}

    def depth_of(self, name: str) -> int | None:
        return None

    def roles(self) -> dict[Tensor, Role]:
        roles: dict[Tensor, Role] = {
            w: Role.usual(w, self.depth_of(name)) for name, w in self.named_parameters()
        }
        for part in self.modules():
            if isinstance(part, Embedding) and not part.also_multiplied:
                roles[part.weight] = roles[part.weight]._replace(has_copy=False)
        return roles

    def recompute_layers(self) -> None:
        """From now on, each layer's activations are computed again in the backward pass."""

    def word_table(self) -> Tensor:
        """[vocabulary, embedding], which a generator's head also multiplies by."""
        raise NotImplementedError

    def share_embeddings(self, other: Backbone, even_if_different: bool) -> bool:
        """Takes the embeddings of `other` if they equal its own, and says whether it did."""
        return False
