"""What a user would get without a neural network, and how sure a comparison of accuracies is."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..data.files.cells import UNSPACED
from ..data.labelled.examples import Example

Predictor = Callable[[Sequence[Example]], np.ndarray]  # It gives each example's class number.
Baseline = Callable[[Sequence[Example], np.ndarray], Predictor]

_Z = 1.959964  # For intervals of 95%.
_TERM = rf"[{UNSPACED}]|[^\W{UNSPACED}]+|[^\w\s]"  # Punctuation and emoji count too.
# Past these, TF-IDF takes a sample of the texts, their beginnings, or its commonest terms.
MOST_TEXTS, _MOST_CHARACTERS, _LONGEST_TEXT, _MOST_WEIGHTS = 100_000, 30_000_000, 20_000, 1_000_000


def commonest_class(_: Sequence[Example], targets: np.ndarray) -> Predictor:
    commonest = np.bincount(targets).argmax()
    return lambda examples: np.full(len(examples), commonest)


def _text(example: Example) -> str:
    return f"{example.aspect or ''} {example.text[:_LONGEST_TEXT]}"


def tfidf_rows(examples: Sequence[Example]) -> np.ndarray:
    """The training rows that TF-IDF learns from."""
    rows = np.random.default_rng(0).permutation(len(examples))[:MOST_TEXTS]
    sizes = np.cumsum([len(_text(examples[row])) for row in rows])
    return np.sort(rows[sizes <= _MOST_CHARACTERS])


def tfidf(examples: Sequence[Example], targets: np.ndarray) -> Predictor:
    """Logistic regression on the TF-IDF of words and pairs of words."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression

    rows = tfidf_rows(examples)
    if (classes := len(set(targets[rows]))) < 2:
        return commonest_class(examples, targets)
    terms = TfidfVectorizer(
        token_pattern=_TERM,
        ngram_range=(1, 2),
        sublinear_tf=True,
        max_features=_MOST_WEIGHTS // classes,
        dtype=np.float32,
    )
    features = terms.fit_transform(_text(examples[row]) for row in rows)
    model = LogisticRegression(C=10, max_iter=1000).fit(features, targets[rows])
    return lambda others: np.asarray(model.predict(terms.transform(map(_text, others))))


BASELINES: dict[str, Baseline] = {"tfidf": tfidf, "commonest_class": commonest_class}


def accuracy_interval(right: np.ndarray) -> list[float]:
    """Wilson's interval, from whether each example was classified rightly."""
    from scipy.stats import binomtest

    return list(map(float, binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")))


def gain_interval(right: np.ndarray, other_right: np.ndarray) -> list[float]:
    """For the difference of two accuracies on the same examples (Agresti and Min, 2005)."""
    wins, losses = (right & ~other_right).sum() + 0.5, (~right & other_right).sum() + 0.5
    count = len(right) + 2
    margin = _Z * np.sqrt(wins + losses - (wins - losses) ** 2 / count)
    return [float(np.clip((wins - losses + side * margin) / count, -1, 1)) for side in (-1, 1)]
