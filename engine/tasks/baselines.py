"""What a user would get without a neural network."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..data.files.cells import UNSPACED
from ..data.labelled.examples import Example
from .task import Task

Scorer = Callable[[Sequence[Example]], np.ndarray]  # It gives the task's scores.
Baseline = Callable[
    [Task, Sequence[Example], np.ndarray, str], Scorer
]  # The last is class weights.

_TERM = rf"[{UNSPACED}]|[^\W{UNSPACED}]+|[^\w\s]"  # Punctuation and emoji count too.
# Past these, TF-IDF takes a sample of the texts, their beginnings, or its commonest terms.
MOST_TEXTS, _MOST_CHARACTERS, _LONGEST_TEXT, _MOST_WEIGHTS = 100_000, 30_000_000, 20_000, 1_000_000


def constant(task: Task, _: Sequence[Example], targets: np.ndarray, class_weights: str) -> Scorer:
    best = task.best_constant(targets)
    row = np.arange(task.outputs) == best if task.problem == "single-label" else best
    return lambda examples: np.full((len(examples), task.outputs), row, float)


def _text(example: Example) -> str:
    return f"{example.aspect or ''} {example.text[:_LONGEST_TEXT]}"


def tfidf_rows(examples: Sequence[Example]) -> np.ndarray:
    """The training rows that TF-IDF learns from."""
    rows = np.random.default_rng(0).permutation(len(examples))[:MOST_TEXTS]
    sizes = np.cumsum([len(_text(examples[row])) for row in rows])
    return np.sort(rows[sizes <= _MOST_CHARACTERS])


def tfidf(
    task: Task, examples: Sequence[Example], targets: np.ndarray, class_weights: str
) -> Scorer:
    """Logistic or ridge regression on the TF-IDF of words and pairs of words."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    rows = tfidf_rows(examples)
    terms = TfidfVectorizer(
        token_pattern=_TERM,
        ngram_range=(1, 2),
        sublinear_tf=True,
        max_features=_MOST_WEIGHTS // task.outputs,
        dtype=np.float32,
    )
    features = terms.fit_transform(_text(examples[row]) for row in rows)
    weights = task.class_weights(targets[rows], class_weights)
    mix, bias = task.fit_linear(features, targets[rows], weights, freedom=10)
    return lambda others: task.scores(terms.transform(map(_text, others)) @ mix.T + bias)


def baselines_for(task: Task) -> dict[str, Baseline]:
    return {
        "tfidf": tfidf,
        "median" if task.problem == "regression" else "commonest_class": constant,
    }
