"""The texts that an export is checked on."""

from __future__ import annotations

import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..config.spec import with_values
from ..config.topics import FileOptions, LabelledData
from ..data.files.opening import Reading
from ..data.files.tables import read_table
from ..data.labelled.columns import aspect_column, text_column
from ..data.labelled.examples import Example
from ..data.labelled.splits import load_splits
from ..data.ragged import Ragged
from ..data.rules import RULES
from ..errors import UserError
from ..inference.commands import labelled_for
from ..inference.model import Model
from ..runtime.run_folder import RunFolder

_MOST_TEXTS = 2000
_MOST_TOKENS, _LEAST_TEXTS = 100_000, 200  # Of long texts it takes fewer.


@dataclass
class Sample:
    name: str
    texts: Ragged
    labels: list[str] | None


def _some(examples: Iterable[Example]) -> list[Example]:
    """A fair sample of a stream, in one pass."""
    kept, draws = list[Example](), np.random.default_rng(0)
    for seen, example in enumerate(examples):
        if seen < _MOST_TEXTS:
            kept.append(example)
        elif (place := draws.integers(seen + 1)) < _MOST_TEXTS:
            kept[place] = example
    return [kept[place] for place in draws.permutation(len(kept))]


def _unlabelled(path: str, reading: Reading) -> Iterable[Example]:
    table = read_table(Path(path), reading)
    if not table.columns:
        return
    column = text_column(table, reading)
    aspects = aspect_column(table, column, reading)
    for row in table.rows:
        if text := table.text(row, column):
            yield Example(text, table.text(row, aspects) if aspects else None, "")


def _validation_of(model: Model) -> list[Example]:
    """That of the run that made the model, if its files are still as they were."""
    folder = Path(model.name).absolute().parent
    with suppress(UserError, OSError, ValueError, KeyError):
        record = RunFolder(str(folder)).stored()
        values = tomllib.loads((folder / "config.toml").read_text("utf-8"))
        data, files = with_values(LabelledData(), values), with_values(FileOptions(), values)
        if Path(model.name).name == "model" and "data" in record["inputs"]:
            load = RULES[record.get("data_rules", 1)].load_splits
            splits = load(data, Reading.of(files, lambda _: None))
            if splits.digest() == record["inputs"]["data"] and splits.labels == model.labels:
                return splits.valid
    return []


def _bundled(with_aspects: bool) -> list[Example]:
    """Each text's longest word stands in for an aspect."""
    examples = load_splits(LabelledData(), Reading(note=lambda _: None)).valid
    return [
        e._replace(aspect=max(e.text.split(), key=len) if with_aspects else None) for e in examples
    ]


def sample_for(model: Model, valid: str | None, data: str | None, reading: Reading) -> Sample:
    labelled = not data
    if valid:
        name, examples = (
            "the texts of --valid",
            _some(labelled_for(model, valid, "valid", reading)[0]),
        )
    elif data:
        name, examples = "the texts of --data", _some(_unlabelled(data, reading))
        if not examples:
            raise UserError(f"{data} has no text to check the export on.")
    elif examples := _some(_validation_of(model)):
        name = "the run's validation data"
    else:
        name, examples, labelled = (
            "bundled movie reviews",
            _bundled(bool(model.inputs.aspects)),
            False,
        )
        reading.note(
            "the model's own validation data is not at hand, so the export is checked on English "
            "movie reviews. Pass --valid or --data to check it on your texts"
        )
    aspects = [example.aspect for example in examples if example.aspect is not None] or None
    model.check_aspects(aspects is not None)
    texts = model.encode([example.text for example in examples], aspects)
    count = min(max(int((texts.lengths.cumsum() <= _MOST_TOKENS).sum()), _LEAST_TEXTS), len(texts))
    kept, labels = texts.take(np.arange(count)), [example.label for example in examples[:count]]
    return Sample(name, kept, labels if labelled else None)
