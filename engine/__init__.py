"""The SentiWSP trainer. Importing it loads no torch, so that `--help` is quick."""

from __future__ import annotations

import sys
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .inference.model import Model

# A checkout keeps the ops in a folder of their own. This lets it run without being installed.
_OPS = Path(__file__).parents[1] / "kernels"
if (_OPS / "sentiwsp_kernels").is_dir():
    sys.path.append(str(_OPS))


def load(
    folder: str | PathLike[str],
    *,
    device: str = "auto",
    precision: str = "auto",
    revision: str | None = None,
) -> Model:
    """Opens a model folder or Hugging Face id, to `predict` or `embed` lists of texts."""
    from .inference.model import Model

    return Model.open(fspath(folder), device, precision, revision)
