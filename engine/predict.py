"""`python -m engine.predict`"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .batching import batched_by_size
from .data.files.opening import STDIN, Reading
from .data.files.output import check_output, is_tabular, row_writer
from .data.files.tables import Row, Table, from_lines, read_table
from .data.labelled.columns import MissingColumn, aspect_column, described, text_column
from .errors import UserError, run_command
from .inference.commands import model_parser, note, open_classifier
from .progress import CHARACTERS_AN_UPDATE, texts_bar
from .tasks.task import distinct

if TYPE_CHECKING:
    from .inference.model import Model

_ROWS = 4096  # The most that are held at once.


def _size(row: Row) -> int:
    characters = sum(len(value) for value in row.values() if isinstance(value, str))
    return max(characters, CHARACTERS_AN_UPDATE // _ROWS)


def _predict(
    model: Model,
    table: Table,
    reading: Reading,
    aspect: str | None,
    by_word: Mapping[str, Callable[..., list[Any]]],
    output: Path | None,
) -> None:
    column, terms_column = text_column(table, reading), None
    if aspect is None and model.inputs.aspects is not False:
        terms_column = aspect_column(table, column, reading)
        if model.inputs.aspects and terms_column is None:
            raise UserError(
                f"{MissingColumn(table, 'aspect')} --aspect gives every text one aspect."
            )
    if not table.plain:
        note(f"{table.name}: {described(table, {'text': column, 'aspect': terms_column})}")
    elif reading.text_column:
        note(f"{table.name} has no columns, so each line is one text")
    spread = is_tabular(output) and "scores" in model.task.keys
    score_columns = {label: f"score_{label}" for label in distinct(model.labels) if spread}
    added = [*model.task.keys, *score_columns.values(), *by_word]

    def kept(name: str) -> str:
        """An input column keeps its values when a result takes its name."""
        new = name
        while new in added or (new != name and new in table.columns):
            new = f"input_{new}"
        return new

    count = empty = 0
    columns = [*map(kept, table.columns), *added]
    # On a terminal, the results themselves show the progress.
    bar = texts_bar("predict", hidden=output is None and sys.stdout.isatty())
    with row_writer(output, columns) as write, bar:
        for rows in batched_by_size(table.rows, _size, CHARACTERS_AN_UPDATE):
            texts = [table.text(row, column) for row in rows]
            terms = [
                aspect or (table.text(row, terms_column) if terms_column else "") for row in rows
            ]
            with_aspects = bool(aspect or terms_column)
            usable = [n for n, text in enumerate(texts) if text and (terms[n] or not with_aspects)]
            inputs: Any = (
                [texts[n] for n in usable],
                [terms[n] for n in usable] if with_aspects else None,
            )
            results = dict(zip(usable, model.predict(*inputs), strict=True))
            for result in results.values():
                result |= {name: result["scores"][label] for label, name in score_columns.items()}
            for name, words_of in by_word.items():
                for n, words in zip(usable, words_of(*inputs), strict=True):
                    results[n][name] = words
            for n, row in enumerate(rows):
                write(
                    {kept(name): value for name, value in row.items()}
                    | results.get(n, dict.fromkeys(added))
                )
            count, empty = count + len(rows), empty + len(rows) - len(usable)
            bar.update(len(rows))
    for remark in model.remarks():
        note(remark)
    unlabelled = f", of which {empty:,} have no text or aspect and so no label" if empty else ""
    note(f"{count:,} rows{unlabelled}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser(
        "predict", "Label texts: those given, a file's, or lines on standard input."
    )
    parser.add_argument("texts", nargs="*", metavar="TEXT")
    parser.add_argument(
        "--input", type=Path, metavar="F", help="a file, in any format that training reads"
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="F",
        help="F.jsonl, F.csv, F.parquet or F.xlsx (JSON Lines on standard output)",
    )
    parser.add_argument("--aspect", metavar="S", help="one aspect for every text")
    parser.add_argument(
        "--weights", action="store_true", help="add each word's weight (bilstm-attention)"
    )
    parser.add_argument(
        "--explain", action="store_true", help="add each word's part in the prediction"
    )
    arguments = parser.parse_intermixed_args(argv)
    if arguments.texts and arguments.input:
        raise UserError("Give texts or --input, not both.")
    if not arguments.texts and not arguments.input and sys.stdin.isatty():
        raise UserError("Give texts, --input FILE, or lines on standard input.")
    source = None if arguments.texts else arguments.input or STDIN
    check_output(arguments.output, source)
    model, reading = open_classifier(arguments)
    table = (
        read_table(source, reading) if source else from_lines("the command line", arguments.texts)
    )
    if not table.columns:
        raise UserError(f"{table.name} is empty.")
    by_word = {"weights": model.attention} if arguments.weights else {}
    by_word |= {"explanation": model.explain} if arguments.explain else {}
    _predict(model, table, reading, arguments.aspect, by_word, arguments.output)


if __name__ == "__main__":
    run_command(main)
