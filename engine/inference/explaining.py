"""Each word's part in a prediction, found by leaving it out. It needs only a model's scores."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from ..batching import batched_by_size
from ..data.files.cells import UNSPACED
from ..tasks import Task

Scores = Callable[[list[str], list[str] | None], np.ndarray]
Words = list[tuple[str, float]]

_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_MOST_TRIALS = 128  # For one text. In a longer one, neighbours go out together and share a weight.
_CHARACTERS = 2**15  # Of the texts that are explained at once.
_LONGEST_WORD = 100


def first_words(text: str, count: int) -> str:
    words = list(islice(_WORD.finditer(text[: count * _LONGEST_WORD]), count))
    return text[: words[-1].end()] if words else ""


class _Text:
    def __init__(self, text: str, most_words: int) -> None:
        """A word is a token at least, so a model reads no more than `most_words` of them."""
        self.text = first_words(text, most_words)
        self.words = list(_WORD.finditer(self.text))
        count = len(self.words)
        self.groups = np.array_split(np.arange(count), min(count, _MOST_TRIALS)) if count else []

    def trials(self) -> Iterator[str]:
        """The whole text, and then the text without each group of words."""
        yield self.text
        for group in self.groups:
            before = self.text[: self.words[group[0]].start()].rstrip()
            after = self.text[self.words[group[-1]].end() :]
            yield before + after if before else after.lstrip()

    def weights(self, task: Task, scores: np.ndarray) -> Words:
        whole, *without = task.support(scores.astype(np.float64), scores[0]).tolist()
        return [
            (self.words[n][0], (whole - rest) / len(group))
            for group, rest in zip(self.groups, without, strict=True)
            for n in group
        ]


def explain(
    scores_of: Scores, task: Task, texts: list[str], aspects: list[str] | None, max_length: int
) -> list[Words]:
    result: list[Words] = []
    for rows in batched_by_size(range(len(texts)), lambda row: len(texts[row]) + 1, _CHARACTERS):
        some = [_Text(texts[row], max_length) for row in rows]
        counts = [len(text.groups) + 1 for text in some]
        terms = None if aspects is None else [aspects[row] for row in np.repeat(rows, counts)]
        scores = scores_of([trial for text in some for trial in text.trials()], terms)
        parts = np.split(scores, np.cumsum(counts)[:-1])
        result += [text.weights(task, part) for text, part in zip(some, parts, strict=True)]
    return result
