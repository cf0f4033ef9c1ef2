"""Where the data of the paper's tasks is."""

from __future__ import annotations

from pathlib import Path

from ...errors import UserError
from ..files.opening import ASSETS

HUB_TASKS = {
    "sst5": "SetFit/sst5",
    "imdb": "stanfordnlp/imdb",
    "yelp2": "fancyzhx/yelp_polarity",
    "yelp5": "Yelp/yelp_review_full",
}


def hub_splits(task: str) -> dict[str, str]:
    """The Hub's name for each split that the task has."""
    return {"train": "train", "test": "test"} | ({"valid": "validation"} if task == "sst5" else {})


def semeval_files(task: str, folder: str | None) -> dict[str, Path]:
    if folder is None:
        raise UserError(
            f"--task {task} needs your copy of SemEval-2014 Task 4. Pass --task-folder."
        )
    root, domain = Path(folder), "lap" if task == "lap14" else "rest"
    files = sorted(f for f in root.rglob("*") if f.suffix.lower() in (".xml", ".json"))
    files = [f for f in files if domain in f"{f.parent.name}/{f.name}".lower()]
    for parent in sorted({f.parent for f in files}, key=lambda p: (len(p.parts), p)):
        found = {
            split: [f for f in files if f.parent == parent and word in f.name.lower()]
            for split, word in (("train", "train"), ("valid", "dev"), ("test", "test"))
        }
        if len(found["train"]) == len(found["test"]) == 1:
            return {split: paths[0] for split, paths in found.items() if paths}
    raise UserError(
        f'{folder} does not hold one train and one test file with "{domain}" in their names or '
        "their folder's. Name the files with --train and --test."
    )


def task_files(task: str, folder: str | None) -> dict[str, Path]:
    """The file of each split, for a task that is not on the Hub."""
    if task == "mr":
        return {split: ASSETS / "mr" / f"{split}.tsv" for split in ("train", "valid", "test")}
    return semeval_files(task, folder)
