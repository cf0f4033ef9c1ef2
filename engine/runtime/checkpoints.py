"""Checkpoints: one safetensors file each, written atomically. The last two are kept."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..atomic import write_tensors
from ..errors import UserError, check_format

FORMAT = 1
PATTERN = "step-*.safetensors"


def _oldest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob(PATTERN))


def save(folder: Path, step: int, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    path = folder / f"step-{step:010}.safetensors"
    earlier = [other for other in _oldest_first(folder) if other < path]
    try:
        write_tensors(
            path, tensors, {"sentiwsp": json.dumps(facts | {"format": FORMAT, "step": step})}
        )
    except OSError as error:
        where = f"from {earlier[-1].name}" if earlier else "from the start"
        raise UserError(
            f"The checkpoint of step {step} was not saved: {error}. Make room, and the same command resumes {where}."
        ) from None
    for other in earlier[:-1]:
        other.unlink()


def _facts(file: Any) -> dict[str, Any]:
    return dict(json.loads(file.metadata()["sentiwsp"]))


def newest(folder: Path, say: Callable[[str], None]) -> Path | None:
    """The newest checkpoint that is whole."""
    found = _oldest_first(folder)
    for path in reversed(found):
        try:
            with safe_open(path, "pt") as file:
                check_format(path, _facts(file).get("format"), FORMAT)
            return path
        except (SafetensorError, ValueError, KeyError, TypeError):
            instead = "the run starts again" if path == found[0] else "the one before it is used"
            say(f"warning: {path} is damaged, so {instead}")
    return None


def load(path: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Fills `tensors` in place, and returns the facts that were saved with them."""
    with safe_open(path, "pt") as file:
        stored = set(file.keys())
        for name, tensor in tensors.items():
            if name not in stored or (value := file.get_tensor(name)).shape != tensor.shape:
                raise UserError(
                    f"{path} does not fit this run: it lacks {name} {list(tensor.shape)}. Pass --overwrite."
                )
            tensor.copy_(value)
        return _facts(file)
