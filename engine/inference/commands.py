"""What `engine.evaluate` and `engine.predict` share: their flags, and opening the model."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from ..config.arguments import RUNNING, add_flags, given_settings
from ..config.spec import specs_of, with_values
from ..config.topics import Compute, FileOptions

if TYPE_CHECKING:
    from ..data.files.opening import Reading
    from .model import Model

_FLAGS = ("revision", *specs_of(FileOptions), *RUNNING)


def note(text: str) -> None:
    print(text, file=sys.stderr)  # Standard output is for results.


def model_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m engine.{command}", description=description, allow_abbrev=False
    )
    parser.add_argument("--model", metavar="DIR", required=True, help="a fine-tuned model's folder")
    add_flags(parser, _FLAGS)
    return parser


def open_classifier(arguments: argparse.Namespace) -> tuple[Model, Reading]:
    given = given_settings(arguments, ("model", *_FLAGS))
    compute, files = (
        with_values(Compute(no_cuda_graphs=True), given),
        with_values(FileOptions(), given),
    )
    from ..data.files.opening import Reading
    from ..runtime.backend import Backend
    from .model import Model

    Backend.for_command(compute)
    model = Model.open(given["model"], compute.device, compute.precision, given.get("revision"))
    _, task = model.classifier()
    note(f"model: {model.name}, path: {model.path}, {model.backend.describe()}")
    if model.needs_aspects is False and files.aspect_column is None:
        files = replace(files, aspect_column="none")
    remembered = ({"aspect": "aspect"} if model.needs_aspects else {}) | model.columns
    return model, replace(Reading.of(files, note), remembered=remembered, problem=task.problem)
