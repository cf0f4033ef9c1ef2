"""Users' files as lines of text, and the files of a folder."""

from __future__ import annotations

import codecs
import gzip
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from ..errors import UserError, first_line
from ..settings import Settings

ASSETS = Path(__file__).parents[1] / "assets"
STDIN = Path("-")
MAX_ROW = 10_000_000  # characters
MAX_WHOLE_FILE = 256 * 2**20  # bytes, for formats that cannot be read row by row
SUFFIXES = (
    ".txt",
    ".text",
    ".csv",
    ".tsv",
    ".jsonl",
    ".ndjson",
    ".json",
    ".parquet",
    ".xlsx",
    ".xml",
)


@dataclass(frozen=True)
class Reading:
    """How to read files, and where to say what was passed over."""

    text_column: str | None = None
    label_column: str | None = None
    aspect_column: str | None = None
    no_header: bool = False
    encoding: str = "utf-8"
    note: Callable[[str], None] = field(default=print, repr=False)

    @classmethod
    def of(cls, s: Settings, note: Callable[[str], None]) -> Reading:
        return cls(s.text_column, s.label_column, s.aspect_column, s.no_header, s.encoding, note)


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def opened(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    if path != STDIN and not path.exists():
        raise UserError(f"{path} does not exist.")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(sys.stdin.fileno() if path == STDIN else path, mode, **options) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file: {first_line(error)}") from None


def lines(
    path: Path, encoding: str, advice: str = "Pass --encoding, such as cp1252 or utf-16."
) -> Iterator[str]:
    """Lines with their ends. Only CR and LF end one: `splitlines` would also cut at U+0085."""
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        with opened(path, "rt", encoding=codec, newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
                if "\0" in line:
                    raise UserError(
                        f"{path} is binary, or not in the encoding {encoding}. {advice}"
                    )
                if len(line) > MAX_ROW:
                    raise UserError(
                        f"Line {number} of {path} is over {MAX_ROW:,} characters. Split it."
                    )
                yield line
    except UnicodeError:
        raise UserError(f"{path} is binary, or not in the encoding {encoding}. {advice}") from None
    except LookupError:
        raise UserError(f"--encoding {encoding} is not a text encoding. Try cp1252.") from None


def whole(path: Path) -> bytes:
    with opened(path, "rb") as file:
        content: bytes = file.read(MAX_WHOLE_FILE + 1)
    if len(content) > MAX_WHOLE_FILE:
        raise UserError(f"{path} is over {MAX_WHOLE_FILE >> 20} MiB. Save it as JSON Lines or CSV.")
    return content


def data_files(path: Path, note: Callable[[str], None]) -> list[Path]:
    """The file itself, or a folder's data files at any depth, in a fixed order."""
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    others: list[Path] = []
    for file in sorted(path.rglob("*")):
        if file.is_file() and not any(is_hidden(part) for part in file.relative_to(path).parts):
            (found if suffix(file) in SUFFIXES else others).append(file)
    if not found:
        raise UserError(f"{path} holds no file that ends in {', '.join(SUFFIXES)}.")
    if others:
        note(f"{path}: passed over {len(others):,} files of other kinds, such as {others[0].name}")
    return found


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX"))
