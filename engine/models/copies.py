"""The bf16 copies of a model's matrices, which spare the cast that autocast makes in every pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from .groups import Group

ALIGNMENT = 1024  # Values. Aligned weights keep cuBLAS on its fast kernels.


class FlatLayout:
    """Where each weight lies in a flat buffer: the blocks' matrices, then the other weights with a
    copy, then the rest. Each of those matrices, and all that follows them, splits evenly in `shards`."""

    def __init__(self, model: nn.Module, groups: Mapping[str, Group], shards: int = 1) -> None:
        self.weights: dict[str, Any] = dict(model.named_parameters())
        self.segments: list[tuple[slice, Group]] = []
        # Values in all, in the segments that have a copy, and in the blocks' matrices.
        self.size = self.copied = self.in_blocks = 0
        self._places: dict[str, slice] = {}
        order = sorted(
            self.weights, key=lambda n: (not groups[n].in_block, not groups[n].has_copy, groups[n])
        )
        for group, names in groupby(order, groups.__getitem__):
            start, step = self.size, ALIGNMENT * (shards if group.in_block else 1)
            for name in names:
                count = self.weights[name].numel()
                self._places[name] = slice(self.size, self.size + count)
                self.size += -(-count // step) * step
            self.segments.append((slice(start, self.size), group))
            self.copied = self.size if group.has_copy else self.copied
            self.in_blocks = self.size if group.in_block else self.in_blocks
        self._block_step = ALIGNMENT * shards
        self.size += -self.size % self._block_step

    def span(self, matrices: Sequence[Tensor]) -> slice:
        """The part of the buffer that holds these matrices of neighbouring blocks."""
        wanted = set(matrices)
        places = [self._places[name] for name, each in self.weights.items() if each in wanted]
        stop = max(place.stop for place in places)
        return slice(min(place.start for place in places), stop + -stop % self._block_step)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """For each weight that `flat` is long enough to hold, its part in the weight's shape."""
        return {
            name: flat[place].view(self.weights[name].shape)
            for name, place in self._places.items()
            if place.stop <= len(flat)
        }


class Bf16Copies:
    """Gives each matrix a `bf16_copy`, which `layers.copy_of` hands out. In fp32 there are none."""

    def __init__(
        self, model: nn.Module, groups: Mapping[str, Group], dtype: torch.dtype, shards: int = 1
    ) -> None:
        self.layout = FlatLayout(model, groups, shards)
        size = 0 if dtype == torch.float32 else self.layout.copied
        self.flat = next(model.parameters()).new_zeros(size, dtype=dtype)
        self._views = self.layout.views(self.flat)
        for name, view in self._views.items():
            self.layout.weights[name].bf16_copy = view
        self.refresh()

    def refresh(self) -> None:
        """Call it when anything but the fused optimizer has changed the weights."""
        for name, view in self._views.items():
            view.copy_(self.layout.weights[name].detach())
