"""The control for the polarity phase: the same steps, in which each text gets another one's target."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from engine.config.settings import Say, Settings
from engine.data.ragged import Ragged
from engine.models.pretrained import Pretrained
from engine.phases.polarity import PolarityPhase
from engine.phases.polarity_settings import PolaritySettings
from engine.runtime.backend import Backend


class ShuffledPhase(PolarityPhase):
    def examples(self, step: int) -> tuple[Ragged, np.ndarray]:
        texts, targets = super().examples(step)
        # Any fixed shift will do, since the texts come in a random order.
        return texts, np.roll(targets, 1, axis=0)


@dataclass(frozen=True)
class ShuffledSettings(PolaritySettings):
    @classmethod
    def like(cls, settings: Settings) -> ShuffledSettings:
        return cls(**{each.name: getattr(settings, each.name) for each in fields(settings)})

    def build(self, source: Pretrained, data: Any, backend: Backend, say: Say) -> ShuffledPhase:
        return ShuffledPhase(self, source, data, backend, say)
