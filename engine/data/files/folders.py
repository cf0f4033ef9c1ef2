"""A folder of data: which files hold data, and which split each one belongs to."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from ...errors import UserError
from .opening import SUFFIXES, TEXT_SUFFIXES, is_hidden, is_paperwork, suffix

HELD_OUT = ("valid", "test")
OTHER = "other"  # Files beside the splits, and those whose name says that they have no labels.
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "devset", "eval"), "valid"),
    **dict.fromkeys(("test", "testing", "testset", "holdout", "heldout"), "test"),
    **dict.fromkeys(("unsup", "unsupervised", "unlabeled", "unlabelled"), OTHER),
}


def is_saved_dataset(folder: Path) -> bool:
    """Whether `Dataset.save_to_disk` wrote the folder."""
    return (folder / "state.json").is_file() and any(folder.glob("data-*.arrow"))


def _holds_data(file: Path) -> bool:
    if file.suffix.lower() == ".zip":  # Its content usually lies unpacked beside it.
        return False
    if file.suffix in (".json", ".arrow") and is_saved_dataset(file.parent):
        return file.match("data-*.arrow")
    return suffix(file) in SUFFIXES and not is_paperwork(file.name)


def data_files(path: Path, note: Callable[[str], None]) -> list[Path]:
    """The file itself, or a folder's data files at any depth, in a fixed order."""
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    others: list[Path] = []
    for file in sorted(path.rglob("*")):
        if file.is_file() and not any(map(is_hidden, file.relative_to(path).parts)):
            (found if _holds_data(file) else others).append(file)
    if not found:
        raise UserError(f"{path} holds no data file that ends in {', '.join(SUFFIXES)}.")
    if others and found[0].suffix != ".arrow":
        names = ", ".join(file.name for file in others[:3])
        note(f"{path}: passed over {len(others):,} files that hold no data, such as {names}")
    return found


def _words(name: str) -> list[str]:
    """The words of `drugsComTest_raw.tsv` are drugs, com, test and raw."""
    stem = re.sub(r"(\.(gz|bz2|xz))?$", "", name, count=1).rpartition(".")[0] or name
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", stem)]


def names_split(name: str) -> bool:
    return any(word in _SPLIT_WORDS for word in _words(name))


def _split_named(file: Path, root: Path) -> tuple[str | None, bool]:
    """The split that a file's path names, and whether that can hardly mean anything else."""
    *folders, name = file.relative_to(root).parts
    # A text file in a subfolder is one example. Its name may be anything, and its folder a class.
    is_example = bool(folders) and suffix(file) in TEXT_SUFFIXES
    for depth, part in enumerate([*folders, name]):
        words = [word for word in _words(part) if word not in ("of", "set", "data")]
        named = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
        is_title = is_example and depth == len(folders) and not re.fullmatch(r"[a-z]+\.\w+", part)
        if len(named) == 1 and not is_title:
            return named.pop(), len(words) == 1 and not (is_example and depth >= len(folders) - 1)
    return None, False


def split_files(path: Path, note: Callable[[str], None]) -> dict[str, list[Path]]:
    """A folder's files by split. Where the names tell no splits apart, all of them are "train"."""
    files = data_files(path, note)
    named = [_split_named(file, path) for file in files if path.is_dir()]
    splits = {split for split, _ in named}
    if len(splits) <= 1:
        return {"train": files}
    # "test drive.txt" alone marks no split, but "test.csv" does, and so does a "train" beside it.
    paired = "train" in splits and not splits.isdisjoint(HELD_OUT)
    result: dict[str, list[Path]] = {}
    for file, (split, is_sure) in zip(files, named, strict=True):
        chosen = (split or OTHER) if paired else split if split and is_sure else "train"
        result.setdefault(chosen, []).append(file)
    return result
