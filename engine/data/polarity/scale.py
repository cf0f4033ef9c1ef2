"""A polarity runs from -1 to 1. A classifier learns it as shares of three classes."""

from __future__ import annotations

import numpy as np

CLASSES = ["negative", "neutral", "positive"]


def class_shares(polarities: np.ndarray) -> np.ndarray:
    """[texts, 3]. A polarity of 0.6 is 60% positive and 40% neutral."""
    shares = np.maximum(-polarities, 0), 1 - np.abs(polarities), np.maximum(polarities, 0)
    return np.stack(shares, 1).astype(np.float32)
