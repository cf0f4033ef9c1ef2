"""Runs a function of a batch, on a GPU by replaying one CUDA graph for each shape.

The first batch of a shape runs eagerly, which is real work and also the warm-up that compiles its
kernels. Capture follows and executes nothing, so it changes no weight and no gradient. Ranks meet
shapes at different steps, so a function given here must run no collective.

The graphs of `forward` share one memory pool, and those of `run` another. That is safe because each
result is copied out at once, and no other `forward` comes between a pass and its backward pass.
"""

from __future__ import annotations

import gc
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data.ragged import Arrays
from .backend import Backend
from .nvtx import nvtx_range

Function = Callable[[dict[str, Tensor]], Tensor]
Backward = Callable[[Tensor], None]


@dataclass
class _Captured:
    inputs: dict[str, Tensor]
    output: Tensor
    forward: torch.cuda.CUDAGraph
    upstream: Tensor | None = None
    backward: torch.cuda.CUDAGraph | None = None


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing a dead graph or a pinned buffer during a capture makes that capture fail."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def shapes(arrays: Arrays) -> Hashable:
    """Batches for which this is equal share a graph."""
    return tuple((name, values.shape) for name, values in arrays.items())


class Graphs:
    """Use one for each stream."""

    captures = 0  # By all instances, so that a profile can wait for the shapes to settle.

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._captured: dict[Hashable, _Captured] = {}
        self._pools = [torch.cuda.graph_pool_handle() for _ in range(2 if backend.graphs else 0)]

    def __len__(self) -> int:
        return len(self._captured)

    def _capture(self, work: Callable[[], Any], learning: bool) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph, pool = torch.cuda.CUDAGraph(), self._pools[learning]
        # NCCL's watchdog thread polls events, which a global capture would take for an error.
        capturing = torch.cuda.graph(graph, pool, torch.cuda.current_stream(), "thread_local")
        with _collector_paused(), capturing:
            result = work()
        Graphs.captures += 1
        return graph, result

    def _replay(self, captured: _Captured, arrays: Arrays) -> Tensor:
        for name, values in arrays.items():
            captured.inputs[name].copy_(self._backend.staged(values), non_blocking=True)
        captured.forward.replay()
        return captured.output.clone()

    @staticmethod
    def _key(function: Function, arrays: Arrays, learning: bool) -> Hashable:
        # A method's object owns these graphs. Holding it would keep both alive in a cycle.
        held = weakref.WeakMethod(function) if inspect.ismethod(function) else function
        return held, learning, shapes(arrays)

    @torch.no_grad()
    def run(self, function: Function, arrays: Arrays) -> Tensor:
        key = self._key(function, arrays, False)
        if key in self._captured:
            return self._replay(self._captured[key], arrays)
        inputs = self._backend.put(arrays)
        result = function(inputs)
        if self._backend.graphs:
            graph, output = self._capture(lambda: function(inputs), learning=False)
            self._captured[key] = _Captured(inputs, output, graph)
        return result

    def forward(self, function: Function, arrays: Arrays) -> tuple[Tensor, Backward]:
        """The result, and a call that takes its gradient and adds to the weights' gradients."""
        key = self._key(function, arrays, True)
        captured = self._captured.get(key)
        with nvtx_range("forward"):
            inputs = captured.inputs if captured else self._backend.put(arrays)
            result = self._replay(captured, arrays) if captured else function(inputs)

        def backward(upstream: Tensor) -> None:
            with nvtx_range("backward"):
                if captured and captured.backward and captured.upstream is not None:
                    captured.upstream.copy_(upstream)
                    captured.backward.replay()
                    return
                result.backward(upstream)
            if self._backend.graphs:
                slot = torch.empty_like(result)
                first, output = self._capture(lambda: function(inputs), learning=True)
                second, _ = self._capture(lambda: output.backward(slot), learning=True)
                self._captured[key] = _Captured(inputs, output.detach(), first, slot, second)

        return result.detach(), backward
