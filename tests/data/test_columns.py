"""Which columns are chosen, and what their labels mean."""

import pytest

from engine.data.files.opening import Reading
from engine.data.labelled.examples import held_out_tables, read_examples
from engine.errors import UserError

from ..support import CASES, splits_of

TEXTS = [
    f"The {thing} was {how} this time."
    for thing in ("tea", "room", "staff", "bed", "view", "wine")
    for how in ("good", "poor", "fine", "dull")
]
TWO = ["positive", "negative"] * 12


def splits_in(path, said=None, **how):
    return splits_of((said if said is not None else []).append, train=str(path), **how)


def chosen(path, **how):
    return read_examples(path, held_out_tables(path, "test", Reading(**how))).columns


@pytest.fixture
def table(tmp_path):
    def save(**columns):
        rows = [columns, *zip(*columns.values(), strict=False)]
        (path := tmp_path / "a.tsv").write_text(
            "".join("\t".join(map(str, row)) + "\n" for row in rows)
        )
        return path

    return save


@pytest.mark.parametrize(
    ("name", "text", "label"),
    [
        ("term-column.csv", "comment", "rating"),
        ("review-is-a-number.csv", "Feedback", "Sentiment"),
        ("other-names.tsv", "Feedback", "WouldReturn"),
        ("headerless.csv", "0", "1"),
    ],
)
def test_content_decides_and_the_choice_is_printed(name, text, label, capsys):
    assert chosen(CASES / name) == {"text": text, "label": label}
    assert f"text from column {text}" in capsys.readouterr().out.replace('"', "")


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {
                "Id": range(24),
                "ProductId": ["A1", "B2"] * 12,
                "Score": [5, 1, 3] * 8,
                "Text": TEXTS,
            },
            "Text Score",
        ),
        (
            {"airline_sentiment": TWO, "airline": ["Air One", "Sky"] * 12, "text": TEXTS},
            "text airline_sentiment",
        ),
        (
            {"review": TWO, "when": [f"2020-01-{n + 1:02}" for n in range(24)], "remark": TEXTS},
            "remark review",
        ),
        (
            {"name": [f"Guest number{n}" for n in range(24)], "said": TEXTS, "ok": [0, 1] * 12},
            "said ok",
        ),
        (
            {"text": TEXTS, "selected_text": [t[4:16] for t in TEXTS], "sentiment": TWO},
            "text sentiment",
        ),
        ({"text": TEXTS, "class": ["first", "second"] * 12, "sentiment": TWO}, "text sentiment"),
        ({"text": TEXTS, "class": TWO, "region": ["north", "south"] * 12}, "text class"),
        ({"text": TEXTS, "target": [0, 1] * 12, "source": ["web", "app"] * 12}, "text target"),
        (
            {"text": TEXTS, "target": [t.split()[1] for t in TEXTS], "polarity": TWO},
            "text polarity target",
        ),
        ({"text": TEXTS, "term": [t.split()[1] for t in TEXTS], "label": TWO}, "text label term"),
        ({"text": TEXTS, "aspect": ["food", "service"] * 12, "label": TWO}, "text label aspect"),
        (
            {"评论": [f"这家店的第{n}杯茶很好喝" for n in range(24)], "星级": [1, 5] * 12},
            "评论 星级",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tables_as_people_have_them(columns, expected, table):
    assert list(chosen(table(**columns)).values()) == expected.split()


def test_when_two_fit_it_asks_and_a_flag_answers(table):
    with pytest.raises(UserError, match=r"could be the label: class, score.*--label-column"):
        chosen(CASES / "class-column.csv")
    with pytest.raises(UserError, match="could be the text: comment, product"):
        chosen(table(product=["Blue kettle", "Red lamp"], comment=["Lovely", "Dull"], label=TWO))
    path = table(
        pros=TEXTS, cons=TEXTS[::-1], term=[t.split()[1] for t in TEXTS], liked=[0, 1] * 12
    )
    with pytest.raises(UserError, match=r"could be the text: pros, cons.*--text-column"):
        chosen(path)
    assert chosen(path, text_column="PROS")["aspect"] == "term"
    flags = {"text_column": "pros", "aspect_column": "none", "label_column": "3"}
    assert chosen(path, **flags) == {"text": "pros", "label": "liked"}


def test_a_file_sorted_by_label_is_judged_by_all_its_rows(table):
    texts = [f"Review number {n}" for n in range(3000)]
    assert chosen(table(said=texts, verdict=["a"] * 1500 + ["b"] * 1500))["label"] == "verdict"


def test_missing_labels_and_numbers(tmp_path):
    (valid := tmp_path / "valid.csv").write_text("text,label\nNew,none\n")
    splits = splits_in(CASES / "na-labels.csv", valid=str(valid))
    assert splits.labels == ["negative", "None", "positive"] and splits.left_out == {"no label": 8}
    assert splits_in(CASES / "repeated-header.csv").labels == ["0", "1"]
    assert splits_in(CASES / "decimal-comma.csv").labels == ["1.5", "3", "4.5", "10"]


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (["1", "None", "−1", "n/A", "\\N", "-1"], ["-1", "1"]),
        (["+", "-", "?"], ["+", "-"]),
        (["0.5", "1", "1,5", "2"], ["0.5", "1", "1.5", "2"]),
        (
            ["positive", "very positive", "Home, Garden"],
            ["Home, Garden", "positive", "very positive"],
        ),
        ([str(n) for n in range(30)], [str(n) for n in range(30)]),
    ],
)
def test_classes(values, labels, table):
    assert (
        splits_in(table(text=[f"Text number {n}" for n in range(150)], label=values * 75)).labels
        == labels
    )


@pytest.mark.parametrize("form", ["parquet", "saved", "saved splits"])
def test_class_names_are_kept(form, tmp_path):
    import datasets

    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["low", "high"])
    )
    data = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, -1] * 8}, features)
    path = tmp_path / "a.parquet" if form == "parquet" else tmp_path / "saved"
    if form == "saved splits":
        data = datasets.DatasetDict(
            train=data, test=data.select([0]).map(lambda _: {"text": "New"})
        )
    data.to_parquet(path) if form == "parquet" else data.save_to_disk(path)
    splits = splits_in(path)
    assert splits.labels == ["low", "high"] and splits.left_out == {"no label": 8}
    assert splits.test == ([("New", None, "low")] if form == "saved splits" else [])
