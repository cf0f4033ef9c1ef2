"""Checks a run's fast path against the plain one before it trains. No weight changes.

The fast path is the Triton or Numba kernels, bf16 and CUDA graphs, as far as the run uses them. The
plain one is the PyTorch implementation of every op, launched eagerly in fp32.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch import Tensor

from sentiwsp_kernels import form_for

from ..errors import UserError, first_line, ran_out_of_memory
from ..mining.search import has_faiss
from ..phases.sentence import SentencePhase
from ..phases.word import WordPhase
from ..runtime.backend import Backend
from ..runtime.graphs import shapes
from ..runtime.loop import Loop
from ..runtime.optimizer import ApexAdamW
from . import mining, ops
from .compare import op_tolerance, relative_error

# The part that is named, and the flag that turns it off.
GRAPHS = "CUDA graph replay", "--no-cuda-graphs"
KERNELS = {
    "triton": ("the Triton kernels", "--kernels reference"),
    "numba": ("the Numba kernels", "--kernels reference"),
}
PRECISION = "bf16", "--precision fp32"
APEX = "apex's FusedAdam", "--optimizer adamw"
FAISS = "FAISS", "--search torch"
Part = tuple[str, str]

_SAME = 1e-2  # Between two computations in fp32, or two launches of the same kernels.
# bf16 usually moves a gradient by a few percent, so past this the limit is three times what it
# costs the PyTorch implementations. In an unlucky batch of the sentence phase, that is tens of percent for a
# pre-trained BERT. Such a batch could hide a fault, so others are tried.
_USUAL_IN_BF16, _UNLUCKY, _TRIES = 5e-2, 0.3, 4
_NEVER = 0.75  # A missing gradient has an error of 1, and a negated one of 2.


def _refusal(part: Part, finding: str) -> UserError:
    return UserError(
        f"The check before training failed in {part[0]}: {finding}. Nothing was trained. Pass "
        f"{part[1]} to train without that part, and send us the file that `make gpu-check` writes."
    )


@contextmanager
def _blaming(part: Part | None) -> Iterator[None]:
    """A kernel that does not build, or a capture that fails, gets the same advice as a mismatch."""
    try:
        yield
    except Exception as error:
        if part is None or isinstance(error, UserError) or ran_out_of_memory(error):
            raise
        raise _refusal(part, f"it raised {first_line(error)!r}") from error


@dataclass
class _Result:
    loss: Tensor
    gradients: dict[str, Tensor]

    def error(self, expected: _Result) -> tuple[float, str]:
        """The largest relative error, and where it is.

        Some gradients nearly cancel, so a small one is measured against the median of them all.
        """
        sizes = torch.stack([each.norm() for each in expected.gradients.values()])
        gaps = torch.stack([(self.gradients[n] - g).norm() for n, g in expected.gradients.items()])
        errors = gaps / sizes.maximum(sizes[sizes > 0].median().nan_to_num(1.0))
        in_loss = (self.loss - expected.loss).abs() / expected.loss.abs().clamp_min(1)
        errors = torch.cat([in_loss[None], errors]).nan_to_num(torch.inf, torch.inf)
        names = ["the loss", *(f"the gradient of {name}" for name in self.gradients)]
        return float(errors.max()), names[int(errors.argmax())]


class _Steps:
    """Takes steps with no update. A step may run a collective, so all ranks decide together."""

    def __init__(self, loop: Loop) -> None:
        self._phase, self._grads = loop.phase, loop.optimizer.grads
        self._backend = loop.phase.backend
        self._kernels = KERNELS.get(form_for(self._backend.device))
        self._shards = loop.optimizer.shards

    def _take(self, step: int) -> _Result:
        loss = self._phase.train(self._phase.comparable_batch(step))[0]
        weights = self._phase.model.named_parameters()
        result = _Result(loss, {name: w.grad.clone() for name, w in weights if w.grad is not None})
        self._grads.zero_()
        return result

    def _eager(self, step: int) -> _Result:
        with self._phase.running_on(replace(self._backend, graphs=False)), _blaming(self._kernels):
            return self._take(step)

    def _plain(self, step: int, dtype: torch.dtype) -> _Result:
        """Takes the plain step in quarters, so that it needs no more memory than the fast one."""
        sequences = max((len(each["first"]) for each in self._phase.batch(step).passes), default=1)
        plain = replace(
            self._backend, dtype=dtype, graphs=False, micro_batch_size=-(-sequences // 4)
        )
        with (
            self._phase.running_on(plain),
            mock.patch.dict(os.environ, SENTIWSP_KERNELS="reference"),
        ):
            return self._take(step)

    def _two_of_one_shape(self) -> tuple[int, int]:
        """A graph that has frozen a value from its first batch is wrong only on another."""
        first_with: dict[object, int] = {}
        for step in range(min(self._phase.steps, 32)):
            key = tuple(shapes(each) for each in self._phase.batch(step).passes[:1])
            if key in first_with:
                return first_with[key], step
            first_with[key] = step
        return 0, 0

    def _anywhere(self, holds: bool) -> bool:
        return self._backend.ranks.any(holds)[0]

    def check_replay(self) -> None:
        # Ranks have shapes of their own, but must take the same steps.
        captured, replayed = self._backend.ranks.on_writer(self._two_of_one_shape)
        eager = self._eager(replayed)
        with _blaming(GRAPHS):
            self._take(captured)
            self._take(replayed)  # Captures any micro-batch whose shape is still new.
            error, where = self._take(replayed).error(eager)
        if self._anywhere(error > _SAME):
            raise _refusal(GRAPHS, f"{where} differs from an eager step's by {error:.1%}")
        if self._shards.ranks.size > 1:
            self._check_overlap(replayed)

    def _check_overlap(self, step: int) -> None:
        """A bucket that went to the other ranks too early would lack some of its gradients."""
        batch = self._phase.comparable_batch(step)
        self._phase.train(batch)
        expected = self._backend.ranks.sum(self._grads.clone())
        self._grads.zero_()
        with _blaming(GRAPHS), self._shards.overlapping(len(batch.passes)):
            self._phase.train(batch)
        self._shards.sum_gradients()
        # A shard that no gradient reaches is zero on both sides, and has no relative error.
        owned = [own for own in self._shards.own if self._grads[own].any() or expected[own].any()]
        sides = [[flat[own] for own in owned] for flat in (self._grads, expected)]
        error = relative_error(*sides) if owned else 0.0
        self._grads.zero_()
        if self._anywhere(not error <= _SAME):
            raise _refusal(GRAPHS, f"the gradients' sum over the ranks differs by {error:.1%}")

    def check_eager(self) -> float:
        """Returns the error that was accepted."""
        dtype, tried = self._backend.dtype, []
        for step in range(min(self._phase.steps, _TRIES)):
            exact = self._plain(step, torch.float32)
            error, where = self._eager(step).error(exact)
            allowed, rounding = _SAME if dtype == torch.float32 else _USUAL_IN_BF16, 0.0
            if dtype != torch.float32 and self._anywhere(error > allowed):
                rounding = self._plain(step, dtype).error(exact)[0]
                allowed = min(max(allowed, 3 * rounding), _NEVER)
            if not self._anywhere(error > min(allowed, _UNLUCKY)):
                return error
            tried.append((rounding, error, allowed, where))
        rounding, error, allowed, where = min(tried)  # The batch that rounding disturbs least.
        if not self._anywhere(error > allowed):
            return error
        part = self._kernels if self._kernels and rounding <= _NEVER else PRECISION
        raise _refusal(part, f"{where} differs from plain fp32 PyTorch by {error:.1%}")


def _require(part: Part, what: str, error: float, allowed: float) -> None:
    if not error <= allowed:
        raise _refusal(part, f"{what} has an error of {error:.1e}, and {allowed:.0e} is allowed")


def _check_the_rest(loop: Loop) -> None:
    """What comparing gradients leaves out: the update, the sampler and the search."""
    backend, kind = loop.phase.backend, type(loop.optimizer)
    kernels = KERNELS.get(form_for(backend.device))
    updates = []
    if updater := APEX if kind is ApexAdamW else kernels:
        updates.append((updater, replace(backend, graphs=False)))
    if backend.graphs:
        updates.append((GRAPHS, backend))
    for part, each in updates:
        with _blaming(part):
            _require(part, "the update", ops.update_error(each, kind), _SAME)
    if kernels and isinstance(loop.phase, WordPhase):
        with _blaming(kernels):
            _require(
                kernels, "the sampler", ops.sampler_error(backend), op_tolerance(backend.dtype)
            )
    phase = loop.phase
    mines = isinstance(phase, SentencePhase) and phase.windows and phase.settings.search != "torch"
    if mines and has_faiss(backend.device):
        with _blaming(FAISS):
            error = mining.search_error("faiss", None, backend.device)
            _require(FAISS, "the search", error, mining.TOLERANCE)


def is_plain(backend: Backend) -> bool:
    """Whether a step would only be compared with itself."""
    return (
        backend.dtype == torch.float32
        and not backend.graphs
        and form_for(backend.device) == "reference"
    )


def check_run(loop: Loop) -> str:
    """Says what it found, or raises with the part that disagrees and the flag that turns it off."""
    backend, steps = loop.phase.backend, _Steps(loop)
    found = "steps take the plain path already"
    if not is_plain(backend):
        found = f"a step's loss and gradients are within {steps.check_eager():.1e} of plain fp32"
    if backend.graphs:
        steps.check_replay()
        found += ", and a replayed graph matches eager launches"
    _check_the_rest(loop)
    if backend.device.type == "cuda":  # The run's own peak is the one to report.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(backend.device)
    return found
