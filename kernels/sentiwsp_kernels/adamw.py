"""One pass for a whole update: clipping, AdamW, the 16-bit copy of the weights, zeroing gradients.

    g = grad / max(1, norm / limit)
    m = b1 m + (1 - b1) g;  v = b2 v + (1 - b2) g^2
    weight = weight (1 - lr decay) - lr (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)

`torch.optim`'s fused AdamW leaves the copy and the zeroing as two more passes over the model.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._backend import Kernel, cdiv, jit, launch, tl

BETAS = 0.9, 0.999


@jit
def _kernel(
    weights: tl.tensor,
    grads: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    copy: tl.tensor,
    control: tl.tensor,
    count: tl.tensor,
    lr_scale: tl.tensor,
    decay: tl.tensor,
    eps: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    lr, step = tl.load(control) * lr_scale, tl.load(control + 1)
    g = tl.load(grads + at, inside, 0.0) / tl.load(control + 2)
    apply = at < tl.where(tl.load(control + 3) == 0, count, 0)
    m = BETA1 * tl.load(first + at, inside, 0.0) + (1 - BETA1) * g
    v = BETA2 * tl.load(second + at, inside, 0.0) + (1 - BETA2) * g * g
    unbias1 = 1 - tl.exp(step * tl.log(tl.full((), BETA1, tl.float32)))
    unbias2 = 1 - tl.exp(step * tl.log(tl.full((), BETA2, tl.float32)))
    w = tl.load(weights + at, inside, 0.0) * (1 - lr * decay)
    w -= lr / unbias1 * m / (tl.sqrt(v / unbias2) + eps)
    # The compiler may have one thread read a value and another write it, so all reads come first.
    tl.debug_barrier()
    tl.store(weights + at, w, apply)
    tl.store(first + at, m, apply)
    tl.store(second + at, v, apply)
    if copy is not None:
        tl.store(copy + at, w, apply)
    tl.store(grads + at, tl.zeros((BLOCK,), tl.float32), inside)


def _triton(weights: Tensor, *rest: Any) -> None:
    *tensors, lr_scale, decay, eps = rest
    constants = {"BETA1": BETAS[0], "BETA2": BETAS[1], "BLOCK": 1024}
    grid = (cdiv(len(weights), 1024),)
    launch(_kernel, grid, weights, *tensors, len(weights), lr_scale, decay, eps, **constants)


def _reference(weights: Tensor, *rest: Any) -> None:
    *state, copy, control, lr_scale, decay, eps = weights, *rest
    lr, step, divisor, skip = control.unbind()
    lr = lr * lr_scale
    size = 2**20 if weights.is_cpu else len(weights)  # The copy and the zeroing then hit the cache.
    for start in range(0, len(weights), size):
        w, g, m, v = (t[start : start + size] for t in state)
        torch._fused_adamw_(
            [w],
            [g],
            [m],
            [v],
            [],
            [step],
            lr=lr,
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=decay,
            eps=eps,
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
            found_inf=skip,
        )
        if copy is not None:
            copy[start : start + size] = w
        g.zero_()


_update = Kernel(triton=_triton, numba="adamw.update", reference=_reference)


def adamw_step(
    state: tuple[Tensor, Tensor, Tensor, Tensor],
    copy: Tensor | None,
    control: Tensor,
    *,
    lr_scale: float,
    decay: float,
    eps: float,
) -> None:
    """Updates `state`, the flat fp32 weights, gradients and two moments, in place.

    `control` holds on the device: the lr, the step from 1, what to divide the gradients by, and a
    flag that skips the update. The Numba kernel also takes gradients in bf16.
    """
    _update(*state, copy, control, lr_scale, decay, eps)
