"""What can be known of a model's folder without torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

EXPORT_RECORD = "sentiwsp_export.json"


@dataclass(frozen=True)
class Inputs:
    """How a classifier's texts must be given to it. Its config keeps this under "sentiwsp"."""

    max_length: int
    aspects: bool | None  # Whether it was trained on them; unknown for another program's model.
    columns: dict[str, str] = field(default_factory=dict)  # Of its training data, for each role.


def is_export(name: str) -> bool:
    """Whether `python -m engine.export` wrote the folder."""
    return Path(name, EXPORT_RECORD).is_file()
