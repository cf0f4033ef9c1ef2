"""The one table reader: every row, whole, or a message with the line."""

import bz2
import csv
import io
import json
import lzma
import re
import zipfile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from engine.data.corpus.lexicon import load_lexicon
from engine.data.files.opening import ASSETS, Reading
from engine.data.files.tables import read_table
from engine.errors import UserError

from ..support import CASES

ROWS = [["Good tea", "1"], ["Bad chair", "0"], ["Fine lamp", "1"]]
CLEAN = "text,label\n" + "".join(f"{text},{label}\n" for text, label in ROWS)


def cells(path, **how):
    table = read_table(path, Reading(note=lambda _: None, **how))
    return [[str(row.get(name, "")) for name in table.columns] for row in table.rows]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        (
            "stray-quotes.csv",
            ['"Great kettle', "Dull lamp", "Fine chair", 'The screen is 15"', "Good tea", "Bad"],
        ),
        ("one-column.csv", (CASES / "one-column.csv").read_text().splitlines()),
        ("headerless.csv", ["A fine film", "Dull stuff", "Good tea"]),
        ("blank-row.csv", ["Good", "", "Bad", "", "Fine"]),
        ("table.txt", ["Good tea", "Bad chair"]),
        ("repeated-header.csv", ["Good", "Bad", "Fine", "Poor"]),
        ("pandas-default.json", ["Good", "Bad"]),
        ("carriage-return.xlsx", ["Good food.\r\nSlow staff."]),
        ("hidden-sheet.xlsx", ["Good", "Bad"]),
    ],
)
@pytest.mark.parametrize("how", [{}, {"text_column": "0"}])
def test_files_that_are_easy_to_misread(name, texts, how):
    assert [row[0] for row in cells(CASES / name, **how)] == texts


@pytest.mark.parametrize(
    "content",
    [
        CLEAN + "\ufeffTEXT,Label\n",
        "```csv\n" + CLEAN + "```\n",
        "sep=|\n" + CLEAN.replace(",", "|"),
        "Exported,2020-01-02\nBy,Sales team\n\n" + CLEAN.replace("text,label", "Remark,Liked"),
        "Survey of March\n\n"
        + CLEAN.replace("text,label", "What did you think of it?,Would return"),
        CLEAN.replace("text,label", "0,1"),
        "Details,Values\n" + CLEAN.replace("text,label", "Said,Liked"),
        CLEAN + "Total,2\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("1\n", "1,\n", 1),
        CLEAN.partition("\n")[2],
        CLEAN.partition("\n")[2].replace(",", ";"),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_table_reads_the_same_under_either_suffix(content, name, saved):
    assert cells(saved(content, name)) == ROWS


@pytest.mark.parametrize(
    "lines",
    [
        ["Good, very good", "Bad, very bad", "Fine, really"],
        ["Review, please", "Good tea, thanks", "Bad chair, sorry"],
        ["text", '"Good" tea', "", "It cost 1,000 pounds"],
        ["I came; I saw", "I left; I slept"],
        ["\tAn indented line.", "\tAnd another one."],
        ["Good tea,1"],
    ],
)
def test_prose_is_not_taken_for_a_table(lines, saved):
    assert cells(saved("\n".join(lines), "a.txt")) == [[line] for line in lines]


@pytest.mark.parametrize("separator", ",;|")
@pytest.mark.parametrize("text_first", [True, False])
def test_stray_quotes_in_any_layout(separator, text_first, saved):
    texts = ["Good tea", '"Great kettle', "Dull lamp", 'It is 15"', "Bad", "Fine"]
    rows = [["text", "label"], *([text, str(n % 2)] for n, text in enumerate(texts))]
    rows = [row if text_first else row[::-1] for row in rows]
    assert cells(saved("\n".join(map(separator.join, rows)))) == rows[1:]


_SAMPLE = (ASSETS / "mr/valid.tsv").read_text("utf-8").split("\n")
SENTENCES = [line.split("\t")[1].replace(" ,", ",") for line in _SAMPLE if " , " in line]
PROSE = st.lists(
    st.sampled_from(["Good tea", ", ", ",", "\n", '"', "1,000", "; ", "no"]), min_size=1
)


@given(
    st.lists(st.tuples(PROSE.map("".join), st.sampled_from(["pos", "neg"])), min_size=1),
    st.sampled_from(",;\t"),
    st.permutations(range(3)),
)
def test_a_well_formed_file_is_taken_at_its_word(tmp_path, records, separator, order):
    records = [("One line\nand another", "pos"), *records]
    rows = [("text", "label", "id"), *((*record, str(n)) for n, record in enumerate(records))]
    rows = [[row[index] for index in order] for row in rows]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    (path := tmp_path / "a.csv").write_bytes(text.getvalue().encode())
    assert cells(path) == rows[1:]


@given(st.lists(st.sampled_from(SENTENCES), min_size=1, max_size=6))
def test_a_few_lines_of_real_prose_are_no_table(tmp_path, lines):
    (path := tmp_path / "a.txt").write_text("\n".join(lines), "utf-8")
    assert cells(path) == [[line] for line in lines]


@pytest.mark.parametrize(
    "content",
    [
        (CASES / "unquoted-comma.csv").read_text(),
        "Good tea,1\nSlow, but fine,1\nBad chair,0\nDull,0\n",
    ],
)
def test_an_unquoted_comma_is_reported_with_its_line(content, saved):
    with pytest.raises(UserError, match=r"Line 2 of .* cells.*--delimiter"):
        cells(saved(content))


JUNK = [
    "text",
    "term",
    ",",
    ";",
    "\t",
    "\n",
    "\n",
    "\r",
    '"',
    "Good tea",
    "1",
    " ",
    "#",
    "Total",
    "好",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(JUNK), max_size=30), st.sampled_from(["a.csv", "a.txt"]))
@example(["a\n", "b\n", "c\n", "d\n", "\n", "term\n", ","], "a.csv")
def test_any_text_gives_rows_or_a_message(saved, parts, name):
    try:
        rows = cells(saved("".join(parts), name))
    except UserError as error:
        assert re.search(r"Line \d+ of", str(error))
    else:
        assert len(rows) <= len("".join(parts).splitlines())


def test_an_empty_row_keeps_its_place_and_padding_does_not(saved):
    content = ",\n" * 3005 + "text,label\nGood tea,1\n,\n\nBad chair,0\n,\n,\n"
    assert cells(saved(content), delimiter=",") == [ROWS[0], ["", ""], ROWS[1]]
    assert cells(saved(content[6000:])) == [ROWS[0], ["", ""], ROWS[1]]


def test_the_delimiter_can_be_given(saved):
    assert cells(saved(CLEAN.replace(",", "~")), delimiter="~") == ROWS
    assert cells(saved("Good, 1\nBad, 0\n"), delimiter="none") == [["Good, 1"], ["Bad, 0"]]
    assert cells(saved("a,b\tc d\ne,f\tg h\n"), delimiter="tab", no_header=True)[1] == [
        "e,f",
        "g h",
    ]
    prose = ["I came; I saw", "Good tea", "Bad chair"]  # The flag is meant for another file.
    assert cells(saved("\n".join(prose), "a.txt"), delimiter=";") == [[line] for line in prose]
    with pytest.raises(UserError, match="one character"):
        cells(saved(CLEAN), delimiter="comma and tab")


@pytest.mark.parametrize(
    "orient", ["columns", "records", "index", "split", "table", "values", "list", "wrapped"]
)
def test_json_in_every_layout(orient, saved):
    frame = pytest.importorskip("pandas").read_csv(io.StringIO(CLEAN))
    others = {
        "list": frame.to_dict("list"),
        "wrapped": {"count": 3, "rows": frame.to_dict("records")},
    }
    content = json.dumps(others[orient]) if orient in others else frame.to_json(orient=orient)
    assert [row[-2:] for row in cells(saved(content, "a.json"))] == ROWS


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, CLEAN)
    return content.getvalue()


def test_packed_files(saved):
    assert cells(saved(zipped("a/b.csv", "README.txt", "__MACOSX/a/._b.csv"), "a.zip")) == ROWS
    assert cells(saved(bz2.compress(CLEAN.encode()), "a.csv.bz2")) == ROWS
    assert cells(saved(lzma.compress(CLEAN.encode()), "a.csv.xz")) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", zipped("a.csv", "b.csv"), "zip archive of 2 files"),
        ("a.csv", zipped("a.csv"), "is a zip archive"),
        ("a.zip", zipped("a.csv")[:50], "not a whole zip file"),
        ("a.csv.bz2", b"text", "not a whole bzip2 file"),
        ("a.tar.gz", b"", "an archive"),
        ("a.txt", b"Good tea\t1\nBad chair\0\t0\n", "Line 2 .* NUL"),
        ("a.pkl", b"", "a pickle"),
        ("a.xlsx", zipped("a.csv"), "not a readable Excel workbook"),
        ("a.parquet", b"text", "not a readable Parquet file"),
        ("a.json", b'{"text": ["a"], "label": []}', "lengths differ"),
        ("a.jsonl", b'{"text": "a"}\n3\n', "Item 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(name, content, message, saved):
    with pytest.raises(UserError, match=message):
        cells(saved(content, name))


def test_two_sheets_with_a_table_are_a_question(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["These are notes."])
    for title, rows in (("March", ROWS[:1]), ("April", ROWS)):
        sheet = book.create_sheet(title)
        for row in [["text", "label"], *rows]:
            sheet.append(row)
    book.save(path := tmp_path / "a.xlsx")
    with pytest.raises(UserError, match=r"March, April\. Pass --sheet"):
        cells(path)
    assert cells(path, sheet="april") == ROWS
    assert cells(CASES / "hidden-sheet.xlsx", sheet="old")[0][0] == "OLD a"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", (CASES / "lexicon-indexed.csv").read_text()),
        ("a.json", (CASES / "lexicon.json").read_text()),
        ("a.txt", "good, bad"),
        ("a.csv", "good,bad"),
        ("a.txt", "good;bad;\n"),
        ("a.txt", "Word\ngood\nbad\n"),
        ("a.txt", "good 1\nbad -1,5\n"),
        ("a.tsv", "good\t1\nbad\t(1)\nTotal\t0\n"),
        ("a.jsonl", '[\n{"word": "good"},\n{"word": "bad"}\n]'),
        ("a.csv", "1,good\n-1,bad\n"),
        ("a.csv", "good,positive\nbad,negative\n"),
        ("a.csv", ";word;score\n0;good;0,5\n1;bad;-0,5\n"),
        ("a.csv", "My list\n\nPolarity,Term\npositive,good\nnegative,bad\n"),
        ("a.csv", "Palabra,Valor\ngood,1\nbad,-1\n"),
        ("a.txt", "good\tjoy\t1\ngood\tanger\t0\nbad\tjoy\t0\nbad\tanger\t1\n"),
        ("a.txt", "good\t1.9\t0.9\t[2, 1]\nbad\t-2.5\t0.6\t[-3, -2]\n"),
        ("a.json", '["good", "bad"]'),
        ("a.json", '{"positive": ["good"], "negative": ["bad"]}'),
        ("a.json", '{"good": {"score": 1}, "bad": {"score": -1}}'),
        ("a.json", '{"good": "positive", "bad": "negative"}'),
        ("a.jsonl", '{"score": 1, "word": "good"}\n{"score": -1, "word": "bad"}\n'),
    ],
)
def test_word_lists_in_every_layout(name, content, saved):
    assert load_lexicon([saved(content, name)]) == {"good", "bad"}


def test_a_word_list_loses_no_word(saved):
    assert load_lexicon([CASES / "lexicon-one-line.txt"]) == {"good", "bad", "lovely", "dull"}
    words = ["content", "class", "none", "null", "term", "no", "bueno", "好"]
    for content in ("\n".join(words), "".join(f"{word}\t1\n" for word in words)):
        assert load_lexicon([saved(content, "a.txt")]) == set(words)
