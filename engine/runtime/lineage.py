"""The pre-training runs behind a model, as far as their folders still tell of them."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.topics import Start
from ..data.rules import RULES
from ..errors import UserError
from ..models.pretrained import Pretrained
from .run_folder import RunFolder


@dataclass(frozen=True)
class EarlierRun:
    folder: Path
    record: dict[str, Any]  # Its run.json.
    start: Start

    def check_start(self) -> None:
        """Raises unless the model that the run began with is still to be had, unchanged."""
        rules = RULES[self.record.get("data_rules", 1)]
        name, digest = Pretrained.starting(self.start, None).identity(rules)
        if digest != self.record["inputs"].get("model"):
            raise UserError(f"{name} has changed since the run in {self.folder} began with it.")


def _pretraining_run(model: Path) -> EarlierRun | None:
    try:
        record = RunFolder(str(model.parent)).stored()
        config = tomllib.loads((model.parent / "config.toml").read_text("utf-8"))
    except (UserError, OSError, ValueError):
        return None
    if not record or record["settings"]["phase"] == "finetune":
        return None
    if record.get("data_rules", 1) not in RULES:
        return None
    names = ("preset", "model", "revision", "from_scratch")
    return EarlierRun(model.parent, record, Start(**{n: config[n] for n in names if n in config}))


def earlier_runs(model: str | None) -> list[EarlierRun]:
    """The runs that led to `model`, in their order. A fine-tuned model has a history of its own."""
    runs: list[EarlierRun] = []
    while model and Path(model).name == "model" and (run := _pretraining_run(Path(model))):
        if any(run.folder == later.folder for later in runs):
            break
        runs.insert(0, run)
        model = run.start.model
    return runs
