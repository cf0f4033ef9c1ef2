"""Starts a classifier's output layer from what the polarity phase has learned.

The user's labels may have any names, and any number of steps from bad to good. A logistic regression
finds them from the polarity model's few logits. Both are linear, so together they are one layer.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

from ..data.ragged import Ragged
from ..inference.scoring import apply
from ..models.classifiers import load_classifier
from ..models.heads import Classifier
from ..models.pretrained import Pretrained
from ..runtime.backend import Backend
from ..tasks import task_of

_MOST_TEXTS = 2000  # More would not change a fit with so few weights.


class Readout:
    def __init__(self, name: str, revision: str | None, texts: Ragged, backend: Backend) -> None:
        """`name` is the polarity model, and `texts` are all of the training texts."""
        source = Pretrained.open(name, revision)
        task = task_of(source.config)
        model = load_classifier(source, task).to(backend.device)
        self._rows = np.unique(np.linspace(0, len(texts) - 1, _MOST_TEXTS).astype(np.int64))
        run = partial(model, dtype=backend.dtype)
        logits = apply(run, task.outputs, model.encoder, texts.take(self._rows), backend)
        self._logits = logits.double().numpy()
        self._layer = {n: w.detach().cpu() for n, w in model.output_layer.named_parameters()}

    @torch.no_grad()
    def start(self, model: Classifier, rows: np.ndarray, targets: np.ndarray) -> None:
        """It looks at the `targets` of the training texts `rows`, and at no others."""
        from sklearn.linear_model import LogisticRegression

        used = np.isin(self._rows, rows)
        if len(set(seen := targets[self._rows[used]])) < 2:
            return
        fitted = LogisticRegression(max_iter=1000).fit(self._logits[used], seen)
        mix, offsets = torch.tensor(fitted.coef_).float(), torch.tensor(fitted.intercept_).float()
        if len(mix) == 1:  # For two classes it has one row, which is their difference.
            mix, offsets = torch.cat([-mix, mix]) / 2, torch.cat([-offsets, offsets]) / 2
        for name, weight in model.output_layer.named_parameters():
            values = mix @ self._layer[name] + (offsets if name == "bias" else 0)
            weight[fitted.classes_.tolist()] = values.to(weight.device)
