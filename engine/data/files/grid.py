"""Rows of cells, from a text file or a sheet, as records under their columns' names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...errors import UserError
from .cells import as_text, is_figure
from .headers import filled, find_header, plain, unique_names
from .opening import Reading

Numbered = tuple[int, Sequence[Any]]  # A row's line number, and its cells.
_TOTALS = {"Total", "TOTAL", "Totals", "Grand Total", "Grand total", "GRAND TOTAL"}


def _is_total(texts: Sequence[str]) -> bool:
    used = [text for text in map(str.strip, texts) if text]
    figures = [text for text in used if text not in _TOTALS]
    return 0 < len(figures) < len(used) and all(map(is_figure, figures))


class Grid:
    """The layout of a table, judged from its `first` rows, of which at least one holds something.

    `separated` says that a separator cut the cells, so that one in a text may have cut too many.
    """

    def __init__(self, name: str, first: list[Numbered], reading: Reading, separated: bool) -> None:
        self._name, self._note, self._separated = name, reading.note, separated
        texts = [[as_text(cell) for cell in cells] for _, cells in first]
        top = find_header(texts, reading)
        self.has_header = top is not None
        self.start = 0 if top is None else top + 1  # The index of the first row of data.
        self.left_out: Counter[str] = Counter()
        body = [row for row in texts[self.start :] if filled(row)]
        if not separated:
            width = max(map(len, texts))
        else:  # With no header, the width of the middle row is the table's.
            width = sorted(map(len, body))[(len(body) - 1) // 2] if top is None else len(texts[top])
        named = [] if top is None else texts[top]
        self._header = header = named + [""] * (width - len(named))
        if top and any(map(filled, texts[:top])):
            self._note(f"{name}: the header is on line {first[top][0]}; passed over the rows above")
        self._columns = {  # Spreadsheets pad a table with empty columns.
            index: column
            for index, column in enumerate(unique_names(header))
            if header[index].strip() or any(filled(row[index : index + 1]) for row in body)
        }
        self.columns = list(self._columns.values())
        self._most_cells = self._widest_allowed(body) if separated else None

    def _widest_allowed(self, body: list[list[str]]) -> int | None:
        """How many cells a row may have, empty ones included. None allows any number of those.

        A separator too many in a text moves the later cells along. Where the last column may be
        empty, the only sign of that is an empty cell too many.
        """
        width, last = (
            max(len(self._header), min(map(len, body), default=0)),
            max(self._columns, default=0),
        )
        may_be_empty = any(not filled(row[last : last + 1]) for row in body if len(row) <= width)
        return width if may_be_empty and len(self.columns) > 1 else None

    def _check_width(self, number: int, texts: list[str]) -> None:
        # A sheet's cell in a column with no name is a note in the margin, and no cut-off text.
        stray = [
            text
            for index, text in enumerate(texts)
            if index >= len(self._header) or (self._separated and index not in self._columns)
        ]
        if filled(stray) or len(texts) > (self._most_cells or len(texts)):
            raise UserError(
                f"Line {number} of {self._name} has {len(texts)} cells where the table has "
                f"{len(self.columns)}. Put quotes round text that holds the separator, or pass "
                "--delimiter (none for one column)."
            )

    def _is_no_data(self, number: int, texts: list[str]) -> bool:
        """Whether a row is a total, or the header of another file that was joined to this one."""
        if min(len(self.columns), len(texts)) < 2:
            return False
        if _is_total(texts):
            self._note(f"{self._name}: left out line {number}, which is a spreadsheet's total")
            self.left_out["a spreadsheet's total"] += 1
            return True
        pairs = zip(texts, self._header, strict=False)
        return self.has_header and all(plain(text) == plain(name) for text, name in pairs)

    def records(self, rows: Iterable[Numbered]) -> Iterator[dict[str, Any]]:
        """A row with no text is written as bare separators, or in one column as a blank line.

        It is kept only if more data follows, since spreadsheets pad a table with such rows.
        """
        names, blanks = self.columns, 0
        all_used = self._separated and len(names) == len(self._header)
        doubtful_starts = {"", self._header[0].strip().casefold()}
        for number, cells in rows:
            # Most rows of a text file are plainly data, which a look at the first cell can show.
            if (
                all_used
                and not blanks
                and len(cells) == len(names)
                and cells[0][:100].lstrip("\ufeff").strip().casefold() not in doubtful_starts
                and _TOTALS.isdisjoint(cells)
            ):
                yield dict(zip(names, cells, strict=True))
                continue
            texts = [as_text(cell) for cell in cells]
            written_empty = self._separated and len(names) == 1 and texts == [""]  # As "".
            if not filled(texts) and not written_empty:
                blanks += len(names) == 1 or (self._separated and len(cells) > 1)
                continue
            self._check_width(number, texts)
            if not self._is_no_data(number, texts):
                yield from (dict.fromkeys(names, "") for _ in range(blanks))
                blanks = 0
                yield {name: cells[i] for i, name in self._columns.items() if i < len(cells)}
