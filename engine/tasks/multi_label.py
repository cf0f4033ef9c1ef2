"""Each text has any number of labels. One applies where its score reaches its threshold."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .calibration import sigmoid_line
from .task import CLOSE_CALL, NEVER, Line, Linear, Task, distinct, log_odds, per_class

if TYPE_CHECKING:
    from torch import Tensor

_THRESHOLDS = np.arange(1, 100) / 100
# Validation examples of a label at which its own best threshold and the shared one count equally.
_TRUSTED = 10


class MultiLabel(Task):
    problem = "multi-label"
    headline = ("macro_f1", "micro_f1", "accuracy")
    keys = ("labels", "scores")

    def __init__(self, labels: list[str], thresholds: Sequence[float] | None = None) -> None:
        super().__init__(labels)
        self.thresholds = np.full(len(labels), 0.5) if thresholds is None else np.array(thresholds)

    def facts(self) -> dict[str, Any]:
        return {"thresholds": self.thresholds.tolist()}

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        number = {label: n for n, label in enumerate(self.labels)}
        targets = np.zeros((len(labels), self.outputs), bool)
        for row, cell in zip(targets, labels, strict=True):
            row[[number[label] for label in json.loads(cell)]] = True
        return targets

    def class_weights(self, targets: np.ndarray, how: str) -> np.ndarray:
        """Balanced weights of a very rare label are huge, so the default takes their square root."""
        shares = targets.mean(0, dtype=np.float32)
        power = {"none": 0, "auto": 0.5, "balanced": 1}[how]
        weights = np.where(targets, shares, 1 - shares) ** -power
        return np.asarray(weights / weights.mean(0, dtype=np.float64), np.float32)

    def first_bias(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Otherwise the first steps would go to learning that most labels are rare."""
        return log_odds(weights.sum(0, where=targets) + 0.5, weights.sum(0, where=~targets) + 0.5)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        import torch.nn.functional as F

        each = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
        return each / self.outputs

    def fit_linear(
        self, features: Any, targets: np.ndarray, weights: np.ndarray, freedom: float
    ) -> Linear:
        from sklearn.linear_model import LogisticRegression

        mix = np.zeros((self.outputs, features.shape[1]))
        bias = np.where(targets.all(0), -NEVER, NEVER)
        for n in np.flatnonzero(targets.any(0) & ~targets.all(0)):
            fitted = LogisticRegression(max_iter=1000)
            fitted.fit(features, targets[:, n], freedom * weights[:, n])
            mix[n], bias[n] = fitted.coef_[0], fitted.intercept_[0]
        return mix, bias

    def best_constant(self, targets: np.ndarray) -> np.ndarray:
        shares = targets.mean(0)
        return np.asarray(shares >= min(shares.max(), 0.5))

    def close_calls(self, logits: np.ndarray) -> np.ndarray:
        borders = log_odds(self.thresholds, 1 - self.thresholds)
        return np.asarray((np.abs(logits - borders) < CLOSE_CALL).any(1))

    def scores(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))

    def tuned(self, targets: np.ndarray, scores: np.ndarray) -> MultiLabel:
        """Each label's threshold is that of its best F1, drawn towards the best one for all labels."""
        counts = targets.sum(0)
        decisions = (scores >= threshold for threshold in _THRESHOLDS)
        f1 = np.array(
            [2 * (d & targets).sum(0) / np.maximum(d.sum(0) + counts, 1) for d in decisions]
        )
        # Of several that are equally good, the middle one is safest.
        own, shared = (
            np.nanmedian(np.where(each == each.max(0), _THRESHOLDS[:, None], np.nan), 0)
            for each in (f1, f1.mean(1, keepdims=True))
        )
        trust = counts / (counts + _TRUSTED)
        return MultiLabel(self.labels, (trust * own + (1 - trust) * shared).round(3))

    def logits(self, scores: np.ndarray) -> np.ndarray:
        chances = np.minimum(scores.astype(np.float64), 1 - 1e-7)
        return log_odds(chances, 1 - chances)

    def calibration(self, targets: np.ndarray, scores: np.ndarray) -> Line:
        return sigmoid_line(targets, self.logits(scores))

    def after_calibration(self, line: Line) -> MultiLabel:
        scale, shifts = line
        moved = self.scores(self.logits(self.thresholds) * scale + shifts)
        return MultiLabel(self.labels, moved.clip(1e-12, 1 - 1e-7).tolist())

    def claims(self, targets: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return scores.ravel(), targets.ravel()

    def agreement(self, scores: np.ndarray, others: np.ndarray) -> np.ndarray:
        """A text agrees if all of its labels do."""
        return np.asarray(super().agreement(scores, others).all(1))

    def decide(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(scores >= self.thresholds)

    def predictions(self, scores: np.ndarray) -> list[dict[str, Any]]:
        keys = distinct(self.labels)
        return [
            {"labels": self._names(chosen), "scores": dict(zip(keys, row, strict=True))}
            for chosen, row in zip(self.decide(scores), scores.tolist(), strict=True)
        ]

    def _names(self, chosen: np.ndarray) -> list[str]:
        return [self.labels[n] for n in np.flatnonzero(chosen)]

    def support(self, scores: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        """It is for the label with the highest score."""
        return self.logits(scores[:, prediction.argmax()])

    def shown(self, target: Any) -> str:
        return ", ".join(self._names(target)) or "(none)"

    def errors(self, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return np.asarray((np.abs(scores - targets) * (self.decide(scores) != targets)).max(1))

    def measure(self, targets: np.ndarray, decided: np.ndarray) -> dict[str, Any]:
        """Accuracy is the share of texts with every label right."""
        right, support, guessed = (targets & decided).sum(0), targets.sum(0), decided.sum(0)
        return {
            **per_class(right, support, guessed, distinct(self.labels)),
            "micro_f1": float(2 * right.sum() / max(support.sum() + guessed.sum(), 1)),
            "accuracy": float((targets == decided).all(1).mean()),
            "examples": len(targets),
            "one_class": bool((decided == decided[0]).all() and (targets != targets[0]).any()),
        }
