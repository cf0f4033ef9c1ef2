"""What `engine.evaluate`, `engine.predict` and `engine.export` share: their flags, and opening the model."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.arguments import RUNNING, add_flags, given_settings
from ..config.spec import specs_of, with_values
from ..config.topics import Compute, FileOptions
from ..data.files.opening import Reading

if TYPE_CHECKING:
    from ..data.labelled.examples import Example
    from .model import Model

_FLAGS = ("revision", *specs_of(FileOptions), *RUNNING)


def note(text: str) -> None:
    print(text, file=sys.stderr)  # Standard output is for results.


def model_parser(command: str, description: str, running: bool = True) -> argparse.ArgumentParser:
    """With `running`, it has the flags that say where and how the model runs."""
    parser = argparse.ArgumentParser(
        f"python -m engine.{command}", description=description, allow_abbrev=False
    )
    parser.add_argument("--model", metavar="DIR", required=True, help="a fine-tuned model's folder")
    add_flags(parser, [name for name in _FLAGS if running or name not in RUNNING])
    return parser


def open_classifier(arguments: argparse.Namespace) -> tuple[Model, Reading]:
    from .opening import open_model

    given = given_settings(arguments, ("model", *_FLAGS))
    compute = with_values(Compute(), given)
    model = open_model(given["model"], compute, given.get("revision"), owns_process=True)
    reading = reading_for(model, arguments)
    note(f"model: {model.name}, {model.describe()}")
    return model, reading


def reading_for(model: Model, arguments: argparse.Namespace) -> Reading:
    """How to read a file for this model, which remembers the columns that it was trained on."""
    files, inputs = with_values(FileOptions(), given_settings(arguments, _FLAGS)), model.inputs
    if inputs.aspects is False and files.aspect_column is None:
        files = replace(files, aspect_column="none")
    remembered = ({"aspect": "aspect"} if inputs.aspects else {}) | inputs.columns
    return replace(Reading.of(files, note), remembered=remembered, problem=model.task.problem)


def labelled_for(
    model: Model, path: str, split: str, reading: Reading
) -> tuple[list[Example], Counter[str]]:
    """A file's examples with the model's labels, and the rows that were left out."""
    from ..data.labelled.examples import held_out_tables, need_examples, read_examples
    from ..data.labelled.problems import spelled_out

    data = need_examples(read_examples(path, held_out_tables(Path(path), split, reading)))
    return spelled_out(data, model.task.problem, list(dict.fromkeys(model.labels))), data.left_out
