"""AdamW over flat buffers. Weights, gradients and moments are views, so each is one tensor to
all-reduce, clip and update."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from sentiwsp_kernels.adamw import BETAS, adamw_step

from ..errors import UserError
from ..models.copies import ALIGNMENT, Bf16Copies
from .backend import Backend
from .graphs import Graphs

CLIP = 1.0


def linear_schedule(step: int, steps: int, warmup: float) -> float:
    """The share of the peak lr at `step`, from 0. No step is wasted at zero."""
    rising = round(warmup * steps)
    return (step + 1) / rising if step < rising else (steps - step) / (steps - rising)


class FlatAdamW:
    def __init__(self, copies: Bf16Copies, backend: Backend, eps: float = 1e-6) -> None:
        """It trains the weights of `copies`, in the same layout, and keeps the copies current."""
        self._backend, self._eps, self._graphs = backend, eps, Graphs(backend)
        self._copies, self._layout = copies, copies.layout
        weights = self._layout.weights
        self._weights = torch.zeros(self._layout.size, device=backend.device)
        for name, view in self._layout.views(self._weights).items():
            weights[name].data = view.copy_(weights[name].detach())
        self.grads, self._first, self._second = (torch.zeros_like(self._weights) for _ in range(3))
        for name, view in self._layout.views(self.grads).items():
            weights[name].grad = view
        self._failed = self._weights.new_zeros(())

    def _control(self, lr_and_step: Tensor) -> tuple[Tensor, Tensor]:
        # In two stages, since the CPU adds up one long vector in a single fp32 sum.
        norm = self.grads.view(-1, ALIGNMENT).norm(dim=1).norm()
        # The flag stays up, so no later update lands before the host has seen it.
        self._failed.masked_fill_(~norm.isfinite(), 1)
        divisor = ((norm + 1e-6) / CLIP).clamp_min(1)
        return torch.cat([lr_and_step, torch.stack([divisor, self._failed])]), norm

    def _update(self, batch: dict[str, Tensor]) -> Tensor:
        control, norm = self._control(batch["lr_and_step"])
        for at, (decay, lr_scale, _) in self._layout.segments:
            state = self._weights[at], self.grads[at], self._first[at], self._second[at]
            copy = self._copies.flat[at] if at.stop <= len(self._copies.flat) else None
            adamw_step(state, copy, control, lr_scale=lr_scale, decay=decay, eps=self._eps)
        return norm

    def step(self, lr: float, number: int) -> Tensor:
        """Update `number`, from 1. Returns the gradient's norm, and leaves the gradients zero."""
        self._backend.ranks.sum(self.grads)
        return self._graphs.run(self._update, {"lr_and_step": np.array([lr, number], np.float32)})

    def state(self) -> dict[str, Tensor]:
        """Views by weight name, so that a checkpoint does not depend on the buffers' layout."""
        flats = {"weight": self._weights, "first": self._first, "second": self._second}
        return {
            f"{kind}/{n}": view
            for kind, flat in flats.items()
            for n, view in self._layout.views(flat).items()
        }


class ApexAdamW(FlatAdamW):
    """The same buffers under NVIDIA's FusedAdam, which takes its lr and step from the host."""

    def __init__(self, copies: Bf16Copies, backend: Backend, eps: float = 1e-6) -> None:
        super().__init__(copies, backend, eps)
        parts = [
            {"params": [self._weights[at]], "weight_decay": group.decay}
            for at, group in self._layout.segments
        ]
        try:
            from apex.optimizers import FusedAdam

            self._apex = FusedAdam(parts, betas=BETAS, eps=eps, adam_w_mode=True)
        except (ImportError, RuntimeError):
            raise UserError(
                "--optimizer apex needs a GPU and NVIDIA's apex, built from github.com/NVIDIA/apex "
                "with its CUDA extensions. PyPI's apex is another package. Or leave the flag out."
            ) from None
        for part, (at, _) in zip(self._apex.param_groups, self._layout.segments, strict=True):
            part["params"][0].grad = self.grads[at]
            self._apex.state[part["params"][0]] = {
                "exp_avg": self._first[at],
                "exp_avg_sq": self._second[at],
            }

    def step(self, lr: float, number: int) -> Tensor:
        self._backend.ranks.sum(self.grads)
        control, norm = self._control(self.grads.new_zeros(2))
        self.grads.div_(control[2])
        for part, (_, (_, lr_scale, _)) in zip(
            self._apex.param_groups, self._layout.segments, strict=True
        ):
            part.update(lr=lr * lr_scale, step=number - 1)
        self._apex.step()  # It can't skip an update; the loop stops before it saves a bad one.
        self.grads.zero_()
        self._copies.refresh()
        return norm
