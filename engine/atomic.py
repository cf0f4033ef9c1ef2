"""Writes that leave the old file or the new one, whenever the process dies."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def remove_partial(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """An empty, hidden folder. What a `kill -9` leaves in it goes when it is next asked for."""
    folder = partial_path(beside)
    remove_partial(folder)
    folder.mkdir()
    try:
        yield folder
    finally:
        remove_partial(folder)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` if the block ends well.

    It is in a folder of its own, since a library may put temporary files beside it.
    """
    with scratch_folder(path) as folder:
        partial = folder / path.name
        partial.touch()
        # A file that is replaced keeps its mode, and a new one gets the umask's.
        mode = (path if path.exists() else partial).stat().st_mode & 0o777
        partial.chmod(mode | 0o600)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")
