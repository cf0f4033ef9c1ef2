"""The cache of token stores. A store is used only if its checksum holds, and else is built again."""

from __future__ import annotations

import atexit
import errno
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock

from ... import checksums
from ...atomic import write_json

Facts = dict[str, Any]
Say = Callable[[str], None]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sentiwsp")
    return Path(os.environ.get("SENTIWSP_CACHE") or default)


def _checksum(folder: Path, facts: Facts) -> str:
    return checksums.digest([facts, checksums.of_files(sorted(folder.glob("*.bin")))])


def _checked(folder: Path) -> Facts | None:
    """The facts of a store that is whole. They are written last, so reading needs no lock."""
    try:
        facts = dict(json.loads((folder / "store.json").read_bytes()))
        return facts if facts.pop("checksum", None) == _checksum(folder, facts) else None
    except (OSError, ValueError, TypeError):
        return None


def newest_revision(key: str) -> str | None:
    """The revision of Hub data that the newest store of `key` was built from."""
    built = cache_folder().glob(f"{key}-*/store.json")
    newest = max(built, key=lambda path: path.stat().st_mtime, default=None)
    return newest.parent.name.removeprefix(f"{key}-") if newest else None


def _build(folder: Path, write: Callable[[Path], Facts]) -> Facts:
    try:
        facts = write(folder)
        write_json(folder / "store.json", facts | {"checksum": _checksum(folder, facts)})
    except BaseException:
        shutil.rmtree(folder)
        raise
    return facts


def open_store(key: str, write: Callable[[Path], Facts], note: Say) -> tuple[Path, Facts, bool]:
    """The store's folder, its facts, and whether it was there already."""
    folder = cache_folder() / key
    if facts := _checked(folder):
        return folder, facts, True
    lock = FileLock(f"{folder}.lock")
    with ExitStack() as stack:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock)  # Other ranks and other runs wait here, then reuse the store.
            if facts := _checked(folder):
                return folder, facts, True
            if (folder / "store.json").exists():
                note(f"warning: the token store {folder} is damaged, so it is built again")
            if folder.exists():
                shutil.rmtree(folder)
            folder.mkdir(mode=0o700)  # Tokens give the text away.
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno != errno.EROFS:
                raise
            note(f"{folder} is read-only, so the tokens are kept for this run only")
            folder = Path(tempfile.mkdtemp(prefix="sentiwsp-"))
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return folder, _build(folder, write), False
