"""Each text has exactly one of several classes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, count
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from .task import Task

# bf16 usually moves a logit by a few hundredths. A closer call than this is made again in fp32.
CLOSE_CALL = 0.1


class SingleLabel(Task):
    headline = ("accuracy", "macro_f1")

    def __init__(self, labels: list[str]) -> None:
        self.labels = labels
        # Another program's config may give two outputs one name. They are then one class.
        self._number = {label: n for n, label in enumerate(dict.fromkeys(labels))}

    def config(self) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: index for index, label in enumerate(self.labels)},
            "problem_type": "single_label_classification",
        }

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        return np.array([self._number[label] for label in labels], np.int64)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="sum")

    def close_calls(self, logits: Tensor) -> Tensor:
        best, second = logits.topk(2).values.unbind(1)
        return best - second < CLOSE_CALL

    def scores(self, logits: Tensor) -> np.ndarray:
        return logits.softmax(1).numpy()

    def predictions(self, scores: np.ndarray) -> list[dict[str, Any]]:
        keys = _distinct(self.labels)
        return [
            {"label": self.labels[best], "scores": dict(zip(keys, row, strict=True))}
            for best, row in zip(scores.argmax(1).tolist(), scores.tolist(), strict=True)
        ]

    def metrics(self, targets: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
        predicted = self.targets(self.labels)[scores.argmax(1)]
        return score(targets, predicted, list(self._number))


def _distinct(labels: list[str]) -> list[str]:
    """Where two outputs have one name, the second one's score goes under `name (2)`."""
    keys: dict[str, None] = {}
    for label in labels:
        options = chain([label], (f"{label} ({n})" for n in count(2)))
        keys[next(k for k in options if k not in keys and (k == label or k not in labels))] = None
    return list(keys)


def score(truth: np.ndarray, predicted: np.ndarray, labels: list[str]) -> dict[str, Any]:
    """Rows of the matrix are true labels. Macro-F1 is over the labels that occur or are predicted."""
    size = len(labels)
    confusion = np.bincount(truth * size + predicted, minlength=size**2).reshape(size, size)
    right, support, guessed = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    f1 = 2 * right / np.maximum(support + guessed, 1)
    columns = {
        "precision": right / np.maximum(guessed, 1),
        "recall": right / np.maximum(support, 1),
        "f1": f1,
        "support": support,
    }
    return {
        "accuracy": float(right.sum() / len(truth)),
        "macro_f1": float(f1[support + guessed > 0].mean()),
        "examples": len(truth),
        "one_class": bool((guessed > 0).sum() == 1 and (support > 0).sum() > 1),
        "labels": labels,
        "per_class": {
            label: {n: values[i].item() for n, values in columns.items()}
            for i, label in enumerate(labels)
        },
        "confusion_matrix": confusion.tolist(),
    }
