"""A trained model, to predict or embed lists of texts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ..data.fit import vocabulary_misfit
from ..data.tokenizer import Encoded
from ..errors import UserError
from ..models.classifiers import Inputs, has_sequence_head, load_classifier
from ..models.copies import Bf16Copies
from ..models.groups import parameter_groups
from ..models.heads import Classifier
from ..models.pretrained import Pretrained
from ..runtime.backend import Backend
from ..tasks import Task, task_of
from .explaining import explain
from .scoring import apply, scores_of, word_weights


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


def _inputs(texts: Iterable[str], aspects: Iterable[str] | None) -> tuple[list[str], Any]:
    strings = _strings("texts", texts)
    terms = None if aspects is None else _strings("aspects", aspects)
    if terms is not None and len(terms) != len(strings):
        raise ValueError(f"aspects has {len(terms)} entries for {len(strings)} texts")
    return strings, terms


class Model:
    summary: dict[str, Any]  # The run's summary.json. Only a model from `engine.fit` has it.

    def __init__(self, source: Pretrained, backend: Backend) -> None:
        self.name, self.path, self.backend = source.name, source.family.path, backend
        self._tokenizer, self._pooling = source.tokenizer, source.pooling
        inputs = Inputs.of(source)
        self.needs_aspects, self.columns, self._max_length = (
            inputs.aspects,
            inputs.columns,
            inputs.max_length,
        )
        self.tally: Counter[str] = Counter()  # Texts that were cut, and unknown tokens, so far.
        self._trained: tuple[Classifier, Task] | None = None  # A bare encoder can only embed.
        if has_sequence_head(source):
            task = task_of(source.config)
            self._trained, self.labels = (load_classifier(source, task), task), task.labels
            self._backbone = self._trained[0].encoder
        else:
            self._backbone, self.labels = source.encoder(), []
        module = self._trained[0] if self._trained else self._backbone
        module.to(backend.device).requires_grad_(False)
        self._copies = Bf16Copies(module, parameter_groups(module), backend.dtype)

    @classmethod
    def open(
        cls, name: str, device: str = "auto", precision: str = "auto", revision: str | None = None
    ) -> Model:
        Backend.choose(device, precision)  # A bad device must not wait for a download.
        return cls.on(Pretrained.open(name, revision), device, precision)

    @classmethod
    def on(cls, source: Pretrained, device: str, precision: str) -> Model:
        backend = Backend.choose(device, precision)
        if source.family.predicts_in_fp32 and precision == "auto":
            backend = replace(backend, dtype=torch.float32)
        return cls(source, backend.for_family(source.family))

    def _encode(self, texts: Iterable[str], aspects: Iterable[str] | None) -> Encoded:
        return self._tokenizer.encode(*_inputs(texts, aspects), self._max_length)

    def remarks(self) -> list[str]:
        """What the texts that were scored so far have lost on their way into the model."""
        cut = f"{self.tally['cut']:,} texts were cut to the model's {self._max_length:,} tokens"
        misfit = vocabulary_misfit(self.tally["unknown"], self.tally["tokens"])
        return ([cut] if self.tally["cut"] else []) + ([f"warning: {misfit}"] if misfit else [])

    def classifier(self) -> tuple[Classifier, Task]:
        """The module and what it predicts. It raises for a model that can only embed."""
        if self._trained is None:
            raise UserError(
                f"{self.name} is not a classifier of whole texts. Train one from it with --phase finetune."
            )
        return self._trained

    def scores(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> np.ndarray:
        """Probabilities [texts, labels], in the order of `labels`, or a regression's numbers."""
        return self._scores(texts, aspects, counted=True)

    def _scores(
        self, texts: Iterable[str], aspects: Iterable[str] | None, counted: bool
    ) -> np.ndarray:
        model, task = self.classifier()
        if self.needs_aspects not in (None, aspects is not None):
            raise UserError(
                f"{self.name} was trained {'with' if self.needs_aspects else 'without'} "
                "an aspect for each text, and needs the same now."
            )
        encoded = self._encode(texts, aspects)
        if counted:
            unknown, tokens = self._tokenizer.count_unknown(encoded)
            self.tally.update(cut=encoded.cut, unknown=unknown, tokens=tokens)
        return scores_of(model, task, encoded, self.backend)

    def predict(
        self, texts: Iterable[str], aspects: Iterable[str] | None = None
    ) -> list[dict[str, Any]]:
        """For each text, its `label` or `labels` with `scores` by label, or else its `value`."""
        return self.classifier()[1].predictions(self.scores(texts, aspects))

    def explain(
        self, texts: Iterable[str], aspects: Iterable[str] | None = None
    ) -> list[list[tuple[str, float]]]:
        """For each text, its words, each with how much the prediction loses when it is left out.

        That is in the log-odds of the likeliest label, or in a regression's own units.
        """
        strings, terms = _inputs(texts, aspects)
        task = self.classifier()[1]
        return explain(partial(self._scores, counted=False), task, strings, terms, self._max_length)

    def embed(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> np.ndarray:
        """float32 [texts, width], pooled as the model's folder says, and else the [CLS] state.

        For a Bi-LSTM it is what the classifier reads.
        """
        backbone, pooling = self._backbone, self._pooling
        if pooling.unknown:
            raise UserError(
                f"{self.name} makes its embeddings with {' and '.join(pooling.unknown)}, so the "
                "engine can't compute them. Use sentence-transformers for it."
            )
        vectors = partial(backbone.pooled, dtype=self.backend.dtype, pooling=pooling)
        width = backbone.width * len(pooling.modes)
        return apply(vectors, width, backbone, self._encode(texts, aspects), self.backend).numpy()

    def attention(
        self, texts: Iterable[str], aspects: Iterable[str] | None = None
    ) -> list[list[tuple[str, float]]]:
        """For each text, its words with their weights, which add up to 1."""
        if not self._backbone.weighs_tokens:
            raise UserError(f"{self.name} has no weights for words. Only bilstm-attention does.")
        return word_weights(
            self._backbone, self._encode(texts, aspects), self._tokenizer.pieces, self.backend
        )
