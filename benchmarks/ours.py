"""The engine as a contender: the phase and the optimizer that `engine.train` would build."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from engine.config.arguments import parse
from engine.runtime.backend import Backend
from engine.runtime.loop import Loop
from engine.training import build_phase

from .measure import Runner

CHECKED = 4  # Sequences, or queries, in the step that contenders are compared on.


def phase_of(flags: list[str], backend: Backend) -> Any:
    return build_phase(parse(flags)[0], backend)


def draw_negatives(phase: Any) -> None:
    """A step's time does not depend on which sentences its negatives are."""
    if windows := getattr(phase, "windows", None):
        draws = torch.Generator().manual_seed(0)
        windows.state()["negatives"].random_(len(phase.pairs.corpus), generator=draws)


@contextmanager
def checking(phase: Any) -> Iterator[None]:
    """A few sequences in fp32, where rounding hides no difference."""
    exact = replace(phase.backend, dtype=torch.float32, graphs=False)
    few = phase.settings.changed(batch_size=CHECKED)
    with phase.running_on(exact), ExitStack() as stack:
        stack.enter_context(mock.patch.object(phase, "settings", few))
        for part in (getattr(phase, name, None) for name in ("pairs", "windows")):
            if part is not None:
                stack.enter_context(mock.patch.object(part, "_settings", few))
        yield


def evidence(phase: Any, watched: str) -> list[Tensor]:
    """The loss and one weight's gradient, with no dropout and with every sample the first id."""
    with checking(phase):
        step = phase.comparable_batch(0)
        for arrays in step.passes:
            arrays.pop("keys", None)
        loss = phase.train(step)[0]
    gradient = phase.model.get_parameter(watched).grad.clone()
    phase.model.zero_grad(set_to_none=False)
    return [loss, gradient]


def trainer(flags: list[str], steps: int, watched: str, backend: Backend) -> Runner:
    """The time includes drawing masks and building batches, which baselines are handed ready."""
    phase = phase_of(flags, backend)
    loop = Loop(phase)
    draw_negatives(phase)

    def work() -> None:
        for step in range(steps):
            loop.update(phase.batch(step), step)

    tokens = sum(phase.batch(step).tokens for step in range(steps))
    return Runner(work, tokens, evidence(phase, watched))
