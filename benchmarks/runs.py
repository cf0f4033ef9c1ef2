"""Training runs that are named after all that decides them, so that none is made twice."""

from __future__ import annotations

import json
import shutil
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scipy import stats

from engine.atomic import write_json
from engine.checksums import digest
from engine.config.arguments import parse
from engine.config.spec import flag
from engine.training import quiet, train

from .shuffled import ShuffledSettings


def interval(values: list[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its 95% interval."""
    if (freedom := len(values) - 1) == 0:
        return values[0], None
    return statistics.mean(values), float(stats.t.ppf(0.975, freedom) * stats.sem(values))


def shown(values: list[float], sign: str = "") -> str:
    mean, margin = interval(values)
    return f"{mean:{sign}.1f}" + ("" if margin is None else f" ± {margin:.1f}")


def gains(scores: dict[str, list[float]], baseline: dict[str, list[float]]) -> list[float]:
    """For each seed, the gain over the baseline with that seed, averaged over the tasks."""
    by_task = [[a - b for a, b in zip(scores[t], baseline[t], strict=True)] for t in scores]
    return [statistics.mean(seed) for seed in zip(*by_task, strict=True)]


def name_for(*deciding: object) -> str:
    return digest(deciding)[:12]


class Runs:
    def __init__(self, options: Namespace) -> None:
        self.folder: Path = options.output
        self.folder.mkdir(parents=True, exist_ok=True)
        self.seconds = 0.0
        given = {name: getattr(options, name) for name in ("config", "device")}
        self._shared = [f"{flag(name)}={value}" for name, value in given.items() if value]
        preset = options.preset or (None if options.model else "tiny")
        self.preset = [f"--preset={preset}"] if preset else []
        self.start = [f"--model={options.model}"] if options.model else []

    def once(self, name: str, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """What `work` returns, and its time. That is added to `seconds` if it was stored, too."""
        record = self.folder / f"{name}.json"
        if not record.is_file():
            began = time.perf_counter()
            write_json(record, work() | {"whole_seconds": time.perf_counter() - began})
        result: dict[str, Any] = json.loads(record.read_bytes())
        self.seconds += result["whole_seconds"]
        return result

    def train(
        self, flags: list[str], *content: str, shuffled: bool = False, keep: bool = True
    ) -> tuple[Path, dict[str, Any]]:
        """The run's model, which stays only if it is to be kept, and its summary."""
        (settings,) = parse([*self._shared, *flags])
        name = f"{settings.phase}-{name_for(settings.in_force(), content, shuffled)}"
        folder = self.folder / name

        def work() -> dict[str, Any]:
            request = ShuffledSettings.like(settings) if shuffled else settings
            summary = train([request.changed(output=str(folder))], quiet)
            shutil.rmtree(folder / "checkpoints" if keep else folder)
            return summary

        return folder / "model", self.once(name, work)

    def pretrain(
        self, phases: dict[str, list[str]], *content: str, shuffled: bool = False
    ) -> list[str]:
        """Runs each phase with its flags. Returns the flag that names the last one's model."""
        start = self.start
        for phase, flags in phases.items():
            given = [f"--phase={phase}", *self.preset, *start, *flags]
            start = [f"--model={self.train(given, *content, shuffled=shuffled)[0]}"]
        return start

    def finetune(self, start: list[str], data: list[str], seed: int) -> dict[str, Any]:
        flags = [
            "--phase=finetune",
            *self.preset,
            *start,
            *data,
            f"--seed={seed}",
            "--no-comparison",
        ]
        return self.train(flags, keep=False)[1]
