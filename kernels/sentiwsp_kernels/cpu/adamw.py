"""The AdamW update on a CPU."""

from __future__ import annotations

from torch import Tensor

from ..adamw import BETAS
from .launching import Program, launch, programs_for, share
from .memory import Float32s, Floats, load, store
from .vectors import LANES, full, jit, sqrt


@jit
def _kernel(
    program: Program,
    weights: Float32s,
    grads: Floats,
    first: Float32s,
    second: Float32s,
    copy: Floats,
    control: Float32s,
    count: int,
    lr_scale: float,
    decay: float,
    eps: float,
) -> None:
    (beta1, beta2), lr, step = BETAS, control[0] * lr_scale, control[1]
    rate, unbias = lr / (1 - beta1**step), 1 / (1 - beta2**step)
    clip, applies = 1 / control[2], control[3] == 0
    for vector in share(program, -(-count // LANES)):
        at = vector * LANES
        left = min(count - at, LANES)
        g = load(grads, at, left) * clip
        if applies:
            m = load(first, at, left) * beta1 + g * (1 - beta1)
            v = load(second, at, left) * beta2 + g * g * (1 - beta2)
            w = load(weights, at, left) * (1 - lr * decay) - m * rate / (sqrt(v * unbias) + eps)
            store(weights, at, w, left)
            store(first, at, m, left)
            store(second, at, v, left)
            store(copy, at, w, left)
        store(grads, at, full(0), left)


def update(
    weights: Tensor,
    grads: Tensor,
    first: Tensor,
    second: Tensor,
    copy: Tensor | None,
    control: Tensor,
    *options: float,
) -> None:
    state = weights, grads, first, second, copy, control
    launch(_kernel, programs_for(weights), *state, len(weights), *options)
