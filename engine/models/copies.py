"""The bf16 copies of a model's matrices, which spare the cast that autocast makes in every pass."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from .groups import Group

ALIGNMENT = 1024  # Values. Aligned weights keep cuBLAS on its fast kernels.


class FlatLayout:
    """Where each weight lies in a flat buffer: by group, and those with a copy first."""

    def __init__(self, model: nn.Module, groups: Mapping[str, Group]) -> None:
        self.weights: dict[str, Any] = dict(model.named_parameters())
        self.segments: list[tuple[slice, Group]] = []
        self.size = self.copied = 0  # Values in all, and in the segments that have a copy.
        self._places: dict[str, slice] = {}
        order = sorted(self.weights, key=lambda name: (not groups[name].has_copy, groups[name]))
        for group, names in groupby(order, groups.__getitem__):
            start = self.size
            for name in names:
                count = self.weights[name].numel()
                self._places[name] = slice(self.size, self.size + count)
                self.size += -(-count // ALIGNMENT) * ALIGNMENT
            self.segments.append((slice(start, self.size), group))
            if group.has_copy:
                self.copied = self.size

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """For each weight that `flat` is long enough to hold, its part in the weight's shape."""
        return {
            name: flat[place].view(self.weights[name].shape)
            for name, place in self._places.items()
            if place.stop <= len(flat)
        }


class Bf16Copies:
    """Gives each matrix a `bf16_copy`, which `layers.as_dtype` hands out. In fp32 there are none."""

    def __init__(self, model: nn.Module, groups: Mapping[str, Group], dtype: torch.dtype) -> None:
        self.layout = FlatLayout(model, groups)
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
