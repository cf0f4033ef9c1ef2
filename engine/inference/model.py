"""A trained model, to predict or embed lists of texts. It loads no torch until a model needs that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..data.fit import vocabulary_misfit
from ..data.ragged import Ragged
from ..data.tokenizer import Encoded, Tokenizer
from ..errors import UserError
from ..models.inputs import Inputs
from ..tasks import Task
from .explaining import Words, explain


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


class Model(ABC):
    summary: dict[str, Any]  # The run's summary.json. Only a model from `engine.fit` has it.

    def __init__(self, name: str, tokenizer: Tokenizer, inputs: Inputs, task: Task | None) -> None:
        """A bare encoder has no `task`, and can only embed."""
        self.name, self.tokenizer, self.inputs, self._task = name, tokenizer, inputs, task
        self.labels = task.labels if task else []
        self.tally: Counter[str] = Counter()  # Texts that were cut, and unknown tokens, so far.

    @abstractmethod
    def describe(self) -> str:
        """How the model runs, as a command says it."""

    @abstractmethod
    def score_tokens(self, texts: Ragged) -> np.ndarray:
        """As `scores`, for texts from `encode`."""

    @abstractmethod
    def embed(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> np.ndarray:
        """float32 [texts, width], pooled as the model's folder says, and else the [CLS] state.

        For a Bi-LSTM it is what the classifier reads.
        """

    @abstractmethod
    def attention(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> list[Words]:
        """For each text, its words with their weights, which add up to 1."""

    @property
    def task(self) -> Task:
        """What the model predicts. It raises for one that can only embed."""
        if self._task is None:
            raise UserError(
                f"{self.name} is not a classifier of whole texts. Train one from it with --phase finetune."
            )
        return self._task

    def encode(self, texts: Iterable[str], aspects: Iterable[str] | None) -> Encoded:
        return self.tokenizer.encode(*_inputs(texts, aspects), self.inputs.max_length)

    def remarks(self) -> list[str]:
        """What the texts that were scored so far have lost on their way into the model."""
        length = self.inputs.max_length
        cut = f"{self.tally['cut']:,} texts were cut to the model's {length:,} tokens"
        misfit = vocabulary_misfit(self.tally["unknown"], self.tally["tokens"])
        return ([cut] if self.tally["cut"] else []) + ([f"warning: {misfit}"] if misfit else [])

    def check_aspects(self, given: bool) -> None:
        if self.inputs.aspects not in (None, given):
            raise UserError(
                f"{self.name} was trained {'with' if self.inputs.aspects else 'without'} "
                "an aspect for each text, and needs the same now."
            )

    def scores(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> np.ndarray:
        """Probabilities [texts, labels], in the order of `labels`, or a regression's numbers."""
        return self._scores(texts, aspects, counted=True)

    def _scores(
        self, texts: Iterable[str], aspects: Iterable[str] | None, counted: bool
    ) -> np.ndarray:
        self.check_aspects(aspects is not None)
        encoded = self.encode(texts, aspects)
        if counted:
            unknown, tokens = self.tokenizer.count_unknown(encoded)
            self.tally.update(cut=encoded.cut, unknown=unknown, tokens=tokens)
        return self.score_tokens(encoded)

    def predict(
        self, texts: Iterable[str], aspects: Iterable[str] | None = None
    ) -> list[dict[str, Any]]:
        """For each text, its `label` or `labels` with `scores` by label, or else its `value`."""
        return self.task.predictions(self.scores(texts, aspects))

    def explain(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> list[Words]:
        """For each text, its words, each with how much the prediction loses when it is left out.

        That is in the log-odds of the likeliest label, or in a regression's own units.
        """
        scores = partial(self._scores, counted=False)
        return explain(scores, self.task, *_inputs(texts, aspects), self.inputs.max_length)
