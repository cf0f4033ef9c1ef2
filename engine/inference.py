"""A trained model, to predict or embed lists of texts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .data.ragged import Ragged
from .errors import UserError
from .models.bilstm import WIDTH, BiLSTM
from .models.classifiers import Labeller
from .models.layers import Batch, cast_shadows
from .phases.classify import apply, probabilities, word_weights
from .runtime.backend import Backend


def _strings(name: str, values: Iterable[str]) -> list[str]:
    strings = [values] if isinstance(values, str) else list(values)
    for index, value in enumerate(strings):
        if not isinstance(value, str):
            raise TypeError(f"{name}[{index}] is {type(value).__name__}; expected str")
    # Tokenizers refuse half a surrogate pair.
    return [s if s.isascii() else s.encode(errors="replace").decode() for s in strings]


class Model:
    def __init__(self, name: str, labeller: Labeller, backend: Backend) -> None:
        self.name, self.labels, self.backend, self._labeller = (
            name,
            labeller.labels,
            backend,
            labeller,
        )
        self.needs_aspects = labeller.aspects
        self._model = labeller.model.to(backend.device).requires_grad_(False)
        cast_shadows(self._model, backend.dtype)

    @classmethod
    def open(cls, name: str, device: str = "auto", precision: str = "auto") -> Model:
        backend, labeller = Backend.choose(device, precision), Labeller.open(name)
        if isinstance(labeller.model, BiLSTM) and precision == "auto":
            backend = replace(backend, dtype=torch.float32)  # Rounding builds up along a text.
        return cls(name, labeller, backend)

    def _encode(self, texts: Iterable[str], aspects: Iterable[str] | None) -> Ragged:
        strings, terms = (
            _strings("texts", texts),
            None if aspects is None else _strings("aspects", aspects),
        )
        if terms is not None and len(terms) != len(strings):
            raise ValueError(f"aspects has {len(terms)} entries for {len(strings)} texts")
        return self._labeller.tokenizer.encode(strings, terms, self._labeller.max_length)

    def check_classifier(self) -> None:
        if not self.labels:
            raise UserError(
                f"{self.name} is not a classifier. Train one from it with --phase finetune."
            )

    def scores(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> np.ndarray:
        """Probabilities [texts, labels], in the order of `labels`."""
        self.check_classifier()
        if self.needs_aspects not in (None, aspects is not None):
            raise UserError(
                f"{self.name} was trained {'with' if self.needs_aspects else 'without'} "
                "an aspect for each text, and needs the same now."
            )
        return probabilities(
            self._model, len(self.labels), self._encode(texts, aspects), self.backend
        )

    def predict(
        self, texts: Iterable[str], aspects: Iterable[str] | None = None
    ) -> list[dict[str, Any]]:
        """For each text, its `label`, and `scores` by label."""
        scores = self.scores(texts, aspects)
        return [
            {"label": self.labels[best], "scores": dict(zip(self.labels, row, strict=True))}
            for best, row in zip(scores.argmax(1).tolist(), scores.tolist(), strict=True)
        ]

    def embed(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> np.ndarray:
        """float32 [texts, width]: the [CLS] state, or what a Bi-LSTM's classifier reads."""
        model, dtype = self._model, self.backend.dtype

        def vectors(batch: Batch) -> Tensor:
            return (
                model.pool(batch, dtype)[0]
                if isinstance(model, BiLSTM)
                else model.encoder.embed(batch, dtype)
            )

        width = 2 * WIDTH if isinstance(model, BiLSTM) else model.encoder.shape.hidden
        return apply(vectors, width, model, self._encode(texts, aspects), self.backend).numpy()

    def attention(
        self, texts: Iterable[str], aspects: Iterable[str] | None = None
    ) -> list[list[tuple[str, float]]]:
        """For each text, its words with their weights, which add up to 1."""
        if not isinstance(self._model, BiLSTM) or self._model.score is None:
            raise UserError(f"{self.name} has no weights for words. Only bilstm-attention does.")
        return word_weights(
            self._model, self._encode(texts, aspects), self._labeller.tokenizer.pieces, self.backend
        )
