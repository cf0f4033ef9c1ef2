"""What a phase gives the training loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..config.settings import Say, Settings
from ..data.draws import dropout_keys
from ..data.ragged import Arrays, Ragged, padded
from ..data.rules import RULES
from ..models.backbone import Backbone
from ..models.copies import Bf16Copies
from ..models.groups import Group, parameter_groups
from ..models.pretrained import Pretrained
from .backend import Backend
from .graphs import Function, Graphs
from .optimizer import linear_schedule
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
    profile_from = 3

    model: nn.Module
    steps: int
    control: tuple[Path, dict[str, Any]] | None = None  # Its folder and its summary, if it has one.

    def __init__(self, settings: Settings, source: Pretrained, backend: Backend, say: Say) -> None:
        self.settings, self.source, self.backend, self.say = settings, source, backend, say
        # The name and the digest of each input, which a resume must find unchanged.
        self.inputs = {"model": source.identity(RULES[settings.data_rules])}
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

    def adopt(self, model: nn.Module) -> None:
        """Makes `model` the one to train, on the run's device."""
        self.model = model.to(self.backend.device)
        for part in model.modules():
            if isinstance(part, Backbone) and self.settings.compute.activation_checkpointing:
                part.recompute_layers()

    def groups(self) -> dict[str, Group]:
        return parameter_groups(self.model, self.settings.training.weight_decay)

    @cached_property
    def copies(self) -> Bf16Copies:
        return Bf16Copies(self.model, self.groups(), self.backend.dtype, self.backend.ranks.size)

    def lr(self, step: int) -> float:
        training = self.settings.training
        return training.lr * linear_schedule(step, self.steps, training.warmup)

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

    def state_to_carry_on(self) -> dict[str, Tensor]:
        """The part of `state` that a finished run takes along when it is made longer."""
        return self.state()

    def trials(self) -> Iterator[str]:
        """Short runs after the last step, which are neither logged nor saved.

        The phase sets its weights and its batches for one, and yields its name. The loop then takes
        `steps` steps with a fresh optimizer.
        """
        return iter(())

    def comparable_batch(self, step: int) -> Step:
        """A batch on which any two ways of computing the step should agree up to rounding."""
        batch = self.batch(step)
        if not all(
            part.keyed_dropout for part in self.model.modules() if isinstance(part, Backbone)
        ):
            for arrays in batch.passes:
                del arrays["keys"]
        return batch

    @contextmanager
    def running_on(self, backend: Backend) -> Iterator[None]:
        """Steps in the block take another precision or micro-batch size, or use no graphs."""
        own = self.backend, self.graphs
        self.backend, self.graphs = backend, Graphs(backend)
        try:
            yield
        finally:
            self.backend, self.graphs = own

    def labelled_step(
        self, step: int, texts: Ragged, encoder: Backbone, **each: np.ndarray
    ) -> Step:
        """A classifier's step. The arrays have a row for each text, and get zeros for filler."""
        texts.columns["keys"] = dropout_keys(self.settings.run.seed, step, texts.tokens)
        passes = []
        for part in self.backend.micro_batches(texts.lengths):
            batch = self.backend.pack(texts.take(part), encoder)
            batch |= {name: padded(rows[part], len(batch["first"])) for name, rows in each.items()}
            passes.append(batch | {"count": np.array([len(texts)], np.float32)})
        return Step(passes, texts.tokens)

    def accumulate(self, function: Function, step: Step) -> Tensor:
        """Trains on a loss that is a sum over sequences. `function` returns `sums`, the loss first."""
        total = torch.zeros_like(self._loss_only)
        for arrays in step.passes:
            sums, backward = self.graphs.forward(function, arrays)
            backward(self._loss_only)
            total += sums
        return total
