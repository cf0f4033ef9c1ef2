"""Labelled files as people save them."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.data.files.opening import Reading
from engine.data.files.tables import read_table
from engine.data.labelled.examples import held_out_tables, need_examples, read_examples
from engine.errors import UserError

from ..support import splits_of

ROWS = [
    ("null", "good"),
    ("NA", "bad"),
    ("007", "good"),
    ('she said "no", twice; really', "bad"),
    ("two\nlines", "good"),
    ("café\x85 ☕", "bad"),
    ("text", "good"),
]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def read(path, **how):
    reading = Reading(note=lambda _: None, **how)
    data = need_examples(read_examples(path, held_out_tables(path, "test", reading)))
    return [(e.text, e.label) for e in data.examples]


def delimited(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("above", [[], [["Reviews, March"], []], [["Export", ""], ["", ""]]])
@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_delimited_files(separator, above, start, end, tmp_path):
    rows = [*above, ("Review Text", " SENTIMENT"), *ROWS[:3], (), ("", ""), *ROWS[3:]]
    path = tmp_path / "Data.CSV"
    path.write_bytes((start + delimited(rows, delimiter=separator, lineterminator=end)).encode())
    assert read(path) == ROWS


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1).filter(
            str.strip
        ),
        min_size=1,
    )
)
def test_any_text_survives_csv(tmp_path, texts):
    (path := tmp_path / "a.csv").write_bytes(
        delimited([("text", "label"), *((t, "x") for t in texts)]).encode()
    )
    assert [text for text, _ in read(path)] == [text.strip() for text in texts]


def test_every_other_format(tmp_path):
    import openpyxl
    import pyarrow.parquet

    lines = "\ufeff" + "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
    (tmp_path / "a.jsonl").write_bytes(lines.encode())
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (tmp_path / "a.json").write_text(json.dumps(RECORDS, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    for row in [("A title",), (), ("Text", "Label"), *ROWS]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    for path in tmp_path.iterdir():
        assert read(path) == ROWS, path.name
    assert read(tmp_path) == ROWS * 5


def test_a_folder_for_each_class(tmp_path):
    for number, (text, label) in enumerate([*ROWS, ("not labelled", "unsup")]):
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / f"{number}.txt").write_bytes(text.encode())
    assert sorted(read(tmp_path)) == sorted(ROWS)


def test_stray_quotes_swallow_no_rows(tmp_path):
    rows = [('"An open quote', "0"), ("plain", "1"), ('a 5" disk', "0"), ('it ends"', "1")]
    (path := tmp_path / "a.txt").write_text("".join(f"{text}\t{label}\n" for text, label in rows))
    assert read(path, no_header=True, text_column="0", label_column="1") == rows


def test_only_line_ends_end_a_line(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"wait\x85 for it\rtwo\x0cparts\r\nlast")
    assert len(list(read_table(path, Reading(encoding="latin-1")).rows)) == 3
    with pytest.raises(UserError, match="--encoding"):
        list(read_table(path, Reading()).rows)


def test_files_as_found(real_data):
    assert (
        len(
            read(
                real_data / "as_found/imdb_labelled.txt",
                no_header=True,
                text_column="0",
                label_column="1",
            )
        )
        == 1000
    )
    for path in real_data.glob("as_found/rt-polarity.*"):
        assert len(list(read_table(path, Reading(encoding="latin-1")).rows)) == 300
    for task, count in (("lap14", 638), ("res14", 1120)):
        assert len(splits_of(task=task, task_folder=real_data / "semeval14").test) == count


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,stars\n1,5\n2,4\n", "no column that holds a text. It has: id, stars"),
        ("text,review,label\nGood tea,Bad cake,c\n", "more than one column.*text, review"),
        ("text,label\nwell, fine,good\nx,bad\n", "Line 2 .* has 3 cells"),
        ("text,label\n", "no row"),
    ],
)
def test_unclear_files_get_a_message(content, message, tmp_path):
    (path := tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        read(path)


def test_labels_are_merged_and_rows_are_counted(tmp_path):
    rows = [
        ("text", "label"),
        *((f"t{n}", ["Positive ", "positive", "positive", "bad"][n % 4]) for n in range(40)),
    ]
    (train := tmp_path / "train.csv").write_text(delimited([*rows, ("", "bad"), ("x", "")]))
    (test := tmp_path / "test.csv").write_text("text,label\nT0,POSITIVE\nnew,bad\n")
    splits = splits_of(train=train, test=test)
    assert splits.labels == ["bad", "positive"] and splits.left_out == {
        "no text": 1,
        "no label": 1,
        "a held-out text": 1,
    }
    assert (len(splits.train), len(splits.valid), splits.test_texts_in_train) == (35, 4, 1)
    test.write_text("text,label\nnew,neutral\n")
    with pytest.raises(UserError, match="never saw: neutral"):
        splits_of(train=train, test=test)


def test_numbers_as_labels_however_a_spreadsheet_wrote_them(tmp_path):
    labels = [
        "1",
        "1.0",
        "1.000000000000000000e+00",
        "１",
        "10",
        "+10",
        "-1",
        "NaN",
        "#DIV/0!",
        "#N/A",
    ]
    rows = [("text", "stars"), *((f"t{n}", label) for n, label in enumerate(labels)), ("Total", 23)]
    (train := tmp_path / "train.csv").write_bytes(delimited(rows).encode())
    splits = splits_of(train=train)
    assert splits.labels == ["-1", "1", "10"]
    assert splits.left_out == {"no label": 3, "a spreadsheet's total": 1}


def test_semeval_and_bert_pt_keep_a_sentence_on_one_side(tmp_path):
    terms = [
        (f"a b c in sentence {n}", t, p)
        for n in range(30)
        for t, p in (("a", "positive"), ("b", "negative"), ("c", "conflict"))
    ]
    xml = "".join(
        f'<sentence><text>{s}</text><aspectTerms><aspectTerm term="{t}" polarity="{p}"/></aspectTerms></sentence>'
        for s, t, p in terms
    )
    (tmp_path / "Laptop_Train.xml").write_text(f"<sentences>{xml}</sentences>")
    records = {
        n: {"sentence": f"{s}!", "term": t, "polarity": p} for n, (s, t, p) in enumerate(terms)
    }
    (tmp_path / "laptop_test.json").write_text(json.dumps(records))
    splits = splits_of(task="lap14", task_folder=tmp_path)
    marked = [e._replace(text=f"{e.text}!") for e in splits.train + splits.valid]
    assert sorted(marked) == sorted(splits.test)
    assert splits.left_out == {"the label conflict": 60}
    assert splits.valid and {e.text for e in splits.valid}.isdisjoint(e.text for e in splits.train)


@pytest.mark.parametrize("task", ["sst5", "imdb", "yelp2", "yelp5"])
def test_hub_tasks_keep_their_class_names(task, monkeypatch):
    import datasets

    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["neg", "pos"])
    )

    def load_dataset(name, config, split, streaming):
        columns = {"text": [f"{split} {n}" for n in range(20)], "label": [0, 1] * 10}
        return datasets.Dataset.from_dict(columns, features).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    splits = splits_of(task=task)
    assert splits.labels == ["neg", "pos"] and splits.test[1] == ("test 1", None, "pos")
    assert splits.valid[0].text.startswith("validation" if task == "sst5" else "train")
