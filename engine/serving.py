"""What `engine.evaluate` and `engine.predict` share: their flags, and opening the model."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from .arguments import RUNNING, add_flags, given_settings
from .settings import READING, Settings

if TYPE_CHECKING:
    from .data.files import Reading
    from .inference import Model


def note(text: str) -> None:
    print(text, file=sys.stderr)  # Standard output is for results.


def model_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m engine.{command}", description=description, allow_abbrev=False
    )
    parser.add_argument("--model", metavar="DIR", required=True, help="a fine-tuned model's folder")
    add_flags(parser, ("revision", *READING, *RUNNING))
    return parser


def open_classifier(arguments: argparse.Namespace) -> tuple[Model, Reading]:
    settings = Settings(
        **given_settings(arguments, ("model", "revision", *READING, *RUNNING)), no_cuda_graphs=True
    )
    from .data.files import Reading
    from .inference import Model
    from .runtime.backend import Backend

    Backend.for_command(settings)
    model = Model.open(settings.model, settings.device, settings.precision, settings.revision)
    model.check_classifier()
    note(f"model: {model.name}, {model.backend.describe()}")
    if model.needs_aspects is False:
        settings.fill(aspect_column="none")
    remembered = ({"aspect": "aspect"} if model.needs_aspects else {}) | model.columns
    return model, replace(Reading.of(settings, note), remembered=remembered)
