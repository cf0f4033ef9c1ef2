"""Fine-tuning, then `engine.evaluate`, `engine.predict` and the report."""

import csv
import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import engine
from engine import evaluate, predict
from engine.errors import UserError
from engine.tasks import SingleLabel

from ..support import metrics, python, run, summary

HOSTILE = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    things = [
        "film",
        "plot",
        "cast",
        "music",
        "script",
        "story",
        "ending",
        "acting",
        "comedy",
        "drama",
    ]
    rows = [
        (f"the {t} is {w}" + " really" * n, w)
        for n in range(3)
        for t in things
        for w in ("good", "bad")
    ]
    path = tmp_path_factory.mktemp("data") / "train.csv"
    path.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    path.with_name("test.csv").write_text(
        f"text,label\na good film,good\na bad one,bad\n{HOSTILE} is good,bad\n"
    )
    return path


@pytest.fixture(scope="module", params=["bert", "bilstm", "bilstm-attention"])
def trained(request, data, models, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("run"), request.param
    chosen = (
        f"--model {models}/bert --lr 3e-3 --epochs 12"
        if model == "bert"
        else f"--model {model} --epochs 6"
    )
    run(
        f"--phase finetune {chosen} --train {data} --test {data.with_name('test.csv')} --batch-size 8 --folds 0",
        folder,
    )
    return folder


def test_a_small_set_is_learned_and_evaluate_agrees(trained, data, capsys):
    found = summary(trained)
    assert found["labels"] == ["bad", "good"] and found["examples"] == {
        "train": 54,
        "valid": 6,
        "test": 3,
    }
    assert (
        found["valid"]["accuracy"]
        == max(line.get("valid_accuracy", 0) for line in metrics(trained))
        == 1
    )
    for name, expected in (("train.csv", 1), ("test.csv", found["test"]["accuracy"])):
        evaluate.main(["--model", str(trained / "model"), "--test", str(data.with_name(name))])
        printed = json.loads(capsys.readouterr().out)
        assert (
            printed["accuracy"] == expected
            and {"per_class", "confusion_matrix", "macro_f1"} < printed.keys()
        )


def test_the_report_is_self_contained_and_text_stays_text(trained):
    page = (trained / "report.html").read_text("utf-8")
    assert "<svg" in page and "<script" not in page and "src=" not in page and "href=" not in page


def test_a_prediction_does_not_depend_on_its_batch(trained):
    model, texts = (
        engine.load(trained / "model", precision="fp32"),
        ["good", "", "a bad film " * 90, "so so"],
    )
    alone = np.concatenate([model.scores([text]) for text in texts])
    assert np.allclose(model.scores(texts), alone, atol=1e-5)
    assert model.predict([]) == [] and model.embed(texts).shape[0] == 4
    assert (engine.load(trained / "model").scores(texts).argmax(1) == alone.argmax(1)).all()


def test_word_weights(trained):
    model = engine.load(trained / "model")
    if not json.loads((trained / "model/config.json").read_text()).get("attention"):
        with pytest.raises(UserError, match="Only bilstm-attention"):
            model.attention(["good"])
        return
    words, shares = zip(*model.attention(["An unputdownable film", "x " * 30])[0], strict=True)
    assert words == ("[CLS]", "an", "unputdownable", "film", "[SEP]") and sum(
        shares
    ) == pytest.approx(1)


def test_predict_keeps_every_row_and_column(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(predict, "_ROWS", 2)
    source = tmp_path / "in.csv"
    source.write_text("id;Text;label\n007;the film is good;=1+1\n-2;;x\n3;the film is bad;\n")
    for name in ("out.csv", "out.jsonl"):
        predict.main(
            [
                "--model",
                str(trained / "model"),
                "--input",
                str(source),
                "--output",
                str(tmp_path / name),
            ]
        )
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(r["id"], r["input_label"], r["label"]) for r in rows] == [
        ("007", "=1+1", "good"),
        ("-2", "x", None),
        ("3", "", "bad"),
    ]
    sheet = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(r["id"], r["input_label"]) for r in sheet] == [
        ("007", "'=1+1"),
        ("-2", "x"),
        ("3", ""),
    ]
    source.write_text("text,id\n" + "good,1\n" * 300 + "bad,2,3\n")
    for output, message in ((source, "is the input"), (tmp_path / "out.csv", "Line 302")):
        kept = shutil.copy(output, tmp_path / "kept")
        with pytest.raises(UserError, match=message):
            predict.main(
                ["--model", str(trained / "model"), "--input", str(source), "--output", str(output)]
            )
        assert output.read_bytes() == kept.read_bytes()


def test_standard_input(trained):
    done = python(
        "-m",
        "engine.predict",
        "--model",
        trained / "model",
        input="the film is good\n\nthe plot is bad\n",
    )
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert (
        "café"
        in python(
            "-m", "engine.predict", "--model", trained / "model", "café", env=ascii_only
        ).stdout
    )
    assert [json.loads(line)["label"] for line in done.stdout.splitlines()] == ["good", None, "bad"]


def test_one_class_is_reported_and_a_batch_may_exceed_the_data(flags, data, tmp_path):
    said = run(
        f"--phase finetune --from-scratch --train {data} --batch-size 500 --steps 1 --lr 0.5 --folds 0",
        tmp_path,
    )
    assert "predicts one class" in said and summary(tmp_path)["one_class"]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1))
def test_scores_match_scikit_learn(pairs):
    sklearn = pytest.importorskip("sklearn.metrics")
    truth, predicted = np.array(pairs).T
    ours = SingleLabel(list("abcd")).measure(truth, predicted)
    assert ours["accuracy"] == pytest.approx(sklearn.accuracy_score(truth, predicted))
    assert ours["macro_f1"] == pytest.approx(sklearn.f1_score(truth, predicted, average="macro"))
    assert (
        ours["confusion_matrix"]
        == sklearn.confusion_matrix(truth, predicted, labels=range(4)).tolist()
    )
