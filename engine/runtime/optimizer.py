"""AdamW over flat buffers. Weights, gradients and moments are views, so each is one tensor to
all-reduce, clip and update."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sentiwsp_kernels.adamw import BETAS, adamw_step

from ..errors import UserError
from .backend import Backend
from .graphs import Graphs

CLIP = 1.0
_ALIGN = 1024  # Values. Aligned weights keep cuBLAS on its fast kernels.


class Group(NamedTuple):
    decay: float
    lr_scale: float
    shadowed: bool  # Whether the weight has a 16-bit copy.


def linear_schedule(step: int, steps: int, warmup: float) -> float:
    """The share of the peak lr at `step`, from 0. No step is wasted at zero."""
    rising = round(warmup * steps)
    return (step + 1) / rising if step < rising else (steps - step) / (steps - rising)


class FlatAdamW:
    def __init__(
        self, model: nn.Module, groups: Mapping[str, Group], backend: Backend, eps: float = 1e-6
    ) -> None:
        self._backend, self._eps, self._graphs = backend, eps, Graphs(backend)
        weights: dict[str, Any] = dict(model.named_parameters())
        self._places: dict[str, tuple[slice, torch.Size]] = {}
        self._segments: list[tuple[slice, Group]] = []
        size = shadowed = 0
        for group, names in groupby(
            sorted(weights, key=lambda n: (not groups[n].shadowed, groups[n])), groups.__getitem__
        ):
            start = size
            for name in names:
                self._places[name] = slice(size, size + weights[name].numel()), weights[name].shape
                size += -(-weights[name].numel() // _ALIGN) * _ALIGN
            self._segments.append((slice(start, size), group))
            shadowed = size if group.shadowed and backend.dtype != torch.float32 else shadowed
        self._weights = torch.zeros(size, device=backend.device)
        for name, view in self._views(self._weights).items():
            weights[name].data = view.copy_(weights[name].detach())
        self.grads, self._first, self._second = (torch.zeros_like(self._weights) for _ in range(3))
        self._shadows = self._weights[:shadowed].to(backend.dtype)
        for name, view in self._views(self.grads).items():
            weights[name].grad = view
        for name, view in self._views(self._shadows).items():
            weights[name].shadow = view
        self._failed = self._weights.new_zeros(())

    def _views(self, flat: Tensor) -> dict[str, Tensor]:
        return {
            n: flat[at].view(shape)
            for n, (at, shape) in self._places.items()
            if at.stop <= len(flat)
        }

    def _control(self, lr_and_step: Tensor) -> tuple[Tensor, Tensor]:
        # In two stages, since the CPU adds up one long vector in a single fp32 sum.
        norm = self.grads.view(-1, _ALIGN).norm(dim=1).norm()
        # The flag stays up, so no later update lands before the host has seen it.
        self._failed.masked_fill_(~norm.isfinite(), 1)
        divisor = ((norm + 1e-6) / CLIP).clamp_min(1)
        return torch.cat([lr_and_step, torch.stack([divisor, self._failed])]), norm

    def _update(self, batch: dict[str, Tensor]) -> Tensor:
        control, norm = self._control(batch["lr_and_step"])
        for at, (decay, lr_scale, _) in self._segments:
            state = self._weights[at], self.grads[at], self._first[at], self._second[at]
            copy = self._shadows[at] if at.stop <= len(self._shadows) else None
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
            for n, view in self._views(flat).items()
        }

    def weights_changed(self) -> None:
        self._shadows.copy_(self._weights[: len(self._shadows)])


class ApexAdamW(FlatAdamW):
    """The same buffers under NVIDIA's FusedAdam, which takes its lr and step from the host."""

    def __init__(
        self, model: nn.Module, groups: Mapping[str, Group], backend: Backend, eps: float = 1e-6
    ) -> None:
        super().__init__(model, groups, backend, eps)
        parts = [
            {"params": [self._weights[at]], "weight_decay": group.decay}
            for at, group in self._segments
        ]
        try:
            from apex.optimizers import FusedAdam

            self._apex = FusedAdam(parts, betas=BETAS, eps=eps, adam_w_mode=True)
        except (ImportError, RuntimeError):
            raise UserError(
                "--optimizer apex needs a GPU and NVIDIA's apex, built from github.com/NVIDIA/apex "
                "with its CUDA extensions. PyPI's apex is another package. Or leave the flag out."
            ) from None
        for part, (at, _) in zip(self._apex.param_groups, self._segments, strict=True):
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
            self._apex.param_groups, self._segments, strict=True
        ):
            part.update(lr=lr * lr_scale, step=number - 1)
        self._apex.step()  # It can't skip an update; the loop stops before it saves a bad one.
        self.grads.zero_()
        self.weights_changed()
        return norm
