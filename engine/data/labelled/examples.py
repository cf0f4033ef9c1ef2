"""Labelled examples from tables, or from a folder for each class."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import UserError
from ..files.cells import Profile
from ..files.folders import OTHER, names_split, split_files
from ..files.opening import TEXT_SUFFIXES, Reading, lines, suffix
from ..files.tables import Row, Table, from_records, read_table
from .columns import (
    asked_label_columns,
    aspect_column,
    described,
    joined_names,
    label_columns,
    text_column,
)
from .labels import MAX_LABELS, missing_labels
from .tags import are_lists, as_cell, from_flags, holds_flags, several_in

Tables = Iterable[tuple[Table, Reading]]
_SHORT = 300  # Characters or items.


class Example(NamedTuple):
    text: str
    aspect: str | None
    label: str


@dataclass
class Labelled:
    name: str
    examples: list[Example] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # The column for each role.
    order: list[str] = field(default_factory=list)  # Of the labels, if the data set states one.
    left_out: Counter[str] = field(default_factory=Counter)  # Rows, by the reason.
    unlabelled: list[str] = field(default_factory=list)  # The texts of rows with no label.

    def counts(self) -> Counter[str]:
        return Counter(example.label for example in self.examples)


def _is_class_folders(files: Sequence[Path], root: Path) -> bool:
    """Whether each example is a text file in the folder of its class."""
    in_folders = {file.parent for file in files if suffix(file) in TEXT_SUFFIXES} - {root}
    if len(in_folders) == 1 and all(file.parent in in_folders for file in files):
        return not names_split(files[0].parent.name)
    return len({folder.parent for folder in in_folders}) < len(in_folders)


def _class_rows(files: Sequence[Path], root: Path, reading: Reading) -> Iterator[Row]:
    depth = max(len(file.parts) for file in files)
    examples = [file for file in files if len(file.parts) == depth]
    parent = examples[0].parent.parent
    for file in examples:
        if file.parent.parent != parent or suffix(file) not in TEXT_SUFFIXES:
            raise UserError(
                f"{root} must hold one folder a class, with one .txt file an example, but has "
                f"{file}. Name the folder of one split, or one file."
            )
    if beside := [file for file in files if len(file.parts) < depth]:
        allowed = {parent, *parent.parents}
        if strays := [file for file in beside if file.parent not in allowed]:
            raise UserError(f"{strays[0]} is not as deep in {root} as the other examples.")
        reading.note(
            f"{root}: passed over {len(beside):,} files beside the classes' folders, such as {beside[0].name}"
        )
    for file in examples:
        if file.parent.name != "unsup":  # IMDB keeps its unlabelled reviews there.
            yield {"text": "".join(lines(file, reading)), "label": file.parent.name}


def labelled_tables(root: Path, files: Sequence[Path], reading: Reading) -> Tables:
    if root.is_dir() and _is_class_folders(files, root):
        table = from_records(root, _class_rows(files, root, reading))
        yield table, Reading("text", "label", note=reading.note)
    else:
        yield from ((read_table(file, reading), reading) for file in files)


def held_out_tables(path: Path, wanted: str, reading: Reading) -> Tables:
    """The data that `--valid` or `--test` names. Of a folder of splits, that is the `wanted` one."""
    files = split_files(path, reading.note)
    if len(files) > 1:
        present = [split for split in (wanted, "valid", "train") if split in files]
        if present[0] == "train" and files.keys() != {"train", OTHER}:
            raise UserError(f"{path} has no {wanted} split. Name the file or folder of one split.")
        reading.note(f"{path}: reading only its {present[0]} split")
        return labelled_tables(path, files[present[0]], reading)
    return labelled_tables(path, files["train"], reading)


def _reason_to_drop(example: Example, missing: set[str]) -> str | None:
    text, aspect, label = example
    if not text or aspect == "":
        return "no aspect" if text else "no text"
    if label in missing:
        return "no label"
    return "the label conflict" if aspect and label.casefold() == "conflict" else None


def _short(cell: Any) -> Any:
    """Enough of a cell to tell what it is. Keeping whole columns of prose would waste memory."""
    return cell[:_SHORT] if isinstance(cell, str | bytes | list) else cell


def _is_bulky(table: Table, column: str) -> bool:
    """Whether the column seems to hold prose or embeddings."""
    cells = [row.get(column) for row in table.sample[:20]]
    items = (item for cell in cells if isinstance(cell, list) for item in cell[:MAX_LABELS])
    if any(isinstance(item, float) and not item.is_integer() for item in items):
        return True
    return any(isinstance(c, bytes) or (isinstance(c, str) and ". " in c) for c in cells)


def _label_cells(table: Table, columns: dict[str, list[Any]]) -> list[str]:
    if len(columns) > 1:
        for name, cells in columns.items():
            if (profile := Profile(cells)).size and not holds_flags(profile):
                raise UserError(
                    f'With a column for each label, "{name}" of {table.name} must hold only 1 and 0, '
                    "or yes and no."
                )
        return from_flags(columns)
    ((name, cells),) = columns.items()
    return [as_cell(c) if isinstance(c, list) else table.text({name: c}, name) for c in cells]


def _read_table(table: Table, reading: Reading) -> tuple[list[Example], dict[str, str], list[str]]:
    """The examples, the column for each role, and the labels in order, if the table lists them."""
    text = text_column(table, reading)
    aspect = aspect_column(table, text, reading)
    # A file may be sorted by its labels, so their column is chosen only when all rows are read.
    others: dict[str, list[Any]] = {
        name: [] for name in table.columns if name not in (text, aspect)
    }
    named = asked_label_columns(table, reading)
    inputs, bulky = [], {name for name in others if name not in named and _is_bulky(table, name)}
    for row in table.rows:
        inputs.append((table.text(row, text), None if aspect is None else table.text(row, aspect)))
        for name, cells in others.items():
            cells.append(_short(row.get(name)) if name in bulky else row.get(name))
    step = len(inputs) // 20_000 + 1
    profiles = {name: Profile(cells[::step]) for name, cells in others.items()}
    chosen = label_columns(table, profiles, reading)
    for name in set(chosen) - others.keys():
        role = "text" if name == text else "aspect"
        raise UserError(f'{table.name}: "{name}" can\'t be both the {role} and the label.')
    for name in bulky.intersection(chosen):
        if any(isinstance(c, str | bytes | list) and len(c) == _SHORT for c in others[name]):
            raise UserError(
                f'Column "{name}" of {table.name} has long cells that look like prose. If they are '
                f'the labels, pass --label-column "{name}".'
            )
    labels = map(sys.intern, _label_cells(table, {name: others[name] for name in chosen}))
    examples = [Example(*pair, name) for pair, name in zip(inputs, labels, strict=True)]
    columns = {"text": text, "label": joined_names(chosen)} | ({"aspect": aspect} if aspect else {})
    names = sorted(map(str.strip, chosen), key=str.casefold)
    order = names if len(chosen) > 1 else table.classes.get(chosen[0], [])
    return examples, columns, order


def _missing(table: Table, examples: list[Example], reading: Reading) -> set[str]:
    """Among cells such as "a|b", an empty one says that no label applies. Lists have [] for that."""
    cells = {example.label for example in examples if example.text}
    missing = missing_labels(cells)
    several = reading.problem == "multi-label" or (reading.problem == "auto" and several_in(cells))
    if several and "" in missing and not are_lists(cells):
        reading.note(f"{table.name}: an empty cell of labels is taken to mean that none applies")
        return missing - {""}
    return missing


def read_examples(name: object, tables: Tables, say_columns: bool = True) -> Labelled:
    """The columns that are chosen for the first table are preferred in the later ones."""
    result, said = Labelled(str(name)), ""
    for table, reading in tables:
        if not table.sample or (table.plain and not any(row["text"] for row in table.sample)):
            continue
        reading = replace(reading, remembered={**reading.remembered, **result.columns})
        examples, columns, order = _read_table(table, reading)
        result.columns = result.columns or columns
        result.order = result.order or order
        if (choice := described(table, columns)) != said and say_columns:
            reading.note(f"{table.name}: {choice}")
        said = choice
        missing, dropped = _missing(table, examples, reading), Counter[str]()
        for example in (each for each in examples if any(each)):
            if reason := _reason_to_drop(example, missing):
                dropped[reason] += 1
                result.unlabelled.append(example.text)
            else:
                result.examples.append(example)
        for reason, count in dropped.items():
            reading.note(f"{table.name}: left out {count:,} rows with {reason}")
        result.left_out.update(dropped + table.left_out)
    return result


def need_examples(data: Labelled) -> Labelled:
    if not data.examples:
        raise UserError(f"{data.name} has no row with both a text and a label.")
    if len({example.aspect is None for example in data.examples}) > 1:
        raise UserError(f"Only some files in {data.name} have aspects.")
    return data
