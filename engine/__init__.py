"""The SentiWSP trainer. Importing it loads no torch, so that `--help` is quick."""

from __future__ import annotations

from os import PathLike, fspath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .inference import Model


def load(folder: str | PathLike[str], *, device: str = "auto", precision: str = "auto") -> Model:
    """Opens a model folder or Hugging Face id, to `predict` or `embed` lists of texts."""
    from .inference import Model

    return Model.open(fspath(folder), device, precision)
