"""What `predict` writes, read back by other libraries."""

import csv
from datetime import UTC, date, datetime

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape

from engine import predict
from engine.data.files import typed_output
from engine.data.files.output import row_writer
from engine.errors import UserError

from ..support import run

AWKWARD = [
    "=1+1",
    "#N/A",
    "007",
    " a ",
    "a\r\nb\x00\x1b",
    "_x000D_",
    "_x0041\r",
    "TRUE",
    "\ufffe😀",
]


def written(path, rows):
    with row_writer(path, list(rows[0])) as write:
        for row in rows:
            write(row)
    return path


@given(st.lists(st.text(min_size=1), min_size=1, max_size=5))
@example(AWKWARD)
def test_text_comes_back_exactly_and_as_text(tmp_path_factory, texts):
    folder, rows = tmp_path_factory.mktemp("out"), [{"=text": text} for text in texts]
    assert pyarrow.parquet.read_table(written(folder / "a.parquet", rows)).to_pylist() == rows
    cells = [cell for (cell,) in openpyxl.load_workbook(written(folder / "a.xlsx", rows)).active]
    assert [unescape(cell.value) for cell in cells] == ["=text", *texts]
    assert {cell.data_type for cell in cells} == {"s"}


def test_a_column_keeps_its_type_unless_a_later_row_breaks_it(tmp_path, monkeypatch):
    monkeypatch.setattr(typed_output, "_ROWS_A_GROUP", 1)
    moment = datetime(2020, 1, 2, 3, 4)
    columns = {
        "id": ([2**60 + 1, 2], None),
        "number": ([1, 0.5], None),
        "late": ([None, True], None),
        "when": ([moment, None], None),
        "day": ([date(2020, 1, 2), None], None),
        "tags": ([[], ["a"]], None),
        "mixed": ([1, "a"], ["1", "a"]),
        "inexact": ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        "zoned": ([moment.replace(tzinfo=UTC), None], ["2020-01-02 03:04:00+00:00", None]),
        "nested": ([{"a": 1}, "\ud83d"], ['{"a": 1}', "\\ud83d"]),
    }
    rows = [{name: given[n] for name, (given, _) in columns.items()} for n in range(2)]
    found = pyarrow.parquet.read_table(written(tmp_path / "a.parquet", rows)).to_pydict()
    assert found == {name: stored or given for name, (given, stored) in columns.items()}
    _, first, _ = openpyxl.load_workbook(written(tmp_path / "a.xlsx", rows)).active.values
    assert first[:4] == (str(2**60 + 1), 1, None, moment)


def test_excel_refuses_what_it_would_cut(tmp_path):
    with pytest.raises(UserError, match='40,000 characters of "text" in row 3'):
        written(tmp_path / "a.xlsx", [{"text": "a"}, {"text": "a" * 40_000}])
    assert not any(tmp_path.iterdir())


def test_each_label_has_a_column_of_scores(flags, tmp_path):
    run(f"{flags['finetune']} --epochs 1", tmp_path / "run")
    (source := tmp_path / "in.csv").write_text("text,score_positive\n=a good film,x\n,y\n")
    for name in ("out.csv", "out.parquet"):
        predict.main(
            [f"--model={tmp_path}/run/model", f"--input={source}", f"--output={tmp_path / name}"]
        )
    first, empty = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    scores = ["scores", "score_negative", "score_positive"]
    assert list(first) == ["text", "input_score_positive", "label", *scores]
    assert first["text"] == "=a good film" and empty["score_negative"] is None
    assert first["score_negative"] + first["score_positive"] == pytest.approx(1)
    sheet, _ = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert float(sheet["score_positive"]) == first["score_positive"]
    assert sheet["score_positive"] in sheet["scores"]
