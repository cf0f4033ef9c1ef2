"""Checkpoints: one safetensors file each, written atomically with a checksum. The last two are kept."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from ..errors import Interrupted, UserError, check_format
from ..tensor_files import Damaged, read_metadata, read_tensors, write_tensors

FORMAT = 2
# Format 1 had other names for some weights. Each pair is a pattern for today's name, and the old one.
_NAMES_IN_FORMAT_1 = [
    (r"\.attention_output\.", ".mix."),
    (r"\.norm_after_attention\.", ".mix_norm."),
    (r"\.norm_after_mlp\.", ".down_norm."),
    (r"/encoder\.(words|lstm|score)\.", r"/\1."),
]
_LSTM_HEAD_IN_FORMAT_1 = r"/head\.", "/"
PATTERN = f"step-{'[0-9]' * 10}.safetensors"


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
        raise Interrupted(
            f"The checkpoint of step {step} was not saved: {error}. Make room, and the run can go on {where}."
        ) from None
    for other in earlier[:-1]:
        other.unlink()


def _facts(path: Path) -> dict[str, Any]:
    try:
        facts = dict(json.loads(read_metadata(path)["sentiwsp"]))
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{path} is damaged: it does not say which step it is of.") from None
    check_format(path, facts.get("format"), FORMAT)
    return facts


def step_of(path: Path) -> int:
    return int(_facts(path)["step"])


def newest(folder: Path, say: Callable[[str], None]) -> Path | None:
    """The newest checkpoint that is whole."""
    found = _oldest_first(folder)
    for path in reversed(found):
        try:
            _facts(path)
            read_tensors(path)
            return path
        except Damaged:
            instead = "the run starts again" if path == found[0] else "the one before it is used"
            say(f"warning: {path} is damaged, so {instead}")
    return None


def _name_in_format_1(name: str, is_lstm: bool) -> str:
    for pattern, old in [*_NAMES_IN_FORMAT_1, *([_LSTM_HEAD_IN_FORMAT_1] if is_lstm else [])]:
        name = re.sub(pattern, old, name)
    return name


def load(path: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Fills `tensors` in place from the file that `newest` has checked, and returns its facts."""
    stored, facts = load_file(path), _facts(path)
    if facts["format"] == 1:
        is_lstm = "weight/lstm.weight_ih_l0" in stored
        tensors = {_name_in_format_1(name, is_lstm): tensor for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if name not in stored or stored[name].shape != tensor.shape:
            raise UserError(
                f"{path} does not fit this run: it lacks {name} {list(tensor.shape)}. Move it away "
                "to go on from the checkpoint before it."
            )
        tensor.copy_(stored[name])
    return facts
