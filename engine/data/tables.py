"""The one reader: any supported file as named columns and a stream of rows."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line
from .columns import as_text, header_row, need_column, roles_named, unique_names
from .delimited import delimited_rows
from .files import MAX_WHOLE_FILE, Reading, lines, opened, suffix, whole

Row = dict[str, Any]


@dataclass
class Table:
    name: str
    columns: list[str]
    rows: Iterator[Row]
    plain: bool = False  # One text a line, blank lines included.

    def text_column(self, reading: Reading) -> str:
        return "text" if self.plain else need_column(self.name, self.columns, "text", reading)

    def text(self, row: Row, column: str) -> str:
        value = row.get(column)
        if isinstance(value, list | dict | bytes):
            raise UserError(
                f'Column "{column}" of {self.name} holds {type(value).__name__} values, not text.'
            )
        text = as_text(value).strip()
        # JSON can spell half a surrogate pair, as in a tweet cut mid-emoji; tokenizers refuse one.
        return text if text.isascii() else text.encode(errors="replace").decode()


def from_records(name: object, records: Iterable[Row]) -> Table:
    rest = iter(records)
    first = list(islice(rest, 1000))
    return Table(str(name), list(dict.fromkeys(chain(*first))), chain(first, rest))


def _from_cells(
    path: Path, numbered: Iterable[tuple[int, Sequence[Any]]], reading: Reading
) -> Table:
    def has_content(cells: Sequence[Any]) -> bool:
        return any(as_text(cell).strip() for cell in cells)

    rest = ((number, cells) for number, cells in numbered if has_content(cells))
    first = list(islice(rest, 200))
    if not first:
        return Table(str(path), [], iter(()))
    if reading.no_header:
        columns = [str(index) for index in range(len(first[0][1]))]
    else:
        texts = [[as_text(cell) for cell in cells] for _, cells in first]
        top = header_row(texts, reading)
        if top:
            reading.note(
                f"{path}: the header is on line {first[top][0]}; passed over the title above"
            )
        # Spreadsheets pad a table with empty columns.
        columns = [
            name
            if texts[top][index].strip()
            or has_content([r[index] for r in texts[top:] if r[index:]])
            else ""
            for index, name in enumerate(unique_names(texts[top]))
        ]
        del first[: top + 1]

    def rows() -> Iterator[Row]:
        for number, cells in chain(first, rest):
            if has_content(cells[len(columns) :]):
                raise UserError(
                    f"Line {number} of {path} has {len(cells)} cells where the table has "
                    f"{len(columns)}. Put quotes round text that holds the separator."
                )
            yield {name: cell for name, cell in zip(columns, cells, strict=False) if name}

    return Table(str(path), [name for name in columns if name], rows())


def _record(value: Any, where: str) -> Row:
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        raise UserError(f"{where} is not a JSON object.")
    return value


def _json_lines(path: Path, reading: Reading) -> Iterator[Row]:
    for number, line in enumerate(lines(path, reading.encoding), 1):
        if line.strip():
            try:
                yield _record(json.loads(line), f"Line {number} of {path}")
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"Line {number} of {path} is not JSON: {first_line(error)}"
                ) from None


def _json(path: Path, reading: Reading) -> Iterator[Row]:
    """A list of records, BERT-PT's map from ids to records, or JSON Lines under this suffix."""
    with opened(path, "rt", encoding="latin-1") as file:
        start = [line.strip() for line in file.read(2**20).splitlines() if line.strip()]
    if len(start) > 1 and start[0].endswith("}") and start[1].startswith("{"):
        yield from _json_lines(path, reading)
        return
    try:
        content = whole(path).decode(reading.encoding).removeprefix("\ufeff")
        value = json.loads(content) if content.strip() else []
    except (ValueError, LookupError, RecursionError) as error:
        raise UserError(
            f"{path} is not JSON in the encoding {reading.encoding}: {first_line(error)}"
        ) from None
    if isinstance(value, dict) and all(isinstance(v, dict) for v in value.values()):
        value = list(value.values())
    for index, item in enumerate(value if isinstance(value, list) else [value]):
        yield _record(item, f"Item {index} of {path}")


def _parquet(path: Path, reading: Reading) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with opened(path, "rb") as file:
            for batch in pyarrow.parquet.ParquetFile(file, buffer_size=2**20).iter_batches(1024):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {first_line(error)}") from None


def _semeval(path: Path, reading: Reading) -> Iterator[Row]:
    from defusedxml import DefusedXmlException, ElementTree

    try:
        root = ElementTree.fromstring(whole(path))
    except DefusedXmlException:
        raise UserError(
            f"{path} declares XML entities, which SemEval files do not. Remove them."
        ) from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not well-formed XML: {error}") from None
    if root.find(".//aspectTerm") is None:
        raise UserError(f"{path} has no <aspectTerm>, so it is not SemEval-2014 Task 4 XML.")
    for sentence in root.iter("sentence"):
        for term in sentence.iter("aspectTerm"):
            yield {
                "id": sentence.get("id"), "text": sentence.findtext("text"),
                "aspect": term.get("term"), "polarity": term.get("polarity"),
            }  # fmt: skip


def _excel(path: Path, reading: Reading) -> Iterator[tuple[int, Sequence[Any]]]:
    import zipfile

    import openpyxl

    def names_found(sheet: Any) -> int:
        top = islice(sheet.iter_rows(values_only=True), 30)
        return max((roles_named([as_text(c) for c in row], reading) for row in top), default=-1)

    content = io.BytesIO(whole(path))
    try:
        if sum(part.file_size for part in zipfile.ZipFile(content).infolist()) > 8 * MAX_WHOLE_FILE:
            raise ValueError("it unpacks to more than 2 GiB")
        sheets = openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # Some programs store a wrong size, which would cut rows off.
        sheet = max(sheets, key=names_found)
        if len(sheets) > 1:
            reading.note(f'{path}: reading only the sheet "{sheet.title}" of its {len(sheets)}')
        yield from enumerate(sheet.iter_rows(values_only=True), 1)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise UserError(f"{path} is not a readable Excel workbook: {first_line(error)}") from None


_RECORDS = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".parquet": _parquet,
    ".xml": _semeval,
}


def read_table(path: Path, reading: Reading, *, labelled: bool = False) -> Table:
    """A file of no known kind is plain text, unless it must have columns."""
    kind = suffix(path)
    if kind in _RECORDS:
        return from_records(path, _RECORDS[kind](path, reading))
    if kind == ".xlsx":
        return _from_cells(path, _excel(path, reading), reading)
    if kind in (".xls", ".ods"):
        raise UserError(
            f"{path} is a kind of workbook that can't be read. Save it as .xlsx or CSV."
        )
    if kind in (".csv", ".tsv") or labelled or (reading.text_column or "").isdecimal():
        return _from_cells(path, delimited_rows(path, reading), reading)
    texts = ({"text": line.rstrip("\r\n")} for line in lines(path, reading.encoding))
    return Table(str(path), ["text"], texts, plain=True)
