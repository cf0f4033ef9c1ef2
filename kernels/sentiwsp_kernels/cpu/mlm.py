"""The generator's row pass on a CPU: the loss, the sample and the gradient of the logits."""

from __future__ import annotations

import math

from torch import Tensor

from .._arguments import check_labels
from .launching import Program, launch, programs_for, share
from .memory import Float32s, Floats, Int64s, advance, given, load, store
from .softmax import BUCKET, exponentiate, first_place, largest, store_gradient
from .vectors import LANES, full, jit, lane_numbers, where


@jit
def _draw(masses: Float32s, count: int, draw: float) -> tuple[int, float]:
    """Where the running sum passes `draw`, and how far into that entry the draw falls.

    If rounding leaves the sum short of the draw, it is the last entry with any mass.
    """
    found, rest = 0, draw
    for index in range(count):
        if masses[index] > 0:
            found, rest = index, draw
            draw -= masses[index]
            if draw < 0:
                break
    return found, rest


@jit
def _kernel(
    program: Program,
    logits: Floats,
    bias: Floats,
    labels: Int64s,
    uniform: Float32s,
    losses: Float32s,
    samples: Int64s,
    predictions: Int64s,
    count: int,
    stride: int,
    vocabulary: int,
    ignore_index: int,
    with_grads: bool,
) -> None:
    row, masses = program.scratch, advance(program.scratch, vocabulary + LANES)
    for index in share(program, count):
        start, label = index * stride, labels[index]
        for column in range(0, vocabulary, LANES):
            left = vocabulary - column
            x = load(logits, start + column, left) + load(bias, column, left)
            store(row, column, where(lane_numbers() < left, x, -math.inf))
        peak, counted = largest(row, vocabulary), label != ignore_index
        gap = peak - row[label] if counted else 0
        if given(predictions):
            predictions[index] = first_place(row, vocabulary, peak)
        total = exponentiate(row, vocabulary, peak, masses)
        losses[index] = gap + math.log(total) if counted else 0
        bucket, rest = _draw(masses, -(-vocabulary // BUCKET), uniform[index] * total)
        first = bucket * BUCKET
        samples[index] = (
            first + _draw(advance(row, first), min(BUCKET, vocabulary - first), rest)[0]
        )
        if with_grads and counted:
            store_gradient(logits, start, row, vocabulary, total, label)
        elif with_grads:
            for column in range(0, vocabulary, LANES):
                store(logits, start + column, full(0), vocabulary - column)


def row_pass(
    logits: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    uniform: Tensor,
    losses: Tensor,
    samples: Tensor,
    predictions: Tensor | None,
    vocabulary: int,
    ignore_index: int,
    with_grads: bool,
) -> None:
    check_labels(labels, vocabulary, ignore_index)
    tensors = logits, bias, labels.long(), uniform, losses, samples, predictions
    options = *logits.shape, vocabulary, ignore_index, with_grads
    scratch = vocabulary + LANES + vocabulary // BUCKET + 1
    launch(_kernel, programs_for(logits), *tensors, *options, scratch=scratch)
