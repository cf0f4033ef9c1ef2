"""Each text has a number. A model trains on standardised ones, and is stored in the user's units."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import UserError
from .task import Linear, Task

if TYPE_CHECKING:
    from torch import Tensor


class Regression(Task):
    problem = "regression"
    headline = ("mae", "spearman", "rmse")
    keys = ("value",)

    @classmethod
    def for_training(cls, names: list[str], labels: Sequence[str]) -> Regression:
        task = cls(names)
        values = task.targets(labels)
        task.scale, task.shift = float(values.std()), float(values.mean())
        return task

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        if self.outputs > 1:
            raise UserError(
                f"The model gives {self.outputs} numbers a text, and only one can be scored."
            )
        return np.array(list(map(float, labels)))

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits[:, 0] - ((targets - self.shift) / self.scale).float()).square()

    def fit_linear(
        self, features: Any, targets: np.ndarray, weights: np.ndarray, freedom: float
    ) -> Linear:
        """Ridge regression keeps its usual penalty."""
        from sklearn.linear_model import Ridge

        fitted = Ridge().fit(features, (targets - self.shift) / self.scale)
        return fitted.coef_[None], np.array([fitted.intercept_])

    def best_constant(self, targets: np.ndarray) -> np.ndarray:
        return np.asarray(np.median(targets))

    def close_calls(self, logits: np.ndarray) -> np.ndarray:
        return np.zeros(len(logits), bool)

    def scores(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(logits * self.scale + self.shift)

    def logits(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray((scores - self.shift) / self.scale)

    def agreement(self, scores: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Two numbers agree within a tenth of the first model's standard deviation."""
        return np.asarray(np.isclose(others, scores, 1e-4, 0.1 * scores.std(0)).all(1))

    def decide(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0]

    def predictions(self, scores: np.ndarray) -> list[dict[str, Any]]:
        """Another program's model may give several numbers, which are then a list."""
        return [{"value": row if len(row) > 1 else row[0]} for row in scores.tolist()]

    def support(self, scores: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        return scores[:, 0]

    def shown(self, target: Any) -> str:
        return f"{target:.4g}"

    def errors(self, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(scores[:, 0] - targets))

    def measure(self, targets: np.ndarray, decided: np.ndarray) -> dict[str, Any]:
        """The rank correlation of numbers that are all the same is taken as 0."""
        from scipy.stats import spearmanr

        varies = np.ptp(targets) > 0 and np.ptp(decided) > 0
        return {
            "mae": float(np.abs(decided - targets).mean()),
            "spearman": float(spearmanr(targets, decided)[0]) if varies else 0.0,
            "rmse": float(np.sqrt(np.square(decided - targets).mean())),
            "examples": len(targets),
            "one_class": False,
        }

    def merit(self, metric: str, value: float) -> float:
        return value if metric == "spearman" else -value / self.scale
