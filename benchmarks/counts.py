"""What can be counted of the GPU path without a GPU: launches, bytes moved and occupancy.

None of it is a time. A PyTorch operator counts as one launch, though a sort takes several.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import torch

import sentiwsp_kernels as ops
from engine.errors import UserError
from engine.runtime.backend import Backend
from engine.runtime.loop import Loop
from sentiwsp_kernels import _backend

from . import builds, ours
from .on_meta import Launch, TritonOnMeta, Work
from .tables import Rows


class Count(NamedTuple):
    what: str
    value: str
    target: str = ""


def _loop(options: Namespace, *flags: str) -> Any:
    text = [f"--data={options.data}"] if options.data else []
    start = "--from-scratch", f"--preset={options.preset or 'base'}"
    return Loop(
        ours.phase_of([*flags, *start, *text], Backend(torch.device("meta"), torch.bfloat16))
    )


def _word_step(options: Namespace, name: str, *flags: str) -> Iterator[Count]:
    loop = _loop(options, "--phase=word", "--batch-size=128", *flags)
    step = loop.phase.batch(0)
    batch = loop.phase.backend.put(step.passes[0])

    def take(architecture: int) -> tuple[list[Work], list[Launch]]:
        """The work of the two passes, and the kernels of the whole step."""
        upstream = torch.empty(len(loop.phase.sums), device="meta")
        with TritonOnMeta(architecture) as recorded:
            loop.phase.loss(batch).backward(upstream)
            passes = list(recorded.work)
            loop.optimizer.step(1e-4, 1)
        return passes, recorded.launches

    passes, _ = take(90)
    name = f"word step, 128 {name} ({len(batch['ids']):,} tokens)"
    yield Count(f"{name}: launches in its two passes", f"{len(passes):,}", "at most 550")
    moved = sum(work.moved for work in passes)
    yield Count("bytes that they move outside matrix products", f"{moved / 1e9:.2f} GB")
    for architecture in () if options.quick else builds.SHARED_MEMORY:
        built = [
            builds.build(each, architecture) for each in builds.distinct(take(architecture)[1])
        ]
        worst = min(built, key=lambda each: each["occupancy"])
        spilling = sum(each["spilled"] > 0 for each in built)
        yield Count(
            f"lowest occupancy of its {len(built)} builds for sm_{architecture}",
            f"{worst['occupancy']:.0%}, and {spilling or 'none'} spill",
            "25%, and none",
        )


def _outside_graphs(options: Namespace) -> Count:
    phase = _loop(options, "--phase=sentence", "--batch-size=64", "--steps=0").phase
    step, inside = phase.batch(0), list[int]()

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            before, result = len(recorded.work), function(*args)
            inside.append(len(recorded.work) - before)
            return (result[0], counted(result[1])) if isinstance(result, tuple) else result

        return call

    with TritonOnMeta() as recorded, ExitStack() as stack:
        for name in ("run", "forward"):
            method = counted(getattr(phase.graphs, name))
            stack.enter_context(mock.patch.object(phase.graphs, name, method))
        phase.train(step)
    outside = len(recorded.work) - sum(inside)
    return Count("sentence step: launches outside its graphs", str(outside), "0")


def _loss_launches() -> Iterator[Count]:
    def floats(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    def launches(loss: Callable[..., Any], *tensors: torch.Tensor, **options: Any) -> str:
        upstream = torch.empty((), device="meta")
        with TritonOnMeta() as recorded:
            leaves = [each for each in tensors if each.requires_grad]
            torch.autograd.grad(loss(*tensors, **options), leaves, upstream)
        return str(len(recorded.work))

    pairs, ids = (floats(1024, 768), floats(1024, 768)), torch.empty(1024, 8, device="meta").long()
    yield Count("info_nce, batch 1,024: launches", launches(ops.info_nce, *pairs), "at most 5")
    named = {"positive_ids": ids[:, 0].clone(), "negative_ids": ids[:, 1:].clone()}
    hard = launches(ops.info_nce, *pairs, floats(1024, 7, 768), **named)
    yield Count("with 7 negatives each, and their ids", hard, "at most 5")
    flags = torch.empty(4096, dtype=torch.bool, device="meta")
    detection = launches(
        ops.rtd_loss, floats(4096, 768), floats(1, 768), floats(1), flags, mask=flags
    )
    yield Count("rtd_loss with a masked mean: launches", detection, "at most 4")


def run(options: Namespace) -> list[Count]:
    if not _backend.HAS_TRITON or (_backend.INTERPRETED and not options.quick):
        raise UserError(
            "counts builds the GPU kernels. Install triton, and unset TRITON_INTERPRET."
        )
    return [
        *_word_step(options, "sentences"),
        *_word_step(options, "full blocks", "--pack", "--max-length=128"),
        _outside_graphs(options),
        *_loss_launches(),
    ]


def rows(counts: list[Any]) -> Rows:
    return [["counted without a GPU", "count", "target"], *map(list, counts)]
