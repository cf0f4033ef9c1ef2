"""Sets a classifier beside its baselines, and says whether pre-training helped."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..data.labelled.splits import Splits
from ..tasks import Task
from ..tasks.baselines import BASELINES, Baseline, accuracy_interval, gain_interval, tfidf_rows

Predictions = dict[str, np.ndarray]  # For "valid" and "test", each example's class number.


class Comparison:
    def __init__(self, splits: Splits, task: Task) -> None:
        self._splits, self._task = splits, task
        self._training = task.targets([example.label for example in splits.train])
        self._truth = {
            split: task.targets([example.label for example in examples])
            for split, examples in splits.scored().items()
        }

    def scores(self, predictions: Predictions) -> dict[str, Any]:
        """For each split, the headline metrics and the accuracy's interval."""
        result = {}
        for split, truth in self._truth.items():
            certain = np.eye(self._task.outputs, dtype=np.int8)[predictions[split]]
            metrics = self._task.metrics(truth, certain)
            result[split] = {name: metrics[name] for name in self._task.headline} | {
                "accuracy_interval": accuracy_interval(predictions[split] == truth)
            }
        return result

    def _predictions(self, baseline: Baseline) -> Predictions:
        """Under cross-validation, a baseline takes the same folds as the model."""
        splits, targets = self._splits, self._training
        predict = baseline(splits.train, targets)
        held_out = {"valid": splits.valid, "test": splits.test}
        result = {split: predict(examples) for split, examples in held_out.items() if examples}
        for training, scored in splits.fold_rows():
            predict = baseline([splits.train[row] for row in training], targets[training])
            predicted = predict([splits.train[row] for row in scored])
            result.setdefault("valid", np.zeros_like(targets))[scored] = predicted
        return result

    def baselines(self) -> dict[str, Any]:
        result = {name: self.scores(self._predictions(each)) for name, each in BASELINES.items()}
        if (used := len(tfidf_rows(self._splits.train))) < len(self._splits.train):
            result["tfidf"]["sample"] = used
        return result

    def gains(self, pretrained: Predictions, control: Predictions) -> dict[str, Any]:
        """For each split, the accuracy that pre-training added, with its interval."""
        result = {}
        for split, truth in self._truth.items():
            right, other = pretrained[split] == truth, control[split] == truth
            gain = float(right.mean() - other.mean())
            result[split] = {"gain": gain, "interval": gain_interval(right, other)}
        return result
