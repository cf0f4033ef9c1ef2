"""A checkpoint's tensors, and copying them to and from a module whose weights have other names."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..errors import UserError

# From the name of one of our weights to the stored ones that it joins, such as query, key and value.
Names = Callable[[str], Sequence[str]]


class Weights(dict[str, Tensor]):
    """The tensors that no module has taken yet. An export passes them on as they are."""

    def __init__(self, name: str, tensors: dict[str, Tensor], from_scratch: bool = False) -> None:
        super().__init__(tensors)
        self.name, self.from_scratch = name, from_scratch

    def take(self, name: str, shape: Sequence[int]) -> Tensor:
        stored = self.pop(name, None)
        if stored is None or list(stored.shape) != list(shape):
            found = "none" if stored is None else f"one of shape {list(stored.shape)}"
            raise UserError(
                f"{self.name} should have a weight {name} of shape {list(shape)}, but has {found}."
            )
        return stored

    def fill(self, module: nn.Module, names: Names) -> None:
        """None of the module's weights may be missing, except those that `names` gives no name."""
        for ours, weight in module.named_parameters():
            if theirs := names(ours):
                for name, piece in zip(theirs, weight.detach().chunk(len(theirs)), strict=True):
                    piece.copy_(self.take(name, piece.shape))


def stored_weights(module: nn.Module, names: Names) -> dict[str, Tensor]:
    """The module's weights as a checkpoint holds them."""
    stored: dict[str, Tensor] = {}
    for ours, weight in module.named_parameters():
        theirs = names(ours)
        stored |= zip(
            theirs, weight.detach().to("cpu", torch.float32).chunk(len(theirs)), strict=True
        )
    return stored
