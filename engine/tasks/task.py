"""A task owns what a label is: its target, its loss, how logits are read, and the metrics."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain, count
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Linear = tuple[np.ndarray, np.ndarray]  # Weights [outputs, features], and a bias for each output.
Line = tuple[float, np.ndarray]  # A factor on all logits, and a shift for each output.
# bf16 usually moves a logit by a few hundredths. A closer call than this is made again in fp32.
CLOSE_CALL = 0.1
NEVER = -10.0  # The logit of a label that no training example has.


class Task(ABC):
    problem: ClassVar[str]  # As `--problem` names it.
    headline: ClassVar[tuple[str, ...]]  # The metrics that are logged and compared.
    keys: ClassVar[tuple[str, ...]]  # Of a prediction.
    labels: list[str]  # The name of each of the model's outputs.
    # A stored model's logits are those of the one in training, times `scale`, plus `shift`.
    scale, shift = 1.0, 0.0

    @classmethod
    def for_training(cls, names: list[str], labels: Sequence[str]) -> Self:
        """`labels` are those of the training examples."""
        return cls(names)

    def __init__(self, labels: list[str]) -> None:
        self.labels = labels

    @property
    def outputs(self) -> int:
        return len(self.labels)

    def config(self) -> dict[str, Any]:
        """What a model's config.json says about the task, in the words of `transformers`."""
        kind = self.problem.replace("-label", "_label_classification")
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: index for index, label in enumerate(self.labels)},
            "problem_type": kind,
        }

    def facts(self) -> dict[str, Any]:
        """What else the model needs to predict. Its config and its summary keep this."""
        return {}

    @abstractmethod
    def targets(self, labels: Sequence[str]) -> np.ndarray:
        """What the loss and the metrics take for these examples' labels."""

    def class_weights(self, targets: np.ndarray, how: str) -> np.ndarray:
        """A weight for each of the `losses` of these training examples. `how` is the setting."""
        return np.ones(targets.shape, np.float32)

    def first_bias(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
        """What a new output layer's bias starts from, if not 0."""
        return None

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """In the shape of `targets`."""

    @abstractmethod
    def fit_linear(
        self, features: Any, targets: np.ndarray, weights: np.ndarray, freedom: float
    ) -> Linear:
        """A linear model of the logits. `freedom` is the inverse of its penalty, scikit-learn's C."""

    @abstractmethod
    def best_constant(self, targets: np.ndarray) -> np.ndarray:
        """What `decide` should give if it had to give the same for every text."""

    @abstractmethod
    def close_calls(self, logits: np.ndarray) -> np.ndarray:
        """For each row, whether rounding to bf16 could have changed its prediction."""

    @abstractmethod
    def scores(self, logits: np.ndarray) -> np.ndarray:
        """[texts, outputs], as `pipeline` gives them."""

    def tuned(self, targets: np.ndarray, scores: np.ndarray) -> Self:
        """The task, with the way that it decides fitted to this validation data."""
        return self

    @abstractmethod
    def logits(self, scores: np.ndarray) -> np.ndarray:
        """Logits that would give these scores."""

    def calibration(self, targets: np.ndarray, scores: np.ndarray) -> Line | None:
        """What would calibrate the logits on this validation data. Numbers need nothing."""
        return None

    def after_calibration(self, line: Line) -> Self:
        """The task that decides as this one did before its logits were moved."""
        return self

    def claims(self, targets: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a task that is calibrated: the scores that a user acts on, and whether each came true."""
        raise NotImplementedError

    def agreement(self, scores: np.ndarray, others: np.ndarray) -> np.ndarray:
        """For each text, whether two models predict the same."""
        return np.asarray(self.decide(scores) == self.decide(others))

    @abstractmethod
    def decide(self, scores: np.ndarray) -> np.ndarray:
        """The predictions, in the form of `targets`."""

    @abstractmethod
    def predictions(self, scores: np.ndarray) -> list[dict[str, Any]]:
        """What a user gets for each text."""

    @abstractmethod
    def support(self, scores: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        """How strongly each row speaks for the one row of scores `prediction`, on an open scale."""

    @abstractmethod
    def shown(self, target: Any) -> str:
        """One target, or one decision, for a report."""

    @abstractmethod
    def errors(self, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """How bad each mistake is, and 0 where there is none."""

    @abstractmethod
    def measure(self, targets: np.ndarray, decided: np.ndarray) -> dict[str, Any]:
        """The headline metrics, and any details for a report."""

    def metrics(self, targets: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
        return self.measure(targets, self.decide(scores))

    def merit(self, metric: str, value: float) -> float:
        """The metric on a scale like accuracy's: higher is better, and it spans about 1."""
        return value


def distinct(labels: list[str]) -> list[str]:
    """Where two outputs have one name, the second one's score goes under `name (2)`."""
    keys: dict[str, None] = {}
    for label in labels:
        options = chain([label], (f"{label} ({n})" for n in count(2)))
        keys[next(k for k in options if k not in keys and (k == label or k not in labels))] = None
    return list(keys)


def log_odds(chance: np.ndarray, against: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(chance + 1e-30) - np.log(against + 1e-30))


def per_class(
    right: np.ndarray, support: np.ndarray, guessed: np.ndarray, labels: list[str]
) -> dict[str, Any]:
    """From three counts for each label. Macro-F1 is over the labels that occur or are predicted."""
    f1 = 2 * right / np.maximum(support + guessed, 1)
    columns = {
        "precision": right / np.maximum(guessed, 1),
        "recall": right / np.maximum(support, 1),
        "f1": f1,
        "support": support,
    }
    return {
        "macro_f1": float(f1.sum() / max((support + guessed > 0).sum(), 1)),
        "labels": labels,
        "per_class": {
            label: {n: values[i].item() for n, values in columns.items()}
            for i, label in enumerate(labels)
        },
    }
