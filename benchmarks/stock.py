"""Stock PyTorch as a contender, in each of the ways that it offers to take a training step.

All of them get bf16 autocast where the device has it, fused AdamW, and their batches ready-made.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from engine.data.ragged import IGNORED, Arrays, Ragged, padded
from engine.runtime.backend import Backend

from . import layouts
from .layouts import Layout
from .measure import Runner
from .stock_models import FLASH

Make = Callable[[], Any]
_HALF_PRECISION_ERROR = 5e-2


@dataclass
class Sample:
    """A step's sequences, with what its loss needs beside them."""

    sequences: Ragged
    targets: Arrays = field(default_factory=dict)

    def laid_out(self, layout: Layout) -> Arrays:
        sequences, batch = self.sequences, layout(self.sequences.lengths)
        size = len(batch["places"])
        for name, values in sequences.columns.items():
            batch[name] = padded(
                values.astype(np.int64) if values.dtype.kind == "i" else values, size
            )
        if "chosen" in batch:
            chosen = np.flatnonzero(batch["chosen"])
            rows = -(-len(chosen) // 256) * 256 if "offsets" in batch else len(chosen)
            batch["rows"] = padded(chosen, rows)
            batch["labels"] = padded(batch["original"][chosen], rows, IGNORED)
            batch["slot"] = np.maximum(batch["chosen"].cumsum() - 1, 0)
        real = np.arange(size) < sequences.tokens
        owner = np.repeat(np.arange(len(sequences)), sequences.lengths)
        batch["owner"] = padded(owner, size)  # These two make a mean over each sequence.
        batch["share"] = padded(1 / sequences.lengths[owner].astype(np.float32), size)
        return batch | self.targets | {"first": sequences.starts, "real": real}


@dataclass
class Data:
    checked: Sample
    timed: Sequence[Sample]
    tokens: float | None = None  # To credit a round with, if not the samples' own.


def autocast(backend: Backend, on: bool = True) -> torch.autocast:
    enabled = on and backend.dtype != torch.float32
    return torch.autocast(backend.device.type, torch.bfloat16, enabled=enabled)


def update(optimizer: torch.optim.Optimizer) -> None:
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()


def adamw(model: nn.Module, fused: bool = True) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 2e-5, eps=1e-6, fused=fused or None)


def _compile(model: nn.Module, backend: Backend, graphs: bool) -> None:
    """The whole loss on a GPU. On a CPU, one layer's code serves each, and builds far sooner."""
    if backend.on_gpu:
        model.compile(mode="reduce-overhead" if graphs else None)
        return
    for part in model.modules():
        if isinstance(part, GradientCheckpointingLayer):
            part.compile(dynamic=True, options={"fallback_random": True})


def _local_masks(
    batch: dict[str, torch.Tensor], window: int, eager: bool
) -> dict[str, torch.Tensor]:
    """ModernBERT adds its window only to a plain padding mask, so any other needs it ready-made."""
    local = {}
    for name, mask in batch.items():
        if name.startswith("mask") and (eager or mask.dim() == 4):
            place = torch.arange(mask.shape[-1], device=mask.device)
            distance = (place[:, None] - place).abs()
            whole = mask if mask.dim() == 4 else mask[:, None, None]
            # A padding cell sees itself, since a row with nothing to see would be NaN.
            local[name.replace("mask", "mask_local")] = whole & (distance <= window) | (
                distance == 0
            )
    return local


def trainer(
    make: Make,
    data: Data,
    backend: Backend,
    *,
    layout: Layout = layouts.pad,
    attention: str = "sdpa",
    compiled: bool = False,
    tuned: bool = True,
    remark: str = "",
) -> Runner:
    """Unless it is `tuned`, it runs in fp32 with PyTorch's default AdamW."""
    model, flash = make().to(backend.device).eval(), attention == FLASH
    if flash:
        layout = partial(layouts.flat, round_tokens=backend.round_tokens)
    for part in model.children():
        if isinstance(part, PreTrainedModel):
            part.set_attn_implementation(attention)

    def on_device(sample: Sample) -> dict[str, torch.Tensor]:
        batch = backend.put(sample.laid_out(layout))
        if window := getattr(model, "window", None):
            batch |= _local_masks(batch, window, attention == "eager")
        for name, mask in batch.items():
            if attention == "eager" and name.startswith("mask"):  # It adds the mask to the scores.
                whole = mask if mask.dim() == 4 else mask[:, None, None]
                batch[name] = whole.to(backend.dtype).log()
        return batch

    with autocast(backend, flash):  # Flash attention has no fp32 form.
        loss = model(on_device(data.checked))
    evidence = [loss.detach(), *torch.autograd.grad(loss, model.get_parameter(model.watched))]
    model.train()
    if compiled:
        _compile(model, backend, graphs=flash)
    optimizer, batches = adamw(model, tuned), [on_device(sample) for sample in data.timed]

    def work() -> None:
        for batch in batches:
            if compiled and flash:
                torch.compiler.cudagraph_mark_step_begin()
            with autocast(backend, tuned):
                loss = model(batch)
            loss.backward()
            update(optimizer)

    for _ in range(2 if compiled and flash else 0):  # A graph is recorded on a shape's second call.
        work()
    tokens = data.tokens or sum(sample.sequences.tokens for sample in data.timed)
    rounding = _HALF_PRECISION_ERROR if flash else 0
    return Runner(work, tokens, evidence, lambda: remark, tolerance=rounding)


def like_lengths(lengths: np.ndarray, size: int, count: int) -> list[np.ndarray]:
    """`count` batches, spread over those that sorting by length makes, as `group_by_length` does."""
    batches = np.argsort(lengths).reshape(-1, size)
    return [batches[(2 * n + 1) * len(batches) // (2 * count)] for n in range(count)]
