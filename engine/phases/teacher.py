"""A trained classifier whose probabilities are the polarity phase's targets."""

from __future__ import annotations

import numpy as np

from ..batching import batched_by_size
from ..config.settings import Say, Settings
from ..data.rules import RULES
from ..errors import UserError
from ..inference.torch_model import TorchModel
from ..models.pretrained import Pretrained
from ..progress import CHARACTERS_AN_UPDATE, texts_bar
from ..runtime.backend import Backend


class Teacher:
    """It reads the texts themselves, so its tokenizer need not be the student's."""

    def __init__(self, name: str, settings: Settings) -> None:
        source, compute = Pretrained.open(name), settings.compute
        self.name, self.key = source.identity(RULES[settings.data_rules])
        backend = Backend.choose(compute.device, compute.precision)
        self._model = TorchModel.on(source, backend, compute.precision)
        task = self._model.task
        self.labels = task.labels
        if task.problem != "single-label":
            raise UserError(
                f"The teacher {name} is a {task.problem} model. Pass a --teacher that gives each text "
                "one class."
            )
        if self._model.inputs.aspects:
            raise UserError(
                f"The teacher {name} needs an aspect for each text, and unlabelled text has none. "
                "Pass a --teacher that classifies whole texts."
            )

    def __call__(self, texts: list[str], source: str, note: Say) -> tuple[list[str], np.ndarray]:
        parts = []
        with texts_bar("teacher", len(texts)) as bar:
            for chunk in batched_by_size(texts, len, CHARACTERS_AN_UPDATE):
                parts.append(self._model.scores(chunk))
                bar.update(len(chunk))
        scores = np.concatenate(parts)
        shares = zip(self.labels[:20], scores.mean(0), strict=False)
        found = ", ".join(f"{share:.0%} {label}" for label, share in shares)
        note(f"teacher: scored {len(texts):,} texts of {source} as {found}")
        for remark in self._model.remarks():
            note(f"teacher: {remark}")
        return texts, scores
