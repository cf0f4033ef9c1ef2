"""Numbers and several labels a text, in the forms that people save them in."""

import csv
import json

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.data.labelled.tags import tags_in
from engine.errors import UserError

from ..support import documents_of, request_for, splits_of

NAMES = ["anger", "joy", "slow service"]
TAGS = [["joy"], ["anger", "joy"], [], ["anger"], ["joy", "slow service"], ["slow service"]] * 10
TEXTS = [f"This is the text with number {n}" for n in range(300)]


@pytest.fixture
def table(tmp_path):
    def write(name="a.csv", first=0, **columns):
        rows = [("text", *columns), *zip(TEXTS[first:], *columns.values(), strict=False)]
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
            if name.endswith(".csv"):
                csv.writer(file).writerows(rows)
            else:
                file.writelines(
                    json.dumps(dict(zip(rows[0], r, strict=True))) + "\n" for r in rows[1:]
                )
        return str(tmp_path / name)

    return write


def flags(yes, no):
    return {name: [yes if name in tags else no for tags in TAGS] for name in NAMES}


FORMS = {
    "lists": {"name": "a.jsonl", "labels": TAGS},
    "lists under any name": {"name": "a.jsonl", "id": range(60), "topics": TAGS},
    "Python's lists": {"labels": list(map(str, TAGS))},
    "NumPy's arrays": {"labels": [str(np.array(tags)) for tags in TAGS]},
    "bars": {"labels": ["|".join(tags) for tags in TAGS]},
    "commas": {"tags": [", ".join(reversed(tags)) for tags in TAGS]},
    "semicolons": {
        "label": [
            ";".join(t).upper() if n == 1 else ";".join(t) + ";" * bool(t)
            for n, t in enumerate(TAGS)
        ]
    },
    "ones": {"id": range(60)} | flags(1, 0),
    "floats": flags("1.0", "0.0"),
    "booleans": {"name": "a.jsonl"} | flags(True, False),
    "crosses": flags("x", ""),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_several_labels_gives_the_same_examples(form, table):
    path = table(**FORMS[form])
    test = table(**FORMS[form] | {"name": f"t{path[path.rindex('.') :]}", "first": 100})
    splits = splits_of(train=path, test=test, folds=3)
    assert splits.problem == "multi-label" and splits.labels == NAMES
    for examples in (splits.train, splits.test):
        assert [json.loads(example.label) for example in examples] == TAGS


def test_lists_of_class_numbers_and_of_flags(table, tmp_path):
    features = datasets.Features(
        text=datasets.Value("string"), labels=datasets.List(datasets.ClassLabel(names=NAMES))
    )
    numbers = [[NAMES.index(tag) for tag in tags] for tags in TAGS]
    data = datasets.Dataset.from_dict({"text": TEXTS[:60], "labels": numbers}, features)
    data.to_parquet(path := str(tmp_path / "a.parquet"))
    vectors = table("b.jsonl", 100, labels=[[float(n in tags) for n in NAMES] for tags in TAGS])
    splits = splits_of(train=path, test=vectors, folds=3)
    for examples in (splits.train, splits.test):
        assert [json.loads(example.label) for example in examples] == TAGS
    assert splits_of(train=vectors).labels == ["0", "1", "2"]


@given(
    st.lists(
        st.lists(st.text("ab c,|'é", min_size=1).map(lambda t: f"x{t}x"), max_size=3), min_size=1
    )
)
def test_a_list_reads_the_same_as_json_and_as_python(lists):
    for spell in (json.dumps, str):
        cells = list(map(spell, lists))
        assert [tags_in(cells)[cell] for cell in cells] == lists


def test_one_label_in_each_list_or_row_is_a_class(table):
    one_hot = {name: [int(n % 3 == place) for n in range(60)] for place, name in enumerate(NAMES)}
    for path in (table(**one_hot), table("a.jsonl", labels=[[name] for name in NAMES] * 20)):
        splits = splits_of(train=path, folds=3)
        assert splits.problem == "single-label"
        assert [example.label for example in splits.train] == NAMES * 20


def test_columns_of_flags_that_need_to_be_named(table):
    path = table(**{name: flags(1, 0)[name] for name in NAMES[:2]})
    with pytest.raises(UserError, match="name them all with commas"):
        splits_of(train=path)
    assert splits_of(train=path, problem="multi-label").labels == NAMES[:2]
    path = table(verified=["yes", "no"] * 30, stars=[1, 5, 3] * 20, **flags(1, 0))
    assert splits_of(train=path, label_column="joy, anger").labels == ["anger", "joy"]
    with pytest.raises(UserError, match=r'"stars".* only 1 and 0'):
        splits_of(train=path, label_column="joy,stars")


def test_rows_that_were_not_labelled_are_no_examples_of_none(table):
    columns = {name: [-1, "", *cells[2:]] for name, cells in flags(1, 0).items()}
    for path in (table(**columns), table("a.jsonl", labels=[None, None, *TAGS[2:]])):
        assert splits_of(train=path, problem="multi-label").left_out == {"no label": 2}
    with pytest.raises(UserError, match="not labelled yet"):
        splits_of(train=table(labels=["a|b", "a", "", "", ""] * 20))


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ([n / 299 for n in range(299)], "regression"),
        ([7 * n for n in range(50)] * 6, "regression"),
        (["joy", "anger", "joy|anger"] * 9, "multi-label"),
        (["a, b", "b, c", "c, a"] * 9, "multi-label"),
        (["['a']", "['a', 'b']"] * 9, "multi-label"),
    ],
)
def test_the_problem_is_said_and_can_be_overruled(values, problem, table):
    said, path = [], table(label=values)
    splits = splits_of(said.append, train=path)
    assert splits.problem == problem and f"the problem is {problem}" in said[-1]
    assert 0.07 < len(splits.valid) / len(values) < 0.13
    classes = splits_of(train=path, problem="single-label")
    assert len(classes.labels) == len(set(values)) and classes.digest() != splits.digest()
    assert [e.text for e in classes.valid] == [e.text for e in splits.valid]
    corpus = documents_of(request_for(train=path, folds=0, max_length=64))
    assert corpus == [example.text for example in splits.train]


@pytest.mark.parametrize(
    ("values", "problem", "message"),
    [
        (["1", "2", "3"] * 9 + ["about 3"], "auto", "one row has 'about 3'"),
        (["joy", "anger", "joy/anger"] * 9, "auto", "could be several labels"),
        (["good", "bad"] * 40 + ["good, bad"], "auto", "only 1 of 81 rows"),
        (["1", "2", "great"] * 9, "regression", "'great', and regression needs"),
        (["4/5", "8/10"] * 9, "regression", "'4/5', and regression needs"),
        (["950", "1,200", "30"] * 9, "regression", "thousands or decimals"),
        (["3", "3.0"] * 9, "regression", "same number for every text"),
    ],
)
def test_unclear_labels_are_refused_by_their_cause(values, problem, message, table):
    with pytest.raises(UserError, match=message):
        splits_of(train=(path := table(label=values)), problem=problem)
    if problem == "auto":
        assert documents_of(request_for(train=path, max_length=64))


def test_stars_as_numbers(table):
    path = table(sentiment=["good", "bad"] * 30, stars=["1", "4,5", "2 stars", "5/5", "n/a"] * 12)
    splits = splits_of(train=path, problem="regression", folds=3)
    assert splits.labels == ["stars"] and splits.left_out == {"no label": 12}
    assert [float(example.label) for example in splits.train] == [1, 4.5, 2, 5] * 12
    path = table(stars=[1, 2, 3, 4, 5] * 12)
    as_classes, as_numbers = (splits_of(train=path, problem=p) for p in ("auto", "regression"))
    assert as_classes.valid == as_numbers.valid and as_classes.digest() != as_numbers.digest()


def test_a_long_cell_of_tags_is_never_cut(tmp_path):
    tags = [f"Dept. {letter * 40}" for letter in "abcdefghij"]
    rows = [f"text number {n} is here\t{'|'.join(tags[: 1 + n % 10])}" for n in range(60)]
    (path := tmp_path / "a.tsv").write_text("\n".join(["text\tlabels", *rows]))
    with pytest.raises(UserError, match='pass --label-column "labels"'):
        splits_of(train=str(path))
    assert splits_of(train=str(path), label_column="labels").labels == tags
    assert splits_of(train=str(path), label_column="1").labels == tags
