"""Accuracy, macro-F1, per-class scores and the confusion matrix."""

from __future__ import annotations

from typing import Any

import numpy as np


def score(truth: np.ndarray, predicted: np.ndarray, labels: list[str]) -> dict[str, Any]:
    """Rows of the matrix are true labels. Macro-F1 is over the labels that occur or are predicted."""
    count = len(labels)
    confusion = np.bincount(truth * count + predicted, minlength=count**2).reshape(count, count)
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
