"""Excel workbooks: the one visible sheet that holds the table, or the one that the user names."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ...errors import UserError, first_line
from .cells import as_text
from .headers import filled, roles_named
from .opening import MAX_WHOLE_FILE, Reading, whole

_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # Excel stores CR as _x000D_.


def first_rows(sheet: Any) -> list[list[str]]:
    return [[as_text(cell) for cell in row] for row in islice(sheet.values, 30)]


def sheet_rows(path: Path, choose: Callable[[list[Any]], Any]) -> Iterator[Sequence[Any]]:
    """The stored values of the sheet that `choose` picks from all of them."""
    import openpyxl

    content = io.BytesIO(whole(path))
    try:
        if sum(part.file_size for part in zipfile.ZipFile(content).infolist()) > 8 * MAX_WHOLE_FILE:
            raise ValueError("it unpacks to more than 2 GiB")
        sheets = openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # Some programs store a wrong size, which would cut rows off.
        yield from choose(sheets).values
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on the errors of zipfile, zlib and its XML parser.
        raise UserError(f"{path} is not a readable Excel workbook: {first_line(error)}") from None


def _choose_sheet(path: Path, sheets: list[Any], reading: Reading) -> Any:
    def listed(some: list[Any]) -> str:
        return ", ".join(sheet.title for sheet in some)

    def fit(sheet: Any) -> tuple[int, int]:
        rows = first_rows(sheet)
        names = max((roles_named(row, reading) for row in rows), default=0)
        return names, min(max(map(filled, rows), default=0), 2)

    if reading.sheet is not None:
        for sheet in sheets:
            if sheet.title.strip().casefold() == reading.sheet.strip().casefold():
                return sheet
        raise UserError(f'{path} has no sheet "{reading.sheet}". It has: {listed(sheets)}.')
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    fits = [fit(sheet) for sheet in visible]
    best = [sheet for sheet, each in zip(visible, fits, strict=True) if each == max(fits)]
    if len(best) > 1 and any(max(fits)):
        way_out = "Keep one of them." if reading.word_list else "Pass --sheet with one of them."
        raise UserError(f"{path} has a table on more than one sheet: {listed(best)}. {way_out}")
    if len(sheets) > 1:
        reading.note(f'{path}: reading only the sheet "{best[0].title}" of its {len(sheets)}')
    return best[0]


def _unescaped(cell: Any) -> Any:
    if isinstance(cell, str) and "_x00" in cell:
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), cell)
    return cell


def read_excel(path: Path, reading: Reading) -> Iterator[tuple[int, Sequence[Any]]]:
    rows = sheet_rows(path, lambda sheets: _choose_sheet(path, sheets, reading))
    return enumerate(([_unescaped(cell) for cell in row] for row in rows), 1)
