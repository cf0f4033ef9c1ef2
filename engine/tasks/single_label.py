"""Each text has exactly one of several classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .calibration import softmax_scale
from .task import CLOSE_CALL, NEVER, Line, Linear, Task, distinct, log_odds, per_class

if TYPE_CHECKING:
    from torch import Tensor

_IMBALANCED = 4  # The commonest class has at least this many times the rows of the rarest.


def is_imbalanced(counts: Any) -> bool:
    present = [count for count in counts if count]
    return bool(max(present) >= _IMBALANCED * min(present))


class SingleLabel(Task):
    problem = "single-label"
    headline = ("accuracy", "macro_f1")
    keys = ("label", "scores")

    def __init__(self, labels: list[str]) -> None:
        super().__init__(labels)
        # Another program's config may give two outputs one name. They are then one class.
        self._number = {label: n for n, label in enumerate(dict.fromkeys(labels))}

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        return np.array([self._number[label] for label in labels], np.int64)

    def class_weights(self, targets: np.ndarray, how: str) -> np.ndarray:
        counts = np.bincount(targets)
        balanced = how == "balanced" or (how == "auto" and is_imbalanced(counts))
        weights = 1 / counts[targets] if balanced else np.ones(len(targets))
        return np.asarray(weights / weights.mean(), np.float32)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        import torch.nn.functional as F

        return F.cross_entropy(logits, targets, reduction="none")

    def fit_linear(
        self, features: Any, targets: np.ndarray, weights: np.ndarray, freedom: float
    ) -> Linear:
        from sklearn.linear_model import LogisticRegression

        mix, bias = np.zeros((self.outputs, features.shape[1])), np.full(self.outputs, NEVER)
        seen = np.unique(targets)
        bias[seen] = 0
        if len(seen) > 1:
            # Heavier rows weaken the penalty, whose own setting has changed its name in scikit-learn.
            fitted = LogisticRegression(max_iter=1000).fit(features, targets, freedom * weights)
            # For two classes it has one row, which is their difference.
            shares = np.array([-0.5, 0.5]) if len(seen) == 2 else np.ones(1)
            mix[seen], bias[seen] = shares[:, None] * fitted.coef_, shares * fitted.intercept_
        return mix, bias

    def best_constant(self, targets: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(targets).argmax())

    def close_calls(self, logits: np.ndarray) -> np.ndarray:
        second, best = np.partition(logits, -2)[:, -2:].T
        return np.asarray(best - second < CLOSE_CALL)

    def scores(self, logits: np.ndarray) -> np.ndarray:
        powers = np.exp(logits - logits.max(1, keepdims=True))
        return np.asarray(powers / powers.sum(1, keepdims=True))

    def logits(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(scores.astype(np.float64) + 1e-30))

    def calibration(self, targets: np.ndarray, scores: np.ndarray) -> Line:
        """It has no shifts, since they would change labels, and undo the class weights."""
        return softmax_scale(targets, self.logits(scores)), np.zeros(self.outputs)

    def claims(self, targets: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return scores.max(1), self.decide(scores) == targets

    def decide(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(self.targets(self.labels)[scores.argmax(1)])

    def predictions(self, scores: np.ndarray) -> list[dict[str, Any]]:
        keys = distinct(self.labels)
        return [
            {"label": self.labels[best], "scores": dict(zip(keys, row, strict=True))}
            for best, row in zip(scores.argmax(1).tolist(), scores.tolist(), strict=True)
        ]

    def support(self, scores: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        best = prediction.argmax()
        return log_odds(scores[:, best], np.delete(scores, best, 1).sum(1))

    def shown(self, target: Any) -> str:
        return list(self._number)[int(target)]

    def errors(self, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return np.asarray(scores.max(1) * (self.decide(scores) != targets))

    def measure(self, targets: np.ndarray, decided: np.ndarray) -> dict[str, Any]:
        """Rows of the matrix are true labels."""
        size = len(self._number)
        confusion = np.bincount(targets * size + decided, minlength=size**2).reshape(size, size)
        right, support, guessed = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
        return {
            "accuracy": float(right.sum() / len(targets)),
            **per_class(right, support, guessed, list(self._number)),
            "examples": len(targets),
            "one_class": bool((guessed > 0).sum() == 1 and (support > 0).sum() > 1),
            "confusion_matrix": confusion.tolist(),
        }
