"""How a model's token states become one vector, in the files that `sentence-transformers` keeps."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..atomic import write_json
from ..errors import UserError, first_line

FILES = ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json")
# Each mode under its present name, with the switch that all versions of the library read.
_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_COMPUTED = ("cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken")


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("cls",)  # Their vectors are joined end to end.
    normalise: bool = False
    max_length: int | None = None
    unknown: tuple[str, ...] = ()  # Steps of the model that we can't compute, such as Dense.

    @classmethod
    def of_cls_token(cls, cls_last: bool) -> Pooling:
        return cls(("lasttoken" if cls_last else "cls",))

    @classmethod
    def read(cls, folder: Path) -> Pooling | None:
        """It is None for a folder without these files."""
        if not (folder / "modules.json").is_file():
            return None

        def load(name: str) -> Any:
            return json.loads((folder / name).read_bytes())

        try:
            paths = {m["type"].rpartition(".")[2]: m["path"] for m in load("modules.json")}
            config = (
                load(f"{paths['Pooling']}/config.json")
                if "Pooling" in paths
                else {"pooling_mode": "cls"}
            )
            modes = config.get("pooling_mode") or [
                m for m, key in _SWITCHES.items() if config.get(key)
            ]
            modes = (modes,) if isinstance(modes, str) else tuple(modes or ["mean"])
            limits = load(FILES[2]) if (folder / FILES[2]).is_file() else {}
            unknown = paths.keys() - {"Transformer", "Pooling", "Normalize"} | set(modes) - set(
                _COMPUTED
            )
            length = int(limits.get("max_seq_length") or 0) or None
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"The pooling that {folder / 'modules.json'} describes can't be read: {first_line(error)}"
            ) from None
        return cls(
            modes, "Normalize" in paths, length, tuple(f"a {step} step" for step in sorted(unknown))
        )

    def write(self, folder: Path, width: int, max_length: int) -> None:
        names = ["Transformer", "Pooling", *(["Normalize"] if self.normalise else [])]
        modules = [
            {
                "idx": n,
                "name": str(n),
                "path": f"{n}_{name}" if n else "",
                "type": f"sentence_transformers.models.{name}",
            }
            for n, name in enumerate(names)
        ]
        switches = {key: mode in self.modes for mode, key in _SWITCHES.items()}
        limits = {
            "max_seq_length": min(self.max_length or max_length, max_length),
            "do_lower_case": False,
        }
        (folder / "1_Pooling").mkdir(exist_ok=True)
        for name, content in zip(
            FILES, (modules, {"word_embedding_dimension": width} | switches, limits), strict=True
        ):
            write_json(folder / name, content)

    def __call__(self, states: Tensor, offsets: Tensor) -> Tensor:
        """[sequences, width] from the states [tokens, hidden] of the sequences at `offsets`."""
        states, offsets = states.float(), offsets.long()
        lengths = offsets.diff().clamp_min(1)[:, None]  # A filler sequence is empty.

        def pooled(mode: str) -> Tensor:
            if mode == "cls":
                return states[offsets[:-1].clamp_max(len(states) - 1)]
            if mode == "lasttoken":
                return states[(offsets[1:] - 1).clamp_min(0)]
            reduced = torch.segment_reduce(
                states, "max" if mode == "max" else "sum", offsets=offsets, unsafe=True
            )
            return (
                reduced
                if mode == "max"
                else reduced / (lengths if mode == "mean" else lengths.sqrt())
            )

        vectors = torch.cat([pooled(mode) for mode in self.modes], 1)
        return F.normalize(vectors) if self.normalise else vectors
