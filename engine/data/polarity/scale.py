"""A polarity runs from -1 to 1. A classifier learns it as shares of three classes."""

from __future__ import annotations

import re

import numpy as np

from ..files.cells import as_number

CLASSES = ["negative", "neutral", "positive"]


def signed_number(cell: str) -> float | None:
    """Spreadsheets also write -2 as `(2)` or `2-`."""
    return as_number(re.sub(r"^\s*(?:\(([\d.,]+)\)|([\d.,]+)-)\s*$", r"-\1\2", cell))


def class_shares(polarities: np.ndarray) -> np.ndarray:
    """[texts, 3]. A polarity of 0.6 is 60% positive and 40% neutral."""
    shares = np.maximum(-polarities, 0), 1 - np.abs(polarities), np.maximum(polarities, 0)
    return np.stack(shares, 1).astype(np.float32)
