"""How far one result is from another, and how a check says that it does not apply."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


class Skipped(Exception):
    """The part is not in use here."""


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The error of the pair that differs most. It is NaN if any value is."""
    pairs = [(a.cpu().double(), e.cpu().double()) for a, e in zip(actual, expected, strict=True)]
    return float(torch.stack([(a - e).norm() / e.norm() for a, e in pairs]).max())


def op_tolerance(dtype: torch.dtype) -> float:
    """The relative error that rounding can explain in a single op."""
    return 1e-4 if dtype == torch.float32 else 3e-2
