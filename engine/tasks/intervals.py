"""How sure a score is, and the difference of two. Intervals are 95%, over the choice of examples."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_Z = 1.959964
_RESAMPLES, _MOST_ROWS = 200, 2000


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


def bootstrap_interval(figure: Callable[[np.ndarray], float], count: int) -> list[float]:
    """For any `figure` of some rows. Of many rows it resamples fewer, and scales their spread down."""
    size = min(count, _MOST_ROWS)
    resampled = np.random.default_rng(0).integers(count, size=(_RESAMPLES, size))
    margin = _Z * np.std(list(map(figure, resampled))) * np.sqrt(size / count)
    return [float(figure(np.arange(count)) + side * margin) for side in (-1, 1)]
