"""Where a refresh runs: a side stream on a GPU, or the caller's own time on a CPU."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .operations import TorchOperations


class InlineStream:
    def __init__(self) -> None:
        self._busy = self._waited = 0.0

    def follow_training(self) -> None:
        """What is queued from now on comes after all that training has queued."""

    @contextmanager
    def working(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._busy += time.perf_counter() - began

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """Training waits for the block, and for all of the stream's work, which is then complete."""
        began = time.perf_counter()
        yield
        self._waited = time.perf_counter() - began

    def times(self) -> tuple[float, float]:
        """Seconds of work and of waiting since the last call."""
        busy, self._busy = self._busy, 0.0
        return busy, self._waited


class SideStream(InlineStream):
    def __init__(self, device: torch.device, operations: TorchOperations) -> None:
        super().__init__()
        self._device, self._operations = device, operations
        self.stream = torch.cuda.Stream(device)
        self._spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def _now(self) -> torch.cuda.Event:
        return torch.cuda.current_stream(self._device).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def follow_training(self) -> None:
        self._operations.hand_over(torch.cuda.current_stream(self._device), self.stream)

    @contextmanager
    def working(self) -> Iterator[None]:
        with torch.cuda.device(self._device), torch.cuda.stream(self.stream):
            began = self._now()
            yield
            self._spans.append((began, self._now()))

    @contextmanager
    def awaited(self) -> Iterator[None]:
        began = self._now()
        yield
        self._operations.hand_over(self.stream, torch.cuda.current_stream(self._device))
        ended = self._now()
        ended.synchronize()  # The host is about to read the mined ids.
        self._waited = began.elapsed_time(ended) / 1e3
        self._busy = sum(a.elapsed_time(b) for a, b in self._spans) / 1e3
        self._spans.clear()
