"""The one training loop. It reads from the device only to log and to save."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..models.encoder import Encoder
from ..progress import steps_bar
from . import checkpoints
from .nvtx import nvtx_range
from .optimizer import ApexAdamW, FlatAdamW
from .phase import Phase, Step
from .profiling import Profile
from .tracking import Metrics, Tracker

_SAVE_EVERY = 60  # Seconds at least; longer where saving would take over a fiftieth of the time.


def _deadly_by_default() -> list[int]:
    """A closed terminal sends SIGHUP, and schedulers send the others before a job's time is up.

    One that is ignored, as under `nohup`, or that the caller handles, is left alone.
    """
    names = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
    known = [getattr(signal, name) for name in names if hasattr(signal, name)]
    return [number for number in known if signal.getsignal(number) == signal.SIG_DFL]


@contextmanager
def _signals() -> Iterator[list[int]]:
    """Collects requests to stop, so the step can end and be saved. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, *_deadly_by_default()):
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield received


def _stopped(received: list[int]) -> SystemExit:
    """A rank that got no signal itself stops with the others."""
    return SystemExit(128 + (received[0] if received else signal.SIGTERM))


class Loop:
    def __init__(self, phase: Phase) -> None:
        self.phase, self._ranks = phase, phase.backend.ranks
        kind = ApexAdamW if phase.settings.training.optimizer == "apex" else FlatAdamW
        encoders = [part for part in phase.model.modules() if isinstance(part, Encoder)]
        self.optimizer = kind(phase.copies, phase.backend, phase.source.family.adam_eps, encoders)
        self._folder = Path(phase.settings.run.output, "checkpoints")
        self._unread: list[Tensor] = []
        self._window: dict[str, float] = {}  # Sums since the last log line.
        self._totals = {"tokens": 0.0, "seconds": 0.0}
        self._clock = time.perf_counter()

    def _add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._window[name] = self._window.get(name, 0) + amount

    def update(self, batch: Step, step: int) -> tuple[Tensor, Tensor]:
        """Trains on `batch`. Returns the phase's sums and the gradient's norm."""
        with self.optimizer.collecting(len(batch.passes)):
            sums = self.phase.train(batch)
        with nvtx_range("optimizer"):
            return sums, self.optimizer.step(self.phase.lr(step), step + 1)

    def step(self, step: int) -> Metrics:
        """One update. Returns what the phase wants logged with it."""
        phase = self.phase
        extra = phase.before(step)
        with nvtx_range("data"):
            began = time.perf_counter()
            batch = phase.batch(step)
            self._add(steps=1, tokens=batch.tokens, data=time.perf_counter() - began)
        sums, norm = self.update(batch, step)
        self._unread.append(torch.cat([sums, norm[None] / self._ranks.size]))
        return extra | phase.after(step)

    def _read(self, done: int) -> None:
        if self._unread:
            rows = self._ranks.sum(torch.stack(self._unread)).tolist()
            self._unread.clear()
            for number, row in enumerate(rows, done - len(rows) + 1):
                if not all(map(math.isfinite, row)):
                    raise UserError(
                        f"The loss or its gradient is not finite at step {number}, so training has "
                        f"stopped. Any checkpoint in {self._folder} is from before it. Lower --lr."
                    )
                self._add(**dict(zip((*self.phase.sums, "grad_norm"), row, strict=True)))
        now = time.perf_counter()
        self._add(seconds=now - self._clock)
        self._clock = now

    def _metrics(self, done: int) -> Metrics:
        self._read(done)
        window, self._window = self._window, {}
        self._totals = {name: total + window[name] for name, total in self._totals.items()}
        means = {name: window[name] / window["steps"] for name in self.phase.sums}
        return self.phase.metrics(means) | {
            "lr": self.phase.lr(done - 1),
            "grad_norm": window["grad_norm"] / window["steps"],
            "tokens_per_s": window["tokens"] / window["seconds"],
            "memory_gib": self.phase.backend.peak_memory() / 2**30,
            "data_wait": window["data"] / window["seconds"],
        }

    def _save(self, done: int) -> None:
        self._read(done)  # Raises if any update so far was not finite.
        facts = {"window": self._window, "totals": self._totals}
        with self.optimizer.state() as state:
            tensors = state | self.phase.state()
            self._ranks.on_writer(lambda: checkpoints.save(self._folder, done, tensors, facts))

    def _resume(self, finished_at: int | None) -> int:
        path = self._ranks.on_writer(lambda: checkpoints.newest(self._folder, self.phase.say))
        if path is None:
            if finished_at:
                self.phase.say("warning: its checkpoints are gone, so it trains from the start")
            return 0
        if (step := checkpoints.step_of(path)) > self.phase.steps:
            raise UserError(f"The run has got to step {step:,} already. Raise --epochs or --steps.")
        from_the_end = step == finished_at
        with self.optimizer.state() as state:
            own = self.phase.state_to_carry_on() if from_the_end else self.phase.state()
            facts = checkpoints.load(path, state | own)
        self.phase.copies.refresh()
        self._window, self._totals = facts["window"], facts["totals"]
        self.phase.say(f"resuming from step {facts['step']} ({path})")
        return int(facts["step"])

    def _run_trials(self, received: list[int]) -> None:
        """The last step has been saved by now, so a stop loses only the trials."""
        phase = self.phase
        for name in phase.trials():
            phase.say(f"{name}, {phase.steps:,} steps")
            self.optimizer.forget()
            norms = torch.zeros((), device=phase.backend.device)
            with steps_bar(name, phase.steps) if self._ranks.writes else nullcontext() as bar:
                for step in range(phase.steps):
                    norms += self.update(phase.batch(step), step)[1]
                    if bar is not None:
                        bar.update()
                    if self._ranks.any(bool(received))[0]:
                        raise _stopped(received)
            if not norms.isfinite():
                raise UserError(f"The gradient is not finite in {name}. Lower --lr.")

    def run(self, finished_at: int | None = None) -> dict[str, Any]:
        """Trains to the last step, from the newest checkpoint. Returns figures for the summary.

        `finished_at` is the earlier length of a run that carries on. Its lr follows the new length.
        """
        phase, settings, ranks = self.phase, self.phase.settings, self._ranks
        steps = range(self._resume(finished_at), phase.steps)
        log_every = settings.logs.log_every or min(max(phase.steps // 50, 1), 100)
        profile = None
        if settings.logs.profile and ranks.writes:
            trace = Path(settings.run.output, "trace.json")
            profile = Profile(trace, phase.profile_from, steps, phase.backend.on_gpu, phase.say)
        tracking = (
            closing(Tracker(settings, steps.start, phase.steps, phase.say))
            if ranks.writes
            else nullcontext()
        )
        with tracking as tracker, _signals() as received:
            self._clock = time.perf_counter()
            save_at = self._clock + _SAVE_EVERY
            for step in steps:
                with profile.step(step) if profile else nullcontext():
                    extra = self.step(step)
                done = step + 1
                if tracker:
                    tracker.advance()
                if extra or done % log_every == 0 or done == phase.steps:
                    metrics = self._metrics(done) | extra
                    if tracker:
                        tracker.log(done, metrics)
                began = time.perf_counter()
                due = (
                    done % settings.logs.save_every == 0
                    if settings.logs.save_every
                    else began > save_at
                )
                stop, due = ranks.any(bool(received), due and ranks.writes)
                if stop or due or done == phase.steps:
                    self._save(done)
                    save_at = began + max(_SAVE_EVERY, 50 * (time.perf_counter() - began))
                if stop:
                    phase.say(f"stopped and saved at step {done}")
                    raise _stopped(received)
            self._run_trials(received)
        tokens, seconds = self._totals["tokens"], self._totals["seconds"]
        return {
            "steps": phase.steps,
            "tokens": int(tokens),
            "seconds": seconds,
            "tokens_per_s": tokens / seconds,
        }
