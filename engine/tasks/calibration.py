"""Makes scores mean what they say: of the texts that score 0.9, nine in ten should be right.

Both fits pull their targets a little way from 0 and 1 (Platt, 1999). So a few validation texts
that are all right do not make every score 1.
"""

from __future__ import annotations

from typing import Any

import numpy as np

_SCALES = (0.05, 4.0)
_MOST_CELLS = 5_000_000  # Texts times labels. Of more, the fit takes a sample.
_EDGES = (0, 0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 1)


def softmax_scale(targets: np.ndarray, logits: np.ndarray) -> float:
    """The factor on the logits that gives the least cross-entropy. It is 1 over the temperature."""
    from scipy.optimize import minimize_scalar
    from scipy.special import logsumexp

    count, doubt = len(targets), 2 / (len(targets) + 2)
    wanted = (1 - doubt) * logits[np.arange(count), targets].mean() + doubt * logits.mean()
    fitted = minimize_scalar(
        lambda scale: logsumexp(scale * logits, 1).mean() - scale * wanted, bounds=_SCALES
    )
    return float(fitted.x)


def sigmoid_line(targets: np.ndarray, logits: np.ndarray) -> tuple[float, np.ndarray]:
    """One factor for all labels, and a shift for each, which undoes its class weight."""
    from scipy.optimize import minimize
    from scipy.special import expit

    step = targets.size // _MOST_CELLS + 1
    targets, logits = targets[::step], logits[::step]
    present, absent = targets.sum(0), (~targets).sum(0)
    wanted = np.where(targets, (present + 1) / (present + 2), 1 / (absent + 2))

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        moved = line[0] * logits + line[1:]
        slopes = (expit(moved) - wanted) / len(logits)
        value = (np.logaddexp(0, moved) - wanted * moved).sum() / len(logits)
        return value, np.r_[(slopes * logits).sum(), slopes.sum(0)]

    labels = targets.shape[1]
    bounds = [_SCALES, *[(None, None)] * labels]
    line = minimize(loss, np.r_[1.0, np.zeros(labels)], jac=True, bounds=bounds).x
    return float(line[0]), line[1:]


def reliability(scores: np.ndarray, right: np.ndarray) -> dict[str, Any]:
    """Each range of scores with its share that is right, and the mean gap between the two (ECE)."""
    places = np.digitize(scores, _EDGES[1:-1])
    ranges: list[dict[str, Any]] = [
        {
            "from": _EDGES[place],
            "to": _EDGES[place + 1],
            "count": int((places == place).sum()),
            "score": float(scores[places == place].mean()),
            "right": float(right[places == place].mean()),
        }
        for place in np.unique(places)
    ]
    gaps = (each["count"] * abs(each["score"] - each["right"]) for each in ranges)
    return {"error": sum(gaps) / len(scores), "ranges": ranges}
