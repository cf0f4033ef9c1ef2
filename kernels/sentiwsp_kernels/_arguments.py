"""Checks that name the argument at fault, and the dtype an op computes in."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from ._backend import autocast_dtype

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32)
MAX_WIDTH = 16_384  # Row kernels hold a whole row in registers.


def check(
    name: str,
    value: Tensor,
    shape: Sequence[int],
    device: torch.device,
    dtypes: Sequence[torch.dtype] = FLOATS,
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; expected {' or '.join(map(str, dtypes))}")
    if value.shape != tuple(shape):
        raise ValueError(f"{name} has shape {list(value.shape)}; expected {list(shape)}")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}")


def check_rows(name: str, value: Tensor) -> int:
    """Checks a float tensor `[..., width]` and returns its width."""
    check(name, value, getattr(value, "shape", ()), getattr(value, "device", torch.device("cpu")))
    if value.dim() == 0 or not 0 < value.shape[-1] <= MAX_WIDTH:
        raise ValueError(f"{name} has shape {list(value.shape)}; expected [..., 1 to {MAX_WIDTH}]")
    return value.shape[-1]


def as_rows(x: Tensor) -> Tensor:
    """`x` with one leading axis. A view of a tensor that has that already would only slow autograd."""
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def sequence_lengths(offsets: Tensor, tokens: int) -> list[int]:
    """Reads `offsets` on the host, and checks them."""
    bounds = offsets.tolist()
    lengths = list(map(operator.sub, bounds[1:], bounds))
    if bounds[0] != 0 or bounds[-1] > tokens or min(lengths, default=0) < 0:
        raise ValueError(f"offsets must rise from 0 to at most {tokens}")
    return lengths


def check_labels(labels: Tensor, vocabulary: int, ignore_index: int) -> None:
    """Reads `labels` on the host."""
    unknown = ((labels < 0) | (labels >= vocabulary)) & (labels != ignore_index)
    if unknown.any():
        raise ValueError(f"labels holds {labels[unknown][0]}; expected 0 to {vocabulary - 1}")


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(choices)}")


def check_reduction(reduction: str) -> None:
    check_choice("reduction", reduction, ("none", "mean", "sum"))


def product_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    """The dtype that `a` and `b` are multiplied in: autocast's, or else the wider of theirs."""
    return autocast_dtype(a.device) or torch.promote_types(a.dtype, b.dtype)
