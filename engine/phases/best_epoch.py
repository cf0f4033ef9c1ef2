"""Keeps the weights of the epoch that validation chooses."""

from __future__ import annotations

import torch
from torch import Tensor, nn

_ENOUGH = 200  # Validation examples.
Weights = dict[str, Tensor]


def weights_of(model: nn.Module) -> Weights:
    """A copy on the host."""
    return {name: weight.detach().to("cpu", copy=True) for name, weight in model.named_parameters()}


def set_weights(model: nn.Module, weights: Weights) -> None:
    for name, weight in model.named_parameters():
        weight.detach().copy_(weights[name])


def chance_margin(examples: int) -> float:
    """By how much an earlier epoch must be ahead. With few examples it is two standard errors."""
    return 0.0 if examples >= _ENOUGH else examples**-0.5


class BestEpoch:
    """The last epoch whose score is within `margin` of the best one."""

    def __init__(self, model: nn.Module, margin: float) -> None:
        self._model, self._margin = model, margin
        self.weights = {name: torch.zeros(w.shape) for name, w in model.named_parameters()}
        self._record = torch.tensor([-torch.inf, 0], dtype=torch.float64)  # The best score, `step`.

    @property
    def step(self) -> int:
        """The number of updates behind `weights`."""
        return int(self._record[1])

    def offer(self, score: float, step: int) -> None:
        best = max(float(self._record[0]), score)
        if score >= best - self._margin:
            self._record.copy_(torch.tensor([best, step], dtype=torch.float64))
            for name, weight in self._model.named_parameters():
                self.weights[name].copy_(weight.detach())

    def state(self) -> Weights:
        return {f"best/{name}": w for name, w in self.weights.items()} | {"best": self._record}
