"""A run's folder: who holds it, whether a command may resume it, and what is ours to remove."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..atomic import PARTIAL, write_json, write_text
from ..errors import UserError, check_format
from ..settings import SPECS, Settings, flag
from . import checkpoints

FORMAT = 1
_MODEL = (
    "config.json",
    "model.safetensors",
    "detection_head.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "README.md",
)
# In the order of removal: what says that a run is finished goes first, and what says it is ours last.
_OURS = (
    "summary.json", f"checkpoints/{checkpoints.PATTERN}", "metrics.jsonl", "report.html", "trace.json",
    *(f"{folder}/{name}" for folder in ("model", "generator") for name in _MODEL),
    "tensorboard/events.out.tfevents.*", "config.toml", "run.json",
)  # fmt: skip


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged. Pass --overwrite to start again.") from None
    check_format(path, stored.get("format"), FORMAT)
    return stored


def as_toml(values: dict[str, Any]) -> str:
    """JSON and TOML spell numbers, switches, strings and lists alike, except for the character DEL."""
    lines = (
        f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in values.items()
    )
    return "".join(lines).replace("\x7f", "\\u007f")


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self._lock = FileLock(self.path / ".lock", timeout=0)

    def _ours(self) -> Iterator[Path]:
        return (file for pattern in _OURS for file in self.path.glob(pattern))

    def stored(self) -> dict[str, Any]:
        marker = self.path / "run.json"
        return _read(marker) if marker.is_file() else {}

    def summary(self) -> dict[str, Any] | None:
        """That of a finished run."""
        path = self.path / "summary.json"
        return (
            _read(path) if path.is_file() and (self.path / "model/config.json").is_file() else None
        )

    def claim(self, reads: list[str]) -> None:
        """Takes the lock. `reads` are the paths that the run needs to survive."""
        ours = list(self._ours())
        if ours and not (self.path / "run.json").is_file():
            raise UserError(
                f"{self.path} is not a run's folder, and training would replace {ours[0]}. Choose another --output."
            )
        for name in reads:
            if any(
                Path(name).resolve() in (file.resolve(), file.parent.resolve()) for file in ours
            ):
                raise UserError(
                    f"{name} was written by the run in {self.path}. Choose another --output."
                )
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(
                f"Another run is using {self.path}. Wait for it, or choose another --output."
            ) from None
        for folder in ("", "checkpoints", "model", "generator"):  # A `kill -9` leaves these.
            for file in (self.path / folder).glob(f".*{PARTIAL}"):
                file.unlink()

    def clear(self) -> None:
        for file in list(self._ours()):
            file.unlink()
        for folder in ("checkpoints", "model", "generator", "tensorboard"):
            with suppress(OSError):  # It stays if the user has put files in it.
                (self.path / folder).rmdir()

    def release(self) -> None:
        self._lock.release()

    def begin(self, settings: Settings, inputs: dict[str, tuple[str, str]]) -> None:
        """Records what decides the run's result, or checks it against the record.

        `inputs` gives a name and a digest of the content for each of "data", "model" and so on.
        """
        values = settings.in_force()
        deciding = {n: v for n, v in values.items() if not (SPECS[n].free or SPECS[n].source)}
        digests = {role: digest for role, (_, digest) in inputs.items()}
        if stored := self.stored():
            before = stored["settings"]
            changes = [
                f"the {role} ({name}) has changed"
                for role, (name, digest) in inputs.items()
                if stored["inputs"].get(role) != digest and before["phase"] == settings.phase
            ]
            for name in ["phase"] if before["phase"] != settings.phase else before | deciding:
                # A setting that is newer than the run had its default then.
                was = before.get(name, getattr(Settings, name, None))
                if was != deciding.get(name):
                    changes.append(f"{flag(name)} was {was} and is now {deciding.get(name)}")
            if changes:
                raise UserError(
                    f"{self.path} holds another run: {'; '.join(changes)}. Undo that to resume, "
                    "choose another --output, or pass --overwrite to start again."
                )
        else:
            write_json(
                self.path / "run.json", {"format": FORMAT, "settings": deciding, "inputs": digests}
            )
        write_text(self.path / "config.toml", as_toml(values))

    def finish(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", {"format": FORMAT} | summary)
