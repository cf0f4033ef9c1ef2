"""Opens users' files, packed or not, as lines of text or as bytes."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

from ...config.topics import FileOptions
from ...errors import UserError, first_line

ASSETS = Path(__file__).parents[2] / "assets"
STDIN = Path("-")
MAX_ROW = 10_000_000  # characters
MAX_WHOLE_FILE = 256 * 2**20  # bytes, for formats that cannot be read row by row
TEXT_SUFFIXES = (".txt", ".text")
SUFFIXES = (
    *TEXT_SUFFIXES,
    ".csv",
    ".tsv",
    ".jsonl",
    ".ndjson",
    ".json",
    ".parquet",
    ".arrow",
    ".xlsx",
    ".xml",
)
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_PAPERWORK = (
    "license",
    "licence",
    "copying",
    "copyright",
    "notice",
    "citation",
    "changelog",
    "authors",
    "requirements",
    "dataset_info",
    "dataset_infos",
    "dataset_dict",
    "dataset_metadata",
)
_PACKINGS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zip": "zip"}


@dataclass(frozen=True)
class Reading(FileOptions):
    """How to read files, and where to say what was chosen or passed over."""

    remembered: Mapping[str, str] = field(default_factory=dict)  # Training's column for each role.
    problem: str = "auto"  # What the labels are, if that is known.
    word_list: bool = False  # A lexicon has comment lines, and other names in its header.
    note: Callable[[str], None] = field(default=print, repr=False)

    @classmethod
    def of(cls, options: FileOptions, note: Callable[[str], None]) -> Reading:
        return cls(**asdict(options), note=note)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX"))


def is_paperwork(name: str) -> bool:
    """Whether a file's name says that it describes the data beside it."""
    stem = name.lower().partition(".")[0].replace("-", "_")
    return stem.startswith(("readme", "read_me")) or stem.endswith("_readme") or stem in _PAPERWORK


def _only_member(path: Path) -> str:
    with _unpacking(path), zipfile.ZipFile(path) as archive:
        members = [Path(entry.filename) for entry in archive.infolist() if not entry.is_dir()]
    names = [
        member.as_posix()
        for member in members
        if not is_paperwork(member.name) and not any(map(is_hidden, member.parts))
    ]
    if len(names) != 1:
        raise UserError(
            f"{path} is a zip archive of {len(names):,} files. Unzip it, and pass the folder or "
            "one of its files."
        )
    return names[0]


def suffix(path: Path) -> str:
    """The suffix that tells the format: `.csv` for `a.CSV.gz`, and for a zip of one CSV file."""
    if path.suffix.lower() == ".zip" and path.is_file():
        path = Path(_only_member(path))
    elif path.suffix.lower() in _COMPRESSED:
        path = Path(path.stem)
    return path.suffix.lower()


@contextmanager
def _unpacking(path: Path) -> Iterator[None]:
    packing = _PACKINGS.get(path.suffix.lower())
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        # A decompressor's OSError has no error number, unlike one from the system.
        if packing is None or getattr(error, "errno", None):
            raise
        raise UserError(f"{path} is not a whole {packing} file: {first_line(error)}") from None


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    if path != STDIN and not path.exists():
        raise UserError(f"{path} does not exist.")
    with _unpacking(path), ExitStack() as stack:
        if path == STDIN:
            file: Any = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
        elif path.suffix.lower() == ".zip":
            try:
                file = stack.enter_context(zipfile.ZipFile(path)).open(_only_member(path))
            except RuntimeError as error:  # It has a password, or an unusual compression.
                raise UserError(f"{path} can't be unzipped here: {first_line(error)}") from None
        else:
            file = _COMPRESSED.get(path.suffix.lower(), open)(path, "rb")
        yield stack.enter_context(file)


def _not_text(path: Path, reading: Reading) -> UserError:
    if path.is_file() and path.suffix.lower() != ".zip" and zipfile.is_zipfile(path):
        return UserError(
            f"{path} is a zip archive, not text. Give it the suffix .zip, or .xlsx if it is an "
            "Excel workbook, or save its content as CSV or text."
        )
    advice = (
        "Save the word list as UTF-8."
        if reading.word_list
        else "Pass --encoding, such as cp1252 or utf-16."
    )
    return UserError(f"{path} is binary, or not in the encoding {reading.encoding}. {advice}")


def lines(path: Path, reading: Reading) -> Iterator[str]:
    """Lines with their ends. Only CR and LF end one: `splitlines` would also cut at U+0085."""
    encoding = reading.encoding
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        with opened(path) as raw, io.TextIOWrapper(raw, codec, newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
                if "\0" in line:
                    # UTF-16 has a NUL in most characters, and binary data other control codes too.
                    rest = "".join(line.replace("\0", "").split())
                    if line.count("\0") < len(line) / 4 and rest.isprintable():
                        raise UserError(
                            f"Line {number} of {path} holds a NUL character. Remove it."
                        )
                    raise _not_text(path, reading)
                if len(line) > MAX_ROW:
                    raise UserError(
                        f"Line {number} of {path} is over {MAX_ROW:,} characters. Split it."
                    )
                yield line
    except UnicodeError:
        raise _not_text(path, reading) from None
    except LookupError:
        raise UserError(f"--encoding {encoding} is not a text encoding. Try cp1252.") from None


def whole(path: Path) -> bytes:
    with opened(path) as file:
        content = file.read(MAX_WHOLE_FILE + 1)
    if len(content) > MAX_WHOLE_FILE:
        raise UserError(f"{path} is over {MAX_WHOLE_FILE >> 20} MiB. Save it as JSON Lines or CSV.")
    return content
