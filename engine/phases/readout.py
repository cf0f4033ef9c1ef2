"""Starts a classifier's output layer from what the polarity phase has learned.

The user's labels may have any names, and any number of steps from bad to good. A linear model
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
from ..tasks import Task, task_of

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
    def start(
        self,
        model: Classifier,
        task: Task,
        rows: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        """The `targets` and `weights` are those of the training texts `rows`, and it sees no others."""
        _, sampled, used = np.intersect1d(self._rows, rows, return_indices=True)
        fitted = task.fit_linear(self._logits[sampled], targets[used], weights[used], freedom=1)
        mix, offsets = (torch.tensor(each).float() for each in fitted)
        for name, weight in model.output_layer.named_parameters():
            weight.copy_(mix @ self._layer[name] + (offsets if name == "bias" else 0))
