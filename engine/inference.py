"""A trained model, to predict or embed lists of texts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .data.fit import vocabulary_misfit
from .data.tokenizer import Encoded
from .errors import UserError
from .models.bilstm import WIDTH, BiLSTM
from .models.classifiers import Labeller
from .models.layers import Batch, cast_shadows
from .phases.classify import apply, probabilities, word_weights
from .runtime.backend import Backend


def _strings(name: str, values: Iterable[str]) -> list[str]:
    # Going through a table would give its column names, and a set has no order to answer in.
    if isinstance(values, Mapping | set | frozenset | bytes) or any(
        hasattr(type(values), n) for n in ("columns", "column_names")
    ):
        raise TypeError(
            f"{name} is a {type(values).__name__}; expected a list of str. Of a table, pass one "
            'column, such as table["text"].'
        )
    strings = [values] if isinstance(values, str) else list(values)
    for index, value in enumerate(strings):
        if not isinstance(value, str):
            raise TypeError(f"{name}[{index}] is {type(value).__name__}; expected str")
    # Tokenizers refuse half a surrogate pair.
    return [s if s.isascii() else s.encode(errors="replace").decode() for s in strings]


def _distinct(labels: list[str]) -> list[str]:
    """A config may give two outputs one name. The second one's score is then under `name (2)`."""
    keys: dict[str, None] = {}
    for label in labels:
        options = chain([label], (f"{label} ({n})" for n in count(2)))
        keys[next(k for k in options if k not in keys and (k == label or k not in labels))] = None
    return list(keys)


class Model:
    def __init__(self, name: str, labeller: Labeller, backend: Backend) -> None:
        self.name, self.labels, self.backend, self._labeller = (
            name,
            labeller.labels,
            backend,
            labeller,
        )
        self.needs_aspects, self.columns = labeller.aspects, labeller.columns
        self.tally: Counter[str] = Counter()  # Texts that were cut, and unknown tokens, so far.
        self._model = labeller.model.to(backend.device).requires_grad_(False)
        cast_shadows(self._model, backend.dtype)

    @classmethod
    def open(
        cls, name: str, device: str = "auto", precision: str = "auto", revision: str | None = None
    ) -> Model:
        backend, labeller = Backend.choose(device, precision), Labeller.open(name, revision)
        if isinstance(labeller.model, BiLSTM) and precision == "auto":
            backend = replace(backend, dtype=torch.float32)  # Rounding builds up along a text.
        return cls(name, labeller, backend)

    def _encode(self, texts: Iterable[str], aspects: Iterable[str] | None) -> Encoded:
        strings, terms = (
            _strings("texts", texts),
            None if aspects is None else _strings("aspects", aspects),
        )
        if terms is not None and len(terms) != len(strings):
            raise ValueError(f"aspects has {len(terms)} entries for {len(strings)} texts")
        return self._labeller.tokenizer.encode(strings, terms, self._labeller.max_length)

    def remarks(self) -> list[str]:
        """What the texts that were scored so far have lost on their way into the model."""
        cut = f"{self.tally['cut']:,} texts were cut to the model's {self._labeller.max_length:,} tokens"
        misfit = vocabulary_misfit(self.tally["unknown"], self.tally["tokens"])
        return ([cut] if self.tally["cut"] else []) + ([f"warning: {misfit}"] if misfit else [])

    def check_classifier(self) -> None:
        if not self.labels:
            raise UserError(
                f"{self.name} {self._labeller.why_no_labels}. Train a classifier from it with "
                "--phase finetune."
            )

    def scores(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> np.ndarray:
        """Probabilities [texts, labels], in the order of `labels`."""
        self.check_classifier()
        if self.needs_aspects not in (None, aspects is not None):
            raise UserError(
                f"{self.name} was trained {'with' if self.needs_aspects else 'without'} "
                "an aspect for each text, and needs the same now."
            )
        encoded = self._encode(texts, aspects)
        unknown, tokens = self._labeller.tokenizer.count_unknown(encoded)
        self.tally.update(cut=encoded.cut, unknown=unknown, tokens=tokens)
        return probabilities(self._model, len(self.labels), encoded, self.backend)

    def predict(
        self, texts: Iterable[str], aspects: Iterable[str] | None = None
    ) -> list[dict[str, Any]]:
        """For each text, its `label`, and `scores` by label."""
        scores, keys = self.scores(texts, aspects), _distinct(self.labels)
        return [
            {"label": self.labels[best], "scores": dict(zip(keys, row, strict=True))}
            for best, row in zip(scores.argmax(1).tolist(), scores.tolist(), strict=True)
        ]

    def embed(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> np.ndarray:
        """float32 [texts, width], pooled as the model's folder says, and else the [CLS] state.

        For a Bi-LSTM it is what the classifier reads.
        """
        model, dtype, pooling = self._model, self.backend.dtype, self._labeller.pooling
        if pooling.unknown:
            raise UserError(
                f"{self.name} makes its embeddings with {' and '.join(pooling.unknown)}, so the "
                "engine can't compute them. Use sentence-transformers for it."
            )

        def vectors(batch: Batch) -> Tensor:
            if isinstance(model, BiLSTM):
                return model.pool(batch, dtype)[0]
            if pooling.modes == ("cls",) and not pooling.normalise:
                return model.encoder.embed(
                    batch, dtype
                )  # It finishes the last layer for [CLS] only.
            return pooling(model.encoder(batch, dtype), batch["offsets"])

        width = (
            2 * WIDTH
            if isinstance(model, BiLSTM)
            else model.encoder.shape.hidden * len(pooling.modes)
        )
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
