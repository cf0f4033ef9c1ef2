"""A task owns what a label is: its target, its loss, how logits are read, and the metrics."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor


class Task(ABC):
    labels: list[str]  # The name of each of the model's outputs.
    headline: tuple[str, ...]  # The metrics that are logged. The first one chooses the best epoch.

    @property
    def outputs(self) -> int:
        return len(self.labels)

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """What a model's config.json says about the task, in the words of `transformers`."""

    @abstractmethod
    def targets(self, labels: Sequence[str]) -> np.ndarray:
        """What the loss and the metrics take for these examples' labels."""

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The sum over a batch. A filler row's target is `IGNORED`."""

    @abstractmethod
    def close_calls(self, logits: Tensor) -> Tensor:
        """For each row, whether rounding to bf16 could have changed its prediction."""

    @abstractmethod
    def scores(self, logits: Tensor) -> np.ndarray:
        """[texts, outputs], as `pipeline` gives them."""

    @abstractmethod
    def predictions(self, scores: np.ndarray) -> list[dict[str, Any]]:
        """What a user gets for each text."""

    @abstractmethod
    def metrics(self, targets: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
        """The headline metrics, and any details for a report."""
