"""Names the parts of a step, for Nsight Systems and for `--profile`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

MARKS = ("data", "forward", "backward", "optimizer", "refresh", "evaluation")
_STEPS = 10


@contextmanager
def mark(name: str) -> Iterator[None]:
    with ExitStack() as stack:
        if torch.cuda.is_initialized():
            stack.enter_context(torch.cuda.nvtx.range(name))
        if torch.autograd._profiler_enabled():
            stack.enter_context(record_function(name))
        yield


class Profile:
    """Traces ten steps from `first`, or from as near to it as the run allows."""

    def __init__(
        self, path: Path, first: int, steps: range, on_gpu: bool, say: Callable[[str], None]
    ) -> None:
        first = max(min(first, steps.stop - _STEPS), steps.start)
        self._steps = range(first, min(first + _STEPS, steps.stop))
        self._path, self._on_gpu, self._say = path, on_gpu, say
        self._profiler = profile(
            activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * on_gpu
        )

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step == self._steps.start:
            self._profiler.start()
        yield
        if step == self._steps.stop - 1:
            self._profiler.stop()
            self._profiler.export_chrome_trace(str(self._path))
            self._report()

    def _report(self) -> None:
        events = self._profiler.key_averages()
        parts: dict[str, float] = {}
        for event in (e for e in events if e.key in MARKS):
            spent = max(event.device_time_total, event.cpu_time_total)
            parts[event.key] = max(parts.get(event.key, 0), spent)
        own = {
            event.key: event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
            for event in events
            if event.key not in MARKS
        }
        self._say(
            f"profile of steps {self._steps.start + 1} to {self._steps.stop}, traced in {self._path}"
        )
        for title, times in (("part", parts), ("operation", own)):
            self._say(f"  {title:<52}{'ms a step':>10}{'share':>7}")
            for name in sorted(times, key=times.__getitem__, reverse=True)[:12]:
                share = times[name] / (sum(times.values()) or 1)
                self._say(
                    f"  {name[:50]:<52}{times[name] / 1e3 / len(self._steps):>10.2f}{share:>7.1%}"
                )
