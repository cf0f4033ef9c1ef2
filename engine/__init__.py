"""The SentiWSP trainer. Importing it loads no torch, so that `--help` is quick."""

from __future__ import annotations

import sys
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import UserError
from .fitting import fit

if TYPE_CHECKING:
    from .inference.model import Model

__all__ = ["UserError", "accelerate", "fit", "load"]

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
    """Opens a model folder, an ONNX export or a Hugging Face id, to use on lists of texts."""
    from .config.topics import Compute
    from .inference.opening import open_model

    compute = Compute(device=device, precision=precision)  # type: ignore[arg-type]
    return open_model(fspath(folder), compute, revision)


def accelerate[Module](model: Module) -> Module:
    """Gives a `transformers` model, or each one inside a module, our encoder's layers, in place.

    It keeps its class and its parameters. What those layers can't do runs the stock way, with one
    warning for each reason.
    """
    from .acceleration.models import accelerate

    accelerate(model)
    return model
