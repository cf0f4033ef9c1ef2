"""What a phase gives the training loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.ragged import Arrays
from ..settings import Settings
from .backend import Backend
from .graphs import Function, Graphs
from .optimizer import Group, linear_schedule
from .tracking import Metrics


@dataclass
class Step:
    """One update's data."""

    passes: list[Arrays]  # This rank's micro-batches.
    tokens: int  # Real tokens, over all ranks.


@dataclass
class Outcome:
    summary: dict[str, Any] = field(default_factory=dict)
    examples: dict[str, Any] = field(default_factory=dict)  # For the report to show.


class Phase(ABC):
    """A model, its batches and its loss. Step numbers here count from 0."""

    sums: tuple[str, ...] = ("loss",)  # What `train` returns. Each adds up over ranks and steps.
    adam_eps = 1e-6
    profile_from = 3

    model: nn.Module
    groups: Mapping[str, Group]
    steps: int
    inputs: dict[str, tuple[str, str]]  # The name and digest of the data, the model and so on.

    def __init__(self, settings: Settings, backend: Backend, say: Callable[[str], None]) -> None:
        self.settings, self.backend, self.say = settings, backend, say
        self.misfits: list[str] = []  # Why the vocabulary or the lexicon does not suit the text.
        self.graphs = Graphs(backend)
        self._loss_only = torch.eye(len(self.sums), device=backend.device)[0]

    @abstractmethod
    def batch(self, step: int) -> Step:
        """Depends on the seed and the step alone, and on nothing that ran before."""

    @abstractmethod
    def train(self, step: Step) -> Tensor:
        """Adds this rank's share of the whole batch's gradient to the weights'."""

    @abstractmethod
    def finish(self) -> Outcome:
        """Runs on every rank, after the last step."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Runs on one rank."""

    def lr(self, step: int) -> float:
        return self.settings.lr * linear_schedule(step, self.steps, self.settings.warmup)

    def metrics(self, means: Metrics) -> Metrics:
        """What to log, from the mean of each of `sums` over the steps since the last line."""
        return means

    def before(self, step: int) -> Metrics:
        """Work between updates. Any figures returned are logged with this step."""
        return {}

    def after(self, step: int) -> Metrics:
        return {}

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint holds beside the optimizer's state. A resume fills these in place."""
        return {}

    def comparable_batch(self, step: int) -> Step:
        """A batch on which any two ways of computing the step should agree up to rounding."""
        return self.batch(step)

    @contextmanager
    def running_on(self, backend: Backend) -> Iterator[None]:
        """Steps in the block take another precision or micro-batch size, or use no graphs."""
        own = self.backend, self.graphs
        self.backend, self.graphs = backend, Graphs(backend)
        try:
            yield
        finally:
            self.backend, self.graphs = own

    def accumulate(self, function: Function, step: Step) -> Tensor:
        """For a loss that is a sum over sequences: `function` returns `sums`, the loss first."""
        total = torch.zeros_like(self._loss_only)
        for arrays in step.passes:
            sums, backward = self.graphs.forward(function, arrays)
            backward(self._loss_only)
            total += sums
        return total
