"""Holds an export to the original's predictions, and finds the weights that int8 would harm."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..inference.model import Model
from ..inference.onnx_model import Sessions
from .int8 import SWITCHES
from .sample import Sample

_MOST_CHANGED, _MOST_COST = 0.02, 0.005
_TOKENS_TO_RANK = 256  # They go through the model once for each weight.


@dataclass(frozen=True)
class Check:
    texts: int
    agreeing: int
    largest_gap: float  # Between two scores.
    metric: str | None = None  # With labels: the metric, for the original and for the export.
    original: float = 0
    exported: float = 0
    cost: float = 0  # What the export loses, on a scale like accuracy's.

    @property
    def close_enough(self) -> bool:
        changed = self.texts - self.agreeing
        return changed <= _MOST_CHANGED * self.texts and self.cost <= _MOST_COST + 1e-9

    def __str__(self) -> str:
        scored = f", and {self.metric} goes from {self.original:.4f} to {self.exported:.4f}"
        return (
            f"{self.agreeing:,} of {self.texts:,} labels agree ({self.agreeing / self.texts:.1%}). "
            f"Scores differ by {self.largest_gap:.2g} at most{scored if self.metric else ''}"
        )


class Checker:
    def __init__(self, original: Model, sample: Sample) -> None:
        self._task, self._sample = original.task, sample
        self._expected = original.score_tokens(sample.texts)
        self.largest_score = float(np.abs(self._expected).max(initial=1))

    def check(self, sessions: Sessions) -> Check:
        task, expected, labels = self._task, self._expected, self._sample.labels
        found = task.scores(sessions.logits(self._sample.texts, task.outputs))
        agreeing, gap = (
            int(task.agreement(expected, found).sum()),
            float(abs(found - expected).max()),
        )
        if labels is None:
            return Check(len(found), agreeing, gap)
        metric, targets = task.headline[0], task.targets(labels)
        before, after = (task.metrics(targets, each)[metric] for each in (expected, found))
        # This one knows the spread of a regression's labels.
        judge = type(task).for_training(task.labels, labels)
        cost = judge.merit(metric, before) - judge.merit(metric, after) if judge.scale else 0
        return Check(len(found), agreeing, gap, metric, before, after, cost)

    def by_harm(self, switchable: Sessions, weights: list[str]) -> list[str]:
        """The weights, with the one first that moves the logits most when it alone is in int8."""
        texts, outputs = self._sample.texts, self._task.outputs
        rows = np.argsort(np.abs(texts.lengths - _TOKENS_TO_RANK // 8), kind="stable")
        some = texts.take(rows[: 1 + (texts.lengths[rows].cumsum() < _TOKENS_TO_RANK).sum()])
        exact, *others = (
            switchable.logits(some, outputs, **{SWITCHES: np.arange(len(weights)) == number})
            for number in range(-1, len(weights))
        )
        harm = [np.square(each - exact).sum() for each in others]
        return [weights[number] for number in np.argsort(harm)[::-1]]
