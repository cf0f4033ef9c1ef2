"""The labelled tasks that the quality benchmark has data for, and text that is safe to pre-train on."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from engine.atomic import write_text
from engine.config.arguments import SPECS, parse
from engine.data.corpus.sentences import sentence_splitter
from engine.data.corpus.sources import find_source
from engine.data.files.opening import Reading
from engine.data.labelled.held_out import HeldOut
from engine.data.labelled.paper_tasks import semeval_files
from engine.data.labelled.splits import load_splits
from engine.errors import UserError
from engine.phases.word_settings import WordSettings
from engine.training import quiet

TASKS = SPECS["task"].choices
Tasks = dict[str, list[str]]  # Each task's flags for `engine.train`.


def find_tasks(folder: Path | None, names: list[str] | None) -> Tasks:
    """MR, SemEval's files under `folder`, and each of its folders with a train and a test file."""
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
    for task in ("lap14", "res14") if folder else ():
        with suppress(UserError):
            semeval_files(task, str(folder))
            found[task] = ["--task", task, f"--task-folder={folder}"]
    if unknown := [name for name in names or () if name not in (*found, *TASKS)]:
        raise UserError(
            f"There is no task {unknown[0]}. Choose from {', '.join(dict.fromkeys([*found, *TASKS]))}."
        )
    return {name: found.get(name, ["--task", name]) for name in names or found}


def documents_of(data: Path | None) -> Iterator[str]:
    """The documents that pre-training would read from `--data`."""
    request = WordSettings().changed(data=data and str(data)).corpus_request()
    return find_source(request, quiet).documents()


def _letters(text: str) -> str:
    """SST spells the brackets and accents of the reviews that it shares with MR in its own way."""
    return re.sub(r"-[lr]rb-|[^a-z0-9]", "", text.casefold())


def write_corpus(path: Path, tasks: Tasks, data: Path | None) -> int:
    """Writes the sentences of `data`, or else of the tasks' training text, one a line.

    Those in any task's validation or test data are left out, and their number is returned.
    """
    split, reading = sentence_splitter(), Reading(note=quiet)
    splits = [
        load_splits(parse(["--phase", "finetune", *flags])[0].labelled, reading)
        for flags in tasks.values()
    ]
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
        kept += [" ".join(part.split()) for part in safe]
        left_out += len(parts) - len(safe)
    write_text(path, "".join(f"{sentence}\n" for sentence in kept))
    return left_out
