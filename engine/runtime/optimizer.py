"""AdamW over flat buffers, of which weights and gradients are views. Each rank updates a shard."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sentiwsp_kernels import form_for
from sentiwsp_kernels.adamw import BETAS, adamw_step
from sentiwsp_kernels.sums import accumulate, sums_of_squares

from ..errors import UserError
from ..models.copies import Bf16Copies
from ..models.encoder import Encoder
from ..models.groups import Group
from .backend import Backend
from .graphs import Graphs
from .process import release_freed_memory
from .ranks import Ranks
from .shards import Shards

CLIP = 1.0


def linear_schedule(step: int, steps: int, warmup: float) -> float:
    """The share of the peak lr at `step`, from 0. No step is wasted at zero."""
    rising = round(warmup * steps)
    return (step + 1) / rising if step < rising else (steps - step) / (steps - rising)


class FlatAdamW:
    def __init__(
        self,
        copies: Bf16Copies,
        backend: Backend,
        eps: float = 1e-6,
        encoders: Sequence[Encoder] = (),
    ) -> None:
        """It trains the weights of `copies`, in the same layout, and keeps the copies current.

        `encoders` are those among its modules, in the order of the forward pass.
        """
        self._backend, self._eps, self._graphs = backend, eps, Graphs(backend)
        self._copies, self._layout, self._encoders = copies, copies.layout, encoders
        weights = self._layout.weights
        self._weights = torch.zeros(self._layout.size, device=backend.device)
        for name, view in self._layout.views(self._weights).items():
            weights[name].data = view.copy_(weights[name].detach())
        release_freed_memory()  # The weights have left their own.
        self.grads = torch.zeros_like(self._weights)
        for name, view in self._layout.views(self.grads).items():
            weights[name].grad = view
        self.shards = Shards(self._layout, encoders, self.grads, backend)
        # The two moments, of this rank's shards only. With one rank those are the whole buffer.
        self._moments = self._weights.new_zeros(2, sum(self.shards.sizes))
        self._failed = self._weights.new_zeros(())

        # A CPU's products round a gradient to bf16. In a step of one pass there is nothing to add
        # to it, so it stays so, in the first half of its own memory, and moves half the bytes.
        self._bf16_grads = self.grads.view(torch.bfloat16)[: self._layout.in_blocks]
        for name, view in self._layout.views(self._bf16_grads).items():
            weights[name].bf16_grad = view
        self._in_bf16 = False

    def _can_keep_bf16(self) -> bool:
        backend = self._backend
        alone = backend.ranks.size == 1 and not backend.on_gpu
        return alone and backend.dtype == torch.bfloat16 and form_for(backend.device) == "numba"

    @contextmanager
    def collecting(self, passes: int) -> Iterator[None]:
        """Wraps the backward passes of the step that `step` then ends, which makes both faster.

        Until then, the weights' `.grad` hold nothing that a caller can use.
        """
        self._in_bf16 = passes == 1 and self._can_keep_bf16()
        for encoder in self._encoders:
            encoder.bf16_gradients = self._in_bf16
        try:
            with self.shards.overlapping(passes):
                yield
        finally:
            for encoder in self._encoders:
                encoder.bf16_gradients = False

    def _gradients(self, at: slice) -> Tensor:
        in_bf16 = self._in_bf16 and at.stop <= len(self._bf16_grads)
        return (self._bf16_grads if in_bf16 else self.grads)[at]

    def _pieces(self) -> Iterator[tuple[slice, Tensor, Group]]:
        """The parts of this rank's shards that have one group each, and their moments."""
        done = 0
        for own in self.shards.own:
            for segment, group in self._layout.segments:
                start, stop = max(own.start, segment.start), min(own.stop, segment.stop)
                if start < stop:
                    yield slice(start, stop), self._moments[:, done : done + stop - start], group
                    done += stop - start

    def _squares(self, _: dict[str, Tensor]) -> Tensor:
        return torch.cat([sums_of_squares(self._gradients(own)) for own in self.shards.own]).sum()

    def _control(self, lr_and_step: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        norm = squares.sqrt()
        # The flag stays up, so no later update lands before the host has seen it.
        self._failed.masked_fill_(~norm.isfinite(), 1)
        divisor = ((norm + 1e-6) / CLIP).clamp_min(1)
        return torch.cat([lr_and_step, torch.stack([divisor, self._failed])]), norm

    def _update(self, batch: dict[str, Tensor]) -> Tensor:
        control, norm = self._control(batch["lr_and_step"], batch["squares"])
        for at, (first, second), group in self._pieces():
            state = self._weights[at], self._gradients(at), first, second
            copy = self._copies.flat[at] if at.stop <= len(self._copies.flat) else None
            options = {"lr_scale": group.lr_scale, "decay": group.decay, "eps": self._eps}
            adamw_step(state, copy, control, **options)
        return norm

    def step(self, lr: float, number: int) -> Tensor:
        """Update `number`, from 1. Returns the gradient's norm, and leaves the gradients zero."""
        ranks, copies = self._backend.ranks, self._copies.flat
        self.shards.sum_gradients()
        squares = ranks.sum(self._graphs.run(self._squares, {}))
        inputs: dict[str, Any] = {
            "lr_and_step": np.array([lr, number], np.float32),
            "squares": squares,
        }
        norm, self._in_bf16 = self._graphs.run(self._update, inputs), False
        if ranks.size > 1:
            self.shards.share_weights(self._weights)
            accumulate(copies, self._weights[: len(copies)], None, True)
            self.grads.zero_()
        return norm

    def forget(self) -> None:
        """The next update is like the first."""
        self._moments.zero_()

    @contextmanager
    def state(self) -> Iterator[dict[str, Tensor]]:
        """Whole tensors by weight name, so that a checkpoint depends on no layout and no ranks.

        Every rank must enter it. What the block writes to them becomes the state.
        """
        sharded, moments = self._backend.ranks.size > 1, list(self._moments)
        if sharded:
            moments = [self.shards.gathered(each) for each in moments]
        flats = dict(zip(("weight", "first", "second"), (self._weights, *moments), strict=True))
        yield {
            f"{kind}/{name}": view
            for kind, flat in flats.items()
            for name, view in self._layout.views(flat).items()
        }
        for mine, whole in zip(self._moments, moments, strict=True) if sharded else ():
            mine.copy_(torch.cat([whole[own] for own in self.shards.own]))


class ApexAdamW(FlatAdamW):
    """The same buffers under NVIDIA's FusedAdam, which takes its lr and step from the host.

    Every rank updates all of the weights.
    """

    def __init__(
        self,
        copies: Bf16Copies,
        backend: Backend,
        eps: float = 1e-6,
        encoders: Sequence[Encoder] = (),
    ) -> None:
        super().__init__(copies, replace(backend, ranks=Ranks()), eps)
        self._all_ranks = backend.ranks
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
                "exp_avg": self._moments[0, at],
                "exp_avg_sq": self._moments[1, at],
            }

    def _can_keep_bf16(self) -> bool:
        return False

    def step(self, lr: float, number: int) -> Tensor:
        self._all_ranks.sum(self.grads)
        control, norm = self._control(self.grads.new_zeros(2), self._squares({}))
        self.grads.div_(control[2])
        for part, (_, group) in zip(self._apex.param_groups, self._layout.segments, strict=True):
            part.update(lr=lr * group.lr_scale, step=number - 1)
        self._apex.step()  # It can't skip an update; the loop stops before it saves a bad one.
        self.grads.zero_()
        self._copies.refresh()
        return norm
