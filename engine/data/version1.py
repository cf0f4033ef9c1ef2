"""How the first release read data. A run that it started resumes with the data that it began with.

`rules.py` chooses these for such a run. No new run uses them, and they must not change: the
digests in `tests/stored/data-v1.json` come from that release.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..config.topics import LabelledData
from ..errors import UserError
from .corpus.lexicon import BUNDLED
from .corpus.sentences import LONG_RUN, LONGEST_RUN, SentenceCoder
from .files import arrow, delimited, excel, hub, json_files, semeval
from .files.cells import as_text
from .files.headers import USUAL, filled, unique_names
from .files.opening import SUFFIXES, Reading, is_hidden, lines, suffix
from .files.tables import Table, from_lines, from_records
from .labelled.examples import Example
from .labelled.paper_tasks import HUB_TASKS, hub_splits, task_files
from .labelled.splits import Splits, data_name, set_aside
from .tokenizer import Tokenizer
from .version2 import TokenizersWords

_NO_LABEL = re.compile(r"|NaN|nan|#N/A|#[A-Z/0]+[!?]")


def _columns_named(cells: Iterable[str], role: str, reading: Reading) -> list[str]:
    def plain(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).casefold()

    asked = getattr(reading, f"{role}_column")
    names = USUAL[role] if asked is None else [plain(asked)]
    return [cell for cell in cells if plain(cell) in names]


def _roles(cells: Sequence[str], reading: Reading) -> int:
    words = [cell for cell in cells if len(cell) < 200 and not cell.strip().isdecimal()]
    return sum(bool(_columns_named(words, role, reading)) for role in USUAL)


def _column(table: Table, role: str, reading: Reading) -> str | None:
    asked, found = getattr(reading, f"{role}_column"), _columns_named(table.columns, role, reading)
    if not found and (asked or "").isdecimal():
        found = table.columns[int(asked) :]
    if role == "text" and (table.plain or (reading.no_header and len(table.columns) == 1)):
        found = table.columns
    if not found and role != "aspect":
        raise UserError(f"{table.name} no longer has the {role} column that this run began with.")
    return next((name for name in found if name.strip() == asked), found[0] if found else None)


def _header(rows: Sequence[Sequence[str]], reading: Reading) -> int:
    counts, named = list(map(filled, rows)), [_roles(row, reading) for row in rows[:30]]
    first_wide = next((i for i, n in enumerate(counts) if n >= min(max(counts), 2)), 0)
    for index, count in enumerate(named):
        narrower_above = max(counts[:index], default=0) < counts[index] or max(counts) == 1
        if count >= 2 or (count and index >= first_wide and narrower_above and max(named) < 2):
            return index
    return first_wide


def _delimited(path: Path, reading: Reading) -> Iterator[list[str]]:
    def cut(text: Iterable[str], separator: str) -> Iterator[list[str]]:
        def are_rows(taken: list[str]) -> bool:
            tabs = {line.count("\t") for line in taken if line.strip()}
            return separator == "\t" and len(tabs) == 1 and 0 not in tabs

        return (cells for _, cells in delimited.records(text, separator, are_rows))

    def fit(separator: str) -> tuple[int, float]:
        if not (rows := list(filter(filled, cut(sample, separator)))):
            return 0, 0
        top = 0 if reading.no_header else _header(rows, reading)
        named = 0 if reading.no_header else _roles(rows[top], reading)
        if separator == delimited.ONE_COLUMN:
            return min(named, 1), 0.75
        width = len(rows[top]) if named else Counter(map(len, rows)).most_common(1)[0][0]
        even = sum(len(row) == width for row in rows[top:]) / len(rows[top:])
        return (named, even + named) if width > 1 else (0, 0)

    text = lines(path, reading)
    sample = list(islice(text, 200))
    separator = max((",;\t|" if suffix(path) == ".csv" else "\t,;|") + "\0", key=fit)
    if sample and re.fullmatch(r"(?i)sep=.", sample[0].rstrip("\r\n")):
        separator, sample[0] = sample[0][4], "\n"
    return cut(chain(sample, text), separator)


def _from_cells(path: Path, rows: Iterable[Sequence[Any]], reading: Reading) -> Table:
    rest = filter(filled, ([as_text(cell) for cell in row] for row in rows))
    if not (first := list(islice(rest, 200))):
        return Table(str(path), [], iter(()))
    top = -1 if reading.no_header else _header(first, reading)
    header = [str(index) for index in range(len(first[0]))] if top < 0 else first[top]
    records = (
        dict(zip(unique_names(header), row, strict=False)) for row in chain(first[top + 1 :], rest)
    )
    used = [
        header[i].strip() or any(filled(row[i : i + 1]) for row in first[top:])
        for i in range(len(header))
    ]
    return Table(
        str(path),
        [name for name, is_used in zip(unique_names(header), used, strict=True) if is_used],
        records,
    )


def read_table(path: Path, reading: Reading, labelled: bool = False) -> Table:
    def best_sheet(sheets: list[Any]) -> Any:
        return max(
            sheets,
            key=lambda s: max((_roles(row, reading) for row in excel.first_rows(s)), default=-1),
        )

    kind = suffix(path)
    if kind in (".jsonl", ".ndjson", ".json"):
        by_line = kind != ".json" or json_files.is_json_lines(path)
        value = (
            json_files.json_lines(path, reading)
            if by_line
            else json_files.json_value(path, reading)
        )
        if isinstance(value, dict):
            value = value.values() if all(isinstance(v, dict) for v in value.values()) else [value]
        items = [value] if isinstance(value, str) else value
        return from_records(
            path, (item if isinstance(item, dict) else {"text": item} for item in items)
        )
    if kind in (".parquet", ".arrow", ".xml"):
        return from_records(
            path, (semeval.semeval_rows if kind == ".xml" else arrow.arrow_rows)(path)
        )
    if kind == ".xlsx":
        return _from_cells(path, excel.sheet_rows(path, best_sheet), reading)
    if kind in (".csv", ".tsv") or labelled or (reading.text_column or "").isdecimal():
        return _from_cells(path, _delimited(path, reading), reading)
    return from_lines(path, (line.rstrip("\r\n") for line in lines(path, reading)))


def data_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return sorted(path.glob("data-*.arrow")) or sorted(path.glob("train/data-*.arrow"))
    return [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file()
        and Path(file.name.lower().removesuffix(".gz")).suffix in set(SUFFIXES) - {".arrow"}
        and not any(map(is_hidden, file.relative_to(path).parts))
    ]


def texts(table: Table, reading: Reading) -> Iterator[str]:
    if table.columns:
        column = str(_column(table, "text", reading))
        yield from (table.text(row, column) for row in table.rows)


def _examples(table: Table, reading: Reading, left_out: Counter[str]) -> Iterator[Example]:
    columns = [
        _column(table, role, reading) for role in ("text", "aspect", "label") if table.columns
    ]
    for row in table.rows:
        cells: Any = [None if column is None else table.text(row, column) for column in columns]
        text, aspect, label = cells
        reasons = {
            "no text": not text,
            "no aspect": aspect == "",
            "no label": _NO_LABEL.fullmatch(label),
            "a spreadsheet's total": label[:1].isdigit()
            and text.casefold() in ("total", "grand total"),
            "the label conflict": aspect and label.casefold() == "conflict",
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            left_out[reason] += 1
        else:
            yield Example(text, aspect, label)


def _labelled_tables(path: Path, reading: Reading) -> Iterator[tuple[Table, Reading]]:
    if folders := sorted(p for p in path.glob("*") if p.is_dir() and not is_hidden(p.name)):
        files = (
            file for folder in folders if folder.name != "unsup" for file in data_files(folder)
        )
        rows = (
            {"text": "".join(lines(file, reading)), "label": file.parent.name} for file in files
        )
        yield from_records(path, rows), Reading()
    else:
        yield from ((read_table(file, reading, True), reading) for file in data_files(path))


def _same_label(label: str) -> str:
    label = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".") or label
    if re.fullmatch(r"[-+]?\d{1,15}([.,]0+)?|[-+]?\d(\.\d+)?e[-+]\d\d", label):
        return as_text(float(label.replace(",", ".")))
    return label


def _same_text(text: str) -> str:
    return " ".join(text.casefold().split())


def load_splits(data: LabelledData, reading: Reading) -> Splits:
    name, task = data_name(data), data.task or (None if data.train else "mr")
    sources: dict[str, Iterable[tuple[Table, Reading]]]
    if task in HUB_TASKS:
        sources = {
            s: [(hub.task_table(HUB_TASKS[task], n), Reading("text", "label"))]
            for s, n in hub_splits(task).items()
        }
    elif task:
        sources = {
            s: _labelled_tables(path, Reading())
            for s, path in task_files(task, data.task_folder).items()
        }
    else:
        named = {split: getattr(data, split) for split in ("train", "valid", "test")}
        sources = {s: _labelled_tables(Path(path), reading) for s, path in named.items() if path}
    left_out: Counter[str] = Counter()
    parts = {
        s: [e for each in tables for e in _examples(*each, left_out)]
        for s, tables in sources.items()
    }
    counts = Counter(example.label for example in parts["train"])
    spellings = {_same_label(s): s for s in sorted(counts, key=lambda s: (counts[s], s))}
    numbered = all(re.fullmatch(r"-?\d+", key) for key in spellings)
    names = {
        key: key if numbered else spellings[key]
        for key in sorted(spellings, key=int if numbered else str)
    }
    if len(names) < 2 or any(
        _same_label(e.label) not in names for part in parts.values() for e in part
    ):
        raise UserError(f"{name} no longer has the labels that this run began with.")
    parts = {
        s: [e._replace(label=names[_same_label(e.label)]) for e in part]
        for s, part in parts.items()
    }
    if "valid" not in parts:
        parts["train"], parts["valid"] = set_aside(name, parts["train"], _same_text)
    seen, test = {_same_text(e.text) for e in parts["train"]}, parts.get("test", [])
    splits = Splits(
        name, list(names.values()), parts["train"], parts["valid"], test, dict(left_out)
    )
    return replace(splits, test_texts_in_train=sum(_same_text(e.text) in seen for e in test))


def _fold(word: str) -> str:
    return word.casefold().replace("’", "'")


def load_lexicon(paths: Sequence[str] | None, note: Callable[[str], None]) -> frozenset[str]:
    words: set[str] = set()
    for path in map(Path, paths) if paths else [BUNDLED]:
        text = (line for line in map(str.strip, lines(path, Reading())) if line[:1] not in "#;")
        fields = (re.split(r"[\t,;]|\s+[-+]?[\d.]+$", line)[0].strip('" ') for line in text)
        entries = [_fold(field) for field in fields if field]
        has_header = entries[:1] in (["word"], ["words"], ["term"], ["token"], ["lemma"])
        words.update(entry for entry in entries[has_header:] if len(entry.split()) == 1)
    return frozenset(words)


class _Codes(TokenizersWords):
    def __init__(self, tokenizer: Tokenizer, lexicon: Collection[str], prefix: str) -> None:
        super().__init__(tokenizer, lexicon, prefix)
        self.tokenizer = tokenizer.build()
        self.tokenizer.encode_special_tokens = True

    def is_sentiment(self, word: str) -> bool:
        return _fold(word) in self.lexicon

    def is_word(self, text: str) -> bool:
        return any(map(str.isalnum, text))

    def unspaced_words(self, text: str) -> Iterator[tuple[int, int]]:
        return iter(())


class Coder(SentenceCoder):
    """All white space is one space, and no added special token is known."""

    codes = _Codes

    def sentences(self, document: str) -> Iterable[str]:
        def spaced(run: re.Match[str]) -> str:
            return " ".join(run[0][i : i + LONGEST_RUN] for i in range(0, len(run[0]), LONGEST_RUN))

        return self.split(LONG_RUN.sub(spaced, document))

    def pieces(self, sentence: str) -> list[str]:
        return sentence.split()


def weight_files(files: list[Path]) -> list[Path]:
    """The files that a model's digest was taken over: any whose names were like the real one's."""
    if not files:
        return files
    folder = files[0].parent
    found = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    return found + list(folder.glob("detection_head.safetensors"))
