"""What can be known of a model's folder without torch."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line

EXPORT_RECORD = "sentiwsp_export.json"
HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class Inputs:
    """How a classifier's texts must be given to it. Its config keeps this under "sentiwsp"."""

    max_length: int
    aspects: bool | None  # Whether it was trained on them; unknown for another program's model.
    columns: dict[str, str] = field(default_factory=dict)  # Of its training data, for each role.


def is_export(name: str) -> bool:
    """Whether `python -m engine.export` wrote the folder."""
    return Path(name, EXPORT_RECORD).is_file()


def json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} can't be read: {first_line(error)}") from None
