"""A run's folder: who holds it, whether a command may resume it, and which files are ours.

`run.json` lists each file before the run writes it. No other file is ever removed or replaced.
"""

from __future__ import annotations

import json
import shutil
import tomllib
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..atomic import partial_path, remove_partial, scratch_folder, write_json, write_text
from ..config.settings import Settings
from ..config.spec import flag, specs_of
from ..errors import UserError, check_format
from ..models.pooling import FILES as POOLING_FILES
from ..tensor_files import CHECKSUM, Damaged, read_metadata, read_tensors
from . import checkpoints

FORMAT = 1
EVENTS_SUFFIX = ".sentiwsp"  # It tells our TensorBoard files from those of other programs.
CONTROL = "without-pretraining"  # A run of its own, inside a fine-tuning run's folder.
_NEEDED = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
_MODEL = (*_NEEDED, "detection_head.safetensors", "README.md")
_LENGTH = ("epochs", "steps")
_FOLDERS = ("checkpoints", "model/1_Pooling", "model", "generator", "tensorboard")


def _logs(settings: Settings | None = None) -> list[str]:
    """Patterns for what a run writes while it trains."""
    patterns = ["run.json", "config.toml", "metrics.jsonl", f"checkpoints/{checkpoints.PATTERN}"]
    patterns.append(f"tensorboard/events.out.tfevents.*{EVENTS_SUFFIX}")
    return patterns + (["trace.json"] if settings is None or settings.logs.profile else [])


def _results(exports: Container[str] = ("model", "generator"), pooling: bool = True) -> list[str]:
    """What a run may write when it ends."""
    names = [f"model/{name}" for name in (*_MODEL, *(POOLING_FILES if pooling else ()))]
    names += [f"generator/{name}" for name in _NEEDED] if "generator" in exports else []
    return [*names, "report.html", "summary.json"]


def _json_object(path: Path) -> dict[str, Any] | None:
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return value if isinstance(value, dict) else {}


def _is_whole(path: Path) -> bool:
    if path.suffix == ".safetensors" and path.is_file():
        with suppress(Damaged):
            return bool(read_tensors(path))
        return False
    return _json_object(path) is not None if path.suffix == ".json" else path.is_file()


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

    def _not_ours(self, file: Path) -> UserError:
        what = "holds a run" if self._has_our_config() else "is not a run's folder"
        return UserError(
            f"{self.path} {what}, and training would replace {file}, which no run wrote. Move "
            "that away, or choose another --output."
        )

    def _has_our_config(self) -> bool:
        try:
            keys = tomllib.loads((self.path / "config.toml").read_text("utf-8")).keys()
        except (OSError, ValueError):
            return False
        return {"phase", "output", "no_cuda_graphs"} <= keys

    def stored(self) -> dict[str, Any]:
        """The content of `run.json`, which is empty where no run has begun."""
        path = self.path / "run.json"
        if not path.exists():
            return {}
        record = _json_object(path)
        settings = (record or {}).get("settings")
        if record and isinstance(settings, dict) and isinstance(settings.get("phase"), str):
            check_format(path, record.get("format"), FORMAT)
            if isinstance(record.get("inputs"), dict) and isinstance(record.get("wrote", []), list):
                return record
        if self._has_our_config() and (not record or "format" in record):
            raise Damaged(f"{path} is damaged. Restore it, or pass --overwrite to start again.")
        raise self._not_ours(path)

    def remember(self, **facts: Any) -> None:
        stored = self.stored()
        if stored | facts != stored:
            write_json(self.path / "run.json", stored | facts)

    def _wrote(self) -> list[str]:
        try:
            stored = self.stored()
        except Damaged:
            return _logs() + _results()
        if not stored or "wrote" in stored:
            return list(stored.get("wrote", []))
        # The first release kept no list, and had no suffix for its TensorBoard files.
        results = _results(["generator"] if stored["settings"]["phase"] == "word" else [], False)
        present = [name for name in results if (self.path / name).exists()]
        return [*_logs(), "tensorboard/events.out.tfevents.*", *present]

    def _files(self, patterns: Iterable[str]) -> list[Path]:
        return [file for pattern in patterns for file in self.path.glob(pattern)]

    def _is_another_model(self, file: Path) -> bool:
        """Whether another program has saved its own model over one of ours."""
        if file.name == "config.json" and file.parent.name in ("model", "generator"):
            config = _json_object(file)
            return bool(config) and "sentiwsp" not in (config or {})
        with suppress(Damaged):
            if file.name == "model.safetensors" and self.stored().get("data_rules", 1) > 1:
                return CHECKSUM not in read_metadata(file)
        return False

    def _check_ours(self, patterns: Iterable[str]) -> list[Path]:
        """Refuses if a file of these names is not ours. Returns all files that are."""
        # A list from a file must not lead outside the names that a run can write.
        possible = {*_logs(), *_results(), "tensorboard/events.out.tfevents.*"}
        ours = self._files(name for name in self._wrote() if name in possible)
        for file in self._files(patterns):
            if file not in ours or self._is_another_model(file):
                raise self._not_ours(file)
        return list(dict.fromkeys(ours))

    def claim(self, settings: Settings, reads: list[str]) -> None:
        """Takes the lock. `reads` are the paths that the run needs to survive."""
        lock = self.path / ".lock"
        if lock.is_file() and lock.stat().st_size and not self._wrote():
            raise self._not_ours(lock)
        ours = self._check_ours(
            [*_logs(settings), *_results(settings.exports), *self._wrote_results()]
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
        if ours:
            self._sweep()

    def _wrote_results(self) -> list[str]:
        wrote = self._wrote()
        return [name for name in _results() if name in wrote]

    def _sweep(self) -> None:
        """Removes what a `kill -9` left. In the first release, safetensors left `.tmp` files."""
        names = map(Path, ("export", *_logs(), *_results()))
        patterns = [str(partial_path(name)) for name in names]
        patterns += [f"{folder}/.tmp??????" for folder in ("checkpoints", "model", "generator")]
        for file in self._files(patterns):
            remove_partial(file)

    def clear(self) -> None:
        if (self.path / CONTROL / "run.json").is_file():
            RunFolder(str(self.path / CONTROL)).clear()
        # What says that a run is finished goes first, and what says that it is ours goes last.
        order = {
            "summary.json": -1,
            "config.toml": 2,
            "run.json": 3 if _is_whole(self.path / "run.json") else 1,
        }
        for file in sorted(self._check_ours([]), key=lambda file: order.get(file.name, 0)):
            file.unlink()
        for folder in _FOLDERS:
            with suppress(OSError):  # It stays if the user has put files in it.
                (self.path / folder).rmdir()

    def release(self) -> None:
        self._lock.release()

    def _will_write(self, names: Iterable[str]) -> None:
        self.remember(wrote=list(dict.fromkeys([*self._wrote(), *names])))

    def begin(
        self, settings: Settings, inputs: dict[str, tuple[str, str]], other_length: bool
    ) -> None:
        """Records what decides the run's result, or checks it against the record.

        `inputs` gives a name and a digest of the content for each of "data", "model" and so on.
        With `other_length`, the steps and the epochs may differ from the record, which takes them.
        """
        values, specs = settings.in_force(), specs_of(type(settings))
        deciding = {
            n: v
            for n, v in values.items()
            if n == "phase" or not (specs[n].free or specs[n].source)
        }
        if stored := self.stored():
            before = stored["settings"]
            changes = [
                f"the {role} ({name}) has changed"
                for role, (name, digest) in inputs.items()
                if stored["inputs"].get(role) != digest and before["phase"] == settings.phase
            ]
            for name in ["phase"] if before["phase"] != settings.phase else before | deciding:
                was = before[name] if name in before else specs[name].value_if_not_stored
                if was != deciding.get(name) and not (other_length and name in _LENGTH):
                    changes.append(f"{flag(name)} was {was} and is now {deciding.get(name)}")
            if changes:
                raise UserError(
                    f"{self.path} holds another run: {'; '.join(changes)}. Undo that to resume, "
                    "choose another --output, or pass --overwrite to start again."
                )
            if other_length:
                self.remember(settings=deciding)
            if settings.logs.profile:
                self._will_write(_logs(settings))
        else:
            digests = {role: digest for role, (_, digest) in inputs.items()}
            record = {"format": FORMAT, "data_rules": settings.data_rules, "settings": deciding}
            if settings.model_is_default:
                record["model"] = settings.start.model
            write_json(
                self.path / "run.json", record | {"inputs": digests, "wrote": _logs(settings)}
            )
        write_text(self.path / "config.toml", as_toml(values))

    def summary(self) -> dict[str, Any] | None:
        """The run's summary, if it got to its end."""
        summary = _json_object(self.path / "summary.json")
        if not summary or "phase" not in summary or not isinstance(summary.get("steps"), int):
            return None
        check_format(self.path / "summary.json", summary.get("format"), FORMAT)
        return summary

    def broken_result(self) -> Path | None:
        """A file that a finished run's models need, and that is missing or damaged."""
        names = [f"model/{name}" for name in _NEEDED]
        # The other files are worth a new export, but not training again without a checkpoint.
        if self._files([f"checkpoints/{checkpoints.PATTERN}"]):
            names += [n for n in self._wrote_results() if n.endswith((".json", ".safetensors"))]
        paths = (self.path / name for name in dict.fromkeys(names))
        return next((path for path in paths if not _is_whole(path)), None)

    @contextmanager
    def publishing(self, summary: dict[str, Any]) -> Iterator[Path]:
        """Gives a folder to write the results to. They are then moved in, and the summary last."""
        with scratch_folder(self.path / "export") as staged:
            yield staged
            write_json(staged / "summary.json", {"format": FORMAT} | summary)
            names = [
                f.relative_to(staged).as_posix() for f in sorted(staged.rglob("*")) if f.is_file()
            ]
            self._check_ours(names)
            self._will_write(names)
            # Mending keeps a card or labels that the user has edited. A longer run has new ones.
            mending = (self.summary() or {}).get("steps") == summary["steps"]
            # A model's config goes after its other files, so a folder that has one is whole.
            for name in sorted(
                names, key=lambda n: (n == "summary.json", n.endswith("config.json"), -len(n))
            ):
                target = self.path / name
                if not (mending and target.suffix != ".safetensors" and _is_whole(target)):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(staged / name, target)  # `model` may be a link to another disk.
