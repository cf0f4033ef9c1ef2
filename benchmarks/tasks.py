"""The labelled tasks that the quality benchmark has data for, and text that is safe to pre-train on."""

from __future__ import annotations

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from engine.atomic import write_text
from engine.config.arguments import SPECS, parse
from engine.data.corpus.sentences import sentence_splitter
from engine.data.corpus.sources import find_source
from engine.data.files.opening import Reading
from engine.data.files.tables import read_table
from engine.data.labelled.examples import Example
from engine.data.labelled.held_out import HeldOut
from engine.data.labelled.paper_tasks import semeval_files
from engine.data.labelled.splits import Splits, load_splits
from engine.errors import UserError
from engine.phases.word_settings import WordSettings
from engine.training import quiet

TASKS = SPECS["task"].choices
Tasks = dict[str, list[str]]  # Each task's flags for `engine.train`.


def _domains(file: Path, output: Path) -> Tasks:
    """A task for each value of a table's column "domain". Every fourth row is for testing."""
    table, rows = read_table(file, Reading(note=quiet)), defaultdict(list)
    for row in table.rows if "domain" in table.columns else ():
        domain = re.sub(r"\W", "_", str(row.pop("domain")))
        rows[f"{file.parent.name}-{domain}"].append(json.dumps(row, default=str) + "\n")
    output.mkdir(parents=True, exist_ok=True)
    for name, lines in rows.items():
        write_text(output / f"{name}-train.jsonl", "".join(x for n, x in enumerate(lines) if n % 4))
        write_text(output / f"{name}-test.jsonl", "".join(lines[::4]))
    return {n: [f"--{s}={output / n}-{s}.jsonl" for s in ("train", "test")] for n in rows}


def find_tasks(folder: Path | None, names: list[str] | None, output: Path) -> Tasks:
    """MR, SemEval's files under `folder`, and each of its folders with a train and a test file, or
    with one table of several domains."""
    found = {"mr": ["--task", "mr"]}
    for part in sorted(folder.iterdir()) if folder else []:
        stems = {
            file.name.lower().partition(".")[0].replace("dev", "valid"): file
            for file in part.glob("*.*")
        }
        if {"train", "test"} <= stems.keys():
            found[part.name] = [
                f"--{split}={stems[split]}"
                for split in ("train", "valid", "test")
                if split in stems
            ]
        elif len(stems) == 1:
            with suppress(UserError):
                found |= _domains(next(iter(stems.values())), output)
    for task in ("lap14", "res14") if folder else ():
        with suppress(UserError):
            semeval_files(task, str(folder))
            found[task] = ["--task", task, f"--task-folder={folder}"]
    if unknown := [name for name in names or () if name not in (*found, *TASKS)]:
        raise UserError(
            f"There is no task {unknown[0]}. Choose from {', '.join(dict.fromkeys([*found, *TASKS]))}."
        )
    return {name: found.get(name, ["--task", name]) for name in names or found}


def splits_of(flags: list[str]) -> Splits:
    (settings,) = parse(["--phase=finetune", "--folds=0", *flags])
    return load_splits(settings.labelled, Reading(note=quiet))


def sample(examples: list[Example], count: int, seed: int = 0) -> list[Example]:
    return [examples[n] for n in np.random.default_rng(seed).permutation(len(examples))[:count]]


def write_examples(path: Path, examples: Sequence[Example]) -> Path:
    columns = [0, 1, 2] if any(example.aspect for example in examples) else [0, 2]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [row[n] for n in columns] for row in [Example._fields, *examples]
        )
    return path


def documents_of(data: Path | None) -> Iterator[str]:
    """The documents that pre-training would read from `--data`."""
    request = WordSettings().changed(data=data and str(data)).corpus_request()
    return find_source(request, quiet).documents()


def _letters(text: str) -> str:
    """SST spells the brackets and accents of the reviews that it shares with MR in its own way."""
    return re.sub(r"-[lr]rb-|[^a-z0-9]", "", text.casefold())


def write_corpus(path: Path, tasks: Tasks, data: Path | None, whole_texts: bool = False) -> int:
    """Writes the sentences of `data`, or else of the tasks' training text, one a line.

    Those in any task's validation or test data are left out, and their number is returned. With
    `whole_texts`, a text's sentences share a line.
    """
    split, splits = sentence_splitter(), [splits_of(flags) for flags in tasks.values()]
    held = HeldOut(same=_letters)
    for text in (text for each in splits for text in each.held_out_texts()):
        held.add([text, *split(text)])
    texts = [example.text for each in splits for example in each.train]
    if data:
        texts = list(documents_of(data))
    kept, left_out = [], 0
    for text in dict.fromkeys(texts):
        parts = split(text)
        safe = [] if text in held else [part for part in parts if part not in held]
        kept += [" ".join(part.split()) for part in ([" ".join(safe)] if whole_texts else safe)]
        left_out += len(parts) - len(safe)
    write_text(path, "".join(f"{sentence}\n" for sentence in kept if sentence))
    return left_out
