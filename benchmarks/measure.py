"""Times the contenders of a case in turn, after checking that they compute the same thing.

Each one lives in a process of its own, so its peak memory is its own and its failure is only a line
in the table. Baselines get the allocator settings that `engine.train` makes.
"""

from __future__ import annotations

import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil
import torch

from engine.config.topics import Compute
from engine.errors import UserError, first_line, ran_out_of_memory
from engine.runtime.backend import Backend

ENGINE = "engine"
STOCK = "stock: "  # Best stock is the fastest contender whose name starts with this.
PADDED = f"{STOCK}padded"
_SHORTEST_ROUND, _LONG_ROUND = 0.2, 20  # Seconds. Shorter work repeats; longer work is timed once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.stock", "benchmarks.ours"])


@dataclass
class Runner:
    work: Callable[[], object]  # One round.
    units: float  # Tokens, texts or rows in a round.
    evidence: Sequence[Any] = ()  # Arrays that every contender must agree on.
    remark: Callable[[], str] = str
    warm: bool = False  # Whether making the evidence has already run a round.
    tolerance: float = 0  # For its evidence, if that has less precision than the case allows for.


Build = Callable[[Backend], Runner]


@dataclass
class Case:
    name: str
    unit: str
    contenders: dict[str, Build] = field(repr=False)  # The first is the one the rest are held to.
    flops: float = 0  # Of the matrix products that the engine needs for one unit.
    tolerance: float = 2e-3


def _own_memory() -> tuple[int, int]:
    """Resident bytes: private, and of files such as libraries."""
    held = psutil.Process().memory_info()
    return held.rss - (files := getattr(held, "shared", 0)), files


def _serve(pipe: Connection, build: Build, compute: Compute) -> None:
    try:
        backend = Backend.for_command(compute)
        if sys.platform == "linux" and not backend.on_gpu:
            import resource

            # An allocation then fails here, before the kernel picks some process to kill.
            limit = psutil.Process().memory_info().data + psutil.virtual_memory().available
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        before = _own_memory()[0]
        torch.manual_seed(0)
        runner = build(backend)

        def seconds(repeats: int) -> float:
            backend.synchronize()
            began = time.perf_counter()
            for _ in range(repeats):
                runner.work()
            backend.synchronize()
            return (time.perf_counter() - began) / repeats

        if not runner.warm:
            seconds(1)
        evidence = [torch.as_tensor(x).detach().float().cpu().numpy() for x in runner.evidence]
        torch.cuda.empty_cache()  # Contenders share the GPU, so one that waits holds no spare memory.
        pipe.send((evidence, runner.tolerance))
        repeats = 1
        while pipe.recv():
            if backend.on_gpu:
                seconds(1)  # Takes that memory again, outside the timing.
            while (taken := seconds(repeats)) * repeats < _SHORTEST_ROUND:
                repeats = math.ceil(1.5 * _SHORTEST_ROUND / taken)
            torch.cuda.empty_cache()
            pipe.send((runner.units / taken, taken))
        peak = backend.peak_memory() - (0 if backend.on_gpu else before + _own_memory()[1])
        pipe.send((max(peak, 0), runner.remark()))
    except EOFError:  # It was dropped.
        pass
    except Exception as error:
        pipe.send("out of memory" if ran_out_of_memory(error) else first_line(error))


class _Failed(Exception):
    pass


class _Contender:
    def __init__(self, build: Build, compute: Compute) -> None:
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs, build, compute))
        self._process.start()
        theirs.close()
        self.rates: list[float] = []
        self.slow = False

    def answer(self, another_round: bool | None = None) -> Any:
        try:
            if another_round is not None:
                self._pipe.send(another_round)
            answer = self._pipe.recv()
        except (EOFError, OSError):
            answer = "its process died"
        if isinstance(answer, str):
            self.close()
            raise _Failed(answer)
        return answer

    def close(self) -> None:
        self._pipe.close()
        self._process.join(2)
        self._process.kill()
        self._process.join()


def _difference(theirs: Sequence[Any], first: Sequence[Any]) -> float:
    errors = [
        np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) if a.shape == b.shape else math.inf
        for a, b in zip(theirs, first, strict=True)
    ]
    return float(np.max([0, *errors]))


def measure(case: Case, compute: Compute, rounds: int) -> dict[str, dict[str, Any]]:
    """For each contender, its median `rate` with `low` and `high`, or why it `failed`."""
    results: dict[str, dict[str, Any]] = {name: {} for name in case.contenders}
    live: dict[str, _Contender] = {}

    def ask(name: str, another_round: bool | None) -> Any:
        try:
            return live[name].answer(another_round)
        except _Failed as reason:
            results[name] = {"failed": str(reason)}
            del live[name]
            return None

    with ExitStack() as stack:
        first = None
        for name, build in case.contenders.items():
            live[name] = _Contender(build, compute)
            stack.callback(live[name].close)
            if (ready := ask(name, None)) is None:
                continue
            evidence, allowed = ready[0], max(ready[1], case.tolerance)
            first = evidence if first is None else first
            if not (error := _difference(evidence, first)) <= allowed:
                differs = f"its result differs by {error:.2g}, and {allowed:g} is allowed"
                if len(live) == 2:  # No baseline has agreed yet, so the engine may be at fault.
                    raise UserError(f"{case.name} was not timed against {name}: {differs}.")
                results[name] = {"failed": differs}
                live.pop(name).close()
        for _ in range(rounds):
            for name, contender in list(live.items()):
                if not contender.slow and (timed := ask(name, True)):
                    contender.rates.append(timed[0])
                    contender.slow = timed[1] > _LONG_ROUND
        for name, contender in list(live.items()):
            if closing := ask(name, False):
                rates = contender.rates
                results[name] = {
                    "rate": statistics.median(rates),
                    "low": min(rates),
                    "high": max(rates),
                    "rounds": len(rates),
                    "memory": closing[0],
                    "remark": closing[1],
                }
    return results
