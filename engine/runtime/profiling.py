"""`--profile`: traces ten steps, and prints where their time went."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from .graphs import Graphs
from .nvtx import RANGES

_STEPS = 10


class Profile:
    """Traces the first ten steps in a row, from `first` on, that capture no CUDA graph.

    A capture takes as long as many steps. If the run ends too soon, its last steps are traced.
    """

    def __init__(
        self, path: Path, first: int, steps: range, on_gpu: bool, say: Callable[[str], None]
    ) -> None:
        self._stop, self._latest = steps.stop, max(steps.stop - _STEPS, steps.start)
        self._first = max(min(first, self._latest), steps.start)
        self._path, self._on_gpu, self._say = path, on_gpu, say

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        traced = range(self._first, min(self._first + _STEPS, self._stop))
        if step == traced.start:
            on_device = [ProfilerActivity.CUDA] if self._on_gpu else []
            self._profiler = profile(activities=[ProfilerActivity.CPU, *on_device])
            self._captures_before = Graphs.captures
            self._profiler.start()
        yield
        if step not in traced:
            return
        captures = Graphs.captures - self._captures_before
        if captures and step < self._latest:
            self._profiler.stop()
            self._first = step + 1
        elif step == traced[-1]:
            self._profiler.stop()
            self._profiler.export_chrome_trace(str(self._path))
            self._report(traced, captures)

    def _report(self, traced: range, captures: int) -> None:
        events = self._profiler.key_averages()
        parts: dict[str, float] = {}
        for event in (e for e in events if e.key in RANGES):
            spent = max(event.device_time_total, event.cpu_time_total)
            parts[event.key] = max(parts.get(event.key, 0), spent)
        own = {
            event.key: event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
            for event in events
            if event.key not in RANGES
        }
        self._say(f"profile of steps {traced.start + 1} to {traced.stop}, traced in {self._path}")
        if captures:
            self._say(
                f"  the run is too short for its shapes to settle: {captures} graph captures are included"
            )
        for title, times in (("part", parts), ("operation", own)):
            self._say(f"  {title:<52}{'ms a step':>10}{'share':>7}")
            for name in sorted(times, key=times.__getitem__, reverse=True)[:12]:
                share = times[name] / (sum(times.values()) or 1)
                self._say(f"  {name[:50]:<52}{times[name] / 1e3 / len(traced):>10.2f}{share:>7.1%}")
