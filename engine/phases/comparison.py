"""Sets a model beside its baselines, and says whether pre-training helped."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..data.labelled.splits import Splits
from ..tasks import Task
from ..tasks.baselines import Baseline, baselines_for, tfidf_rows
from ..tasks.intervals import accuracy_interval, bootstrap_interval, gain_interval

Predictions = dict[str, np.ndarray]  # For "valid" and "test", what the task decided.


class Comparison:
    def __init__(self, splits: Splits, task: Task, metric: str, class_weights: str) -> None:
        """`metric` is the one that chooses between models."""
        self._splits, self._task, self._metric = splits, task, metric
        self._class_weights = class_weights
        self._training = task.targets([example.label for example in splits.train])
        self._truth = {
            split: task.targets([example.label for example in examples])
            for split, examples in splits.scored().items()
        }

    def _right(self, split: str, predictions: Predictions) -> np.ndarray:
        truth = self._truth[split]
        return np.asarray((predictions[split] == truth).reshape(len(truth), -1).all(1))

    def _figure(self, name: str, split: str, decided: Predictions) -> Callable[[Any], float]:
        truth = self._truth[split]
        return lambda rows: self._task.measure(truth[rows], decided[split][rows])[name]

    def scores(self, predictions: Predictions) -> dict[str, Any]:
        """For each split, the headline metrics, and an interval for the first of them."""
        result, headline = {}, self._task.headline
        for split, truth in self._truth.items():
            metrics, first = self._task.measure(truth, predictions[split]), headline[0]
            if first == "accuracy":
                interval = accuracy_interval(self._right(split, predictions))
            else:
                interval = bootstrap_interval(self._figure(first, split, predictions), len(truth))
            result[split] = {n: metrics[n] for n in headline} | {f"{first}_interval": interval}
        return result

    def _predictions(self, baseline: Baseline) -> Predictions:
        """A baseline takes the model's folds, and tunes its thresholds on the same rows."""
        splits, targets, task = self._splits, self._training, self._task
        score = baseline(task, splits.train, targets, self._class_weights)
        held_out = {"valid": splits.valid, "test": splits.test}
        scores = {split: score(examples) for split, examples in held_out.items() if examples}
        for training, scored in splits.fold_rows():
            examples = [splits.train[row] for row in training]
            score = baseline(task, examples, targets[training], self._class_weights)
            found = score([splits.train[row] for row in scored])
            scores.setdefault("valid", np.zeros((len(targets), task.outputs)))[scored] = found
        if "valid" in scores:
            task = task.tuned(self._truth["valid"], scores["valid"])
        return {split: task.decide(each) for split, each in scores.items()}

    def baselines(self) -> dict[str, Any]:
        chosen = baselines_for(self._task)
        result = {name: self.scores(self._predictions(each)) for name, each in chosen.items()}
        if (used := len(tfidf_rows(self._splits.train))) < len(self._splits.train):
            result["tfidf"]["sample"] = used
        return result

    def _gain(self, split: str, pretrained: Predictions, control: Predictions) -> dict[str, Any]:
        ours, theirs = (self._figure(self._metric, split, each) for each in (pretrained, control))
        better = np.sign(self._task.merit(self._metric, 1))  # It is -1 for an error.

        def gain(rows: Any) -> float:
            return float(better * (ours(rows) - theirs(rows)))

        if self._metric == "accuracy":
            interval = gain_interval(self._right(split, pretrained), self._right(split, control))
        else:
            interval = bootstrap_interval(gain, len(self._truth[split]))
        return {"gain": gain(slice(None)), "interval": interval}

    def gains(self, pretrained: Predictions, control: Predictions) -> dict[str, Any]:
        """For each split, by how much pre-training improved the metric, with its interval."""
        return {split: self._gain(split, pretrained, control) for split in self._truth}
