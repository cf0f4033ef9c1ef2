"""Progress bars."""

from __future__ import annotations

import sys
from typing import Any

from tqdm.auto import tqdm

CHARACTERS_AN_UPDATE = 2**18  # Texts are scored in chunks of this size, so that a bar keeps moving.


def steps_bar(name: str, steps: int, start: int = 0) -> Any:
    """It is drawn on a terminal and in a notebook only; log lines carry the time left for a file."""
    hidden = False if "ipykernel" in sys.modules else None
    options: dict[str, Any] = {"unit": "step", "leave": False, "dynamic_ncols": True}
    return tqdm(desc=name, total=steps, initial=start, disable=hidden, **options)


def texts_bar(name: str, total: int | None = None, hidden: bool = False) -> Any:
    """It appears on standard error once the work has taken two seconds, in a log file too."""
    return tqdm(desc=name, total=total, unit=" texts", delay=2, mininterval=2, disable=hidden)
