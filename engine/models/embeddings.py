"""The embeddings and their backward pass: the tables' rows, their sum, LayerNorm and dropout."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sentiwsp_kernels import layer_norm
from sentiwsp_kernels.embedding import add_rows
from sentiwsp_kernels.sums import partial_sums

from .block import Norm
from .gradients import Gradients
from .layers import Batch, Embedding, gradient_of
from .shape import Shape

_DROPS_OUT = True  # Here dropout follows the LayerNorm.


class Embeddings(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.first_position = shape.embedding, shape.first_position
        self.words = Embedding(shape.vocabulary, width, shape.pad)
        self.positions = Embedding(shape.positions, width) if shape.position_table else None
        self.types = Embedding(shape.types, width) if shape.types else None
        self.norm = nn.LayerNorm(width, shape.eps, bias=shape.bias)

    def _has_types(self, batch: Batch) -> bool:
        """Otherwise every token has the first type, whose row is then a bias."""
        return self.types is not None and "types" in batch and len(self.types.weight) > 1

    def forward(self, batch: Batch, dtype: torch.dtype, site: int, p: float) -> tuple[Tensor, Norm]:
        total, rest, first_type = self.words.weight.index_select(0, batch["ids"]), None, None
        if self.positions is not None:
            rest = self.positions.weight[self.first_position :].index_select(0, batch["positions"])
        if self.types is not None and self._has_types(batch):
            total += self.types.weight.index_select(0, batch["types"])
        elif self.types is not None:
            first_type = self.types.weight[0]
        out, stats = torch.empty_like(total, dtype=dtype), total.new_empty(2, len(total))
        kept = Norm(total, stats, batch["keys"] if p else None, site, p)
        inputs = total, rest, first_type, self.norm.weight, self.norm.bias, kept.keys
        layer_norm.forward(*inputs, out, total, stats, site, p, self.norm.eps, _DROPS_OUT)
        return out, kept

    def backward(self, upstream: Tensor, kept: Norm, batch: Batch, gradients: Gradients) -> None:
        d_total, first_type = torch.empty_like(kept.total), None
        if self.types is not None and not self._has_types(batch):
            first_type = gradient_of(self.types.weight)[0]
        totals = first_type, gradient_of(self.norm.weight), gradient_of(self.norm.bias)
        partial = gradients.partial("embeddings", 1, partial_sums(d_total), *totals)
        inputs = upstream, None, kept.total, kept.stats, self.norm.weight, kept.keys
        layer_norm.backward(*inputs, d_total, None, partial, kept.site, kept.p, _DROPS_OUT)
        add_rows(gradient_of(self.words.weight), batch["ids"], d_total, skip=self.words.pad)
        if self.positions is not None:
            table = gradient_of(self.positions.weight)[self.first_position :]
            add_rows(table, batch["positions"], d_total)
        if self.types is not None and self._has_types(batch):
            add_rows(gradient_of(self.types.weight), batch["types"], d_total)

    def equals(self, other: Embeddings) -> bool:
        ours, theirs = list(self.parameters()), list(other.parameters())
        alike = len(ours) == len(theirs) and self.first_position == other.first_position
        return alike and all(map(torch.equal, ours, theirs))
