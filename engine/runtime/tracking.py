"""Where a run's figures go: the terminal, `metrics.jsonl`, and TensorBoard or W&B if asked."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..atomic import write_text
from ..config.settings import Settings
from ..errors import UserError, discard_output, first_line
from ..progress import steps_bar
from .run_folder import EVENTS_SUFFIX, RunFolder

Metrics = dict[str, float]
_UNPRINTED = ("step", "grad_norm", "data_wait", "lr")


def say(text: str) -> None:
    try:
        tqdm.write(text)
        sys.stdout.flush()
    except OSError:  # The terminal or the pipe has closed. The run must still get to its next save.
        discard_output()


def check_trackers(settings: Settings) -> None:
    for name in settings.logs.report_to or ():
        if find_spec(name) is None:
            raise UserError(f"--report-to {name} needs that package. Run: pip install {name}")


def read_metrics(folder: Path) -> list[Metrics]:
    """A line that a crash cut short, or that is damaged, is left out."""
    path, metrics = folder / "metrics.jsonl", []
    for line in path.read_bytes().split(b"\n")[:-1] if path.is_file() else []:
        with suppress(ValueError, TypeError, AttributeError):
            values = json.loads(line)
            if "step" in values and all(isinstance(v, int | float) for v in values.values()):
                metrics.append(values)
    return metrics


class Tracker:
    """Carries on from `start`: what an earlier attempt logged after that step is dropped."""

    def __init__(
        self, settings: Settings, start: int, steps: int, say: Callable[[str], None]
    ) -> None:
        folder, self._steps, self._say = Path(settings.run.output), steps, say
        kept = [line for line in read_metrics(folder) if line["step"] <= start]
        write_text(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        self._path = folder / "metrics.jsonl"
        self._sinks: list[Callable[[Metrics, int], object]] = []
        self._closers: list[Callable[[], object]] = []
        if "tensorboard" in (settings.logs.report_to or ()):
            self._add_tensorboard(folder, start)
        if "wandb" in (settings.logs.report_to or ()):
            self._add_wandb(folder, start, settings.in_force())
        self._bar = steps_bar(settings.phase, steps, start)
        self._start, self._began = start, time.perf_counter()

    def _add_tensorboard(self, folder: Path, start: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(
            str(folder / "tensorboard"), purge_step=start + 1, filename_suffix=EVENTS_SUFFIX
        )

        def write(metrics: Metrics, step: int) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

        self._sinks.append(write)
        self._closers.append(writer.close)

    def _add_wandb(self, folder: Path, start: int, config: dict[str, Any]) -> None:
        import wandb

        record = RunFolder(str(folder))
        earlier = record.stored().get("wandb_id")
        if earlier is None and start:  # The first release left the id in the name of W&B's folder.
            earlier = max(
                (path.name for path in folder.glob("wandb/*run-*-*")), default=""
            ).rpartition("-")[2]
        resumed = {"id": earlier, "resume": "allow", "allow_val_change": True} if earlier else {}
        try:
            run = wandb.init(
                dir=folder, name=str(folder), config=config, job_type=config["phase"], **resumed
            )
        except wandb.Error as error:
            raise UserError(
                f"W&B did not start: {first_line(error)} Log in, or set WANDB_MODE=offline."
            ) from None
        record.remember(wandb_id=run.id)
        self._sinks.append(run.log)
        self._closers.append(run.finish)

    def advance(self) -> None:
        self._bar.update()

    def log(self, step: int, metrics: Metrics) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step} | metrics) + "\n")
        for sink in self._sinks:
            sink(metrics, step)
        left = (time.perf_counter() - self._began) / (step - self._start) * (self._steps - step)
        shown = (
            f"{n} {v:,.0f}" if abs(v) >= 1000 else f"{n} {v:.4g}"
            for n, v in metrics.items()
            if n not in _UNPRINTED
        )
        self._say(
            f"step {step}/{self._steps}  {'  '.join(shown)}  left {tqdm.format_interval(left)}"
        )

    def close(self) -> None:
        self._bar.close()
        for close in self._closers:
            close()
