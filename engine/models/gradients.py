"""Where the encoder's backward pass puts its weights' gradients: straight into their `.grad`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sentiwsp_kernels.products import add_outer_sum

from .layers import gradient_of


class Stacks:
    """Buffers for a run of layers. Those of one name lie side by side, so one product can take all."""

    def __init__(self, layers: range) -> None:
        self.layers = layers
        self._buffers: dict[str, Tensor] = {}

    def new(self, name: str, layer: int, like: Tensor, width: int) -> Tensor:
        """An empty tensor of the rows and the dtype of `like`."""
        if len(self.layers) == 1:
            return like.new_empty(like.shape[0], width)
        if name not in self._buffers:
            self._buffers[name] = like.new_empty(len(self.layers), like.shape[0], width)
        return self._buffers[name][layer - self.layers.start]


def _as_one(tensors: Sequence[Tensor]) -> Tensor | None:
    """A view of them all with a batch axis, if they are evenly spaced in one buffer."""
    first = tensors[0]
    step = tensors[1].storage_offset() - first.storage_offset()
    for number, each in enumerate(tensors):
        placed = step > 0 and each.storage_offset() == first.storage_offset() + number * step
        if not placed or each._base is None or each._base is not first._base:
            return None
    return first.as_strided((len(tensors), *first.shape), (step, *first.stride()))


class Gradients:
    """It serves one backward pass."""

    def __init__(self, in_bf16: bool, overwrite: bool = False) -> None:
        """With `overwrite`, the matrices' `.grad` need not hold anything yet."""
        self._in_bf16, self._overwrite = in_bf16, overwrite
        self._products: dict[str, list[tuple[Tensor, Tensor, Tensor]]] = defaultdict(list)
        self._partials: dict[str, Tensor] = {}
        self._totals: dict[str, list[Tensor | None]] = defaultdict(list)

    def of_matrix(self, weight: Any, d_out: Tensor, x: Tensor, batch: str | None) -> None:
        """Takes the product now, or at `flush` together with the others of its `batch`."""
        total = weight.bf16_grad if self._in_bf16 else gradient_of(weight)
        if batch is None:
            add_outer_sum(total, d_out, x, self._overwrite)
        else:
            self._products[batch].insert(0, (total, d_out, x))

    def flush(self) -> None:
        while self._products:
            _, products = self._products.popitem()
            batched: Any = [_as_one(column) for column in zip(*products, strict=True)]
            for total, d_out, x in products if any(each is None for each in batched) else [batched]:
                add_outer_sum(total, d_out, x, self._overwrite)

    def partial(self, kind: str, launches: int, programs: int, *totals: Tensor | None) -> Tensor:
        """A kernel's buffer for its partial sums of `totals`, which are vectors of one size or None.

        All `launches` of one `kind` in the pass share a buffer, which `reduce` adds up at once.
        """
        if kind not in self._partials:
            total = next(each for each in totals if each is not None)
            self._partials[kind] = total.new_empty(launches, programs, len(totals), len(total))
        taken = len(self._totals[kind]) // len(totals)
        self._totals[kind] += totals
        return self._partials[kind][taken].flatten(1)

    def reduce(self) -> None:
        pairs = [
            (total, sums)
            for kind, partial in self._partials.items()
            for total, sums in zip(self._totals[kind], partial.sum(1).flatten(0, 1), strict=True)
            if total is not None
        ]
        torch._foreach_add_([total for total, _ in pairs], [sums for _, sums in pairs])
