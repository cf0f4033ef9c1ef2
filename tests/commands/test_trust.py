"""Calibrated scores, explanations, and what a model's card tells."""

import json
import re

import numpy as np
import pytest
import transformers as hf
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

import engine
from engine.tasks.calibration import reliability, sigmoid_line, softmax_scale

from ..support import assert_close, run
from .test_problems import TEST, TEXTS, TRAIN


@given(st.integers(0, 2**31), st.floats(0.5, 6), st.integers(2, 5))
def test_a_known_temperature_is_found(seed, temperature, classes):
    draws = np.random.default_rng(seed)
    true = 2 * draws.normal(size=(5000, classes))
    targets = (true + draws.gumbel(size=true.shape)).argmax(1)
    assert softmax_scale(targets, temperature * true) == pytest.approx(1 / temperature, rel=0.1)
    shifts = draws.normal(size=classes)
    scale, found = sigmoid_line(
        draws.random(true.shape) < expit(true), temperature * (true - shifts)
    )
    assert scale == pytest.approx(1 / temperature, rel=0.1) and np.allclose(found, shifts, atol=0.3)


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits = np.array([[9.0, -9], [-9, 9]] * 5)
    scores = softmax(logits * softmax_scale(np.array([0, 1] * 5), logits), 1)
    assert scores.max() == pytest.approx(11 / 12, abs=1e-3)


def test_reliability_by_hand():
    found = reliability(np.array([0.95, 1, 0.6, 0.6]), np.array([True, False, True, True]))
    assert [(r["from"], r["count"], r["right"]) for r in found["ranges"]] == [
        (0.5, 2, 1),
        (0.9, 2, 0.5),
    ]
    assert found["error"] == pytest.approx((0.4 + 0.475) / 2)


def noisy(rows, problem):
    """A fifth of the labels are wrong, so a model that learns them by heart is too sure."""
    wrong = np.random.default_rng(len(rows)).random(len(rows)) < 0.2
    tags = [
        set(row["tags"]) ^ ({"good"} if flip else set())
        for row, flip in zip(rows, wrong, strict=True)
    ]
    labels = [
        sorted(t) if problem == "multi-label" else "yes" if "good" in t else "no" for t in tags
    ]
    return [{"text": row["text"], "label": label} for row, label in zip(rows, labels, strict=True)]


@pytest.mark.parametrize(("problem", "folds"), [("single-label", 2), ("multi-label", 0)])
def test_calibration_keeps_labels_and_pipeline_shares_it(problem, folds, models, tmp_path):
    options = {"train": noisy(TRAIN[:150], problem), "test": noisy(TEST, problem), "folds": folds}
    options |= {
        "model": models / "bert",
        "lr": 5e-3,
        "steps": 200,
        "dropout": 0,
        "precision": "fp32",
    }
    model = engine.fit(**options, device="cpu", output=tmp_path / "a")
    raw = engine.fit(**options, device="cpu", output=tmp_path / "b", no_calibration=True)
    calibration, task = model.summary["calibration"], model.task
    assert raw.summary["calibration"] is None and model.summary["test"] == raw.summary["test"]
    scores, before = model.scores(TEXTS), raw.scores(TEXTS)
    assert (task.decide(scores) == raw.task.decide(before)).all()
    assert np.abs(scores - before).max() > 0.05
    if problem == "single-label":
        assert calibration["after"]["error"] < calibration["before"]["error"] / 2
        right = (
            np.array([row["label"] for row in options["test"]])
            == np.array(model.labels)[scores.argmax(1)]
        )
        assert reliability(scores.max(1), right)["error"] == pytest.approx(
            calibration["after"]["error"], abs=1e-3
        )
    piped = hf.pipeline("text-classification", model.name, device="cpu")(TEXTS, top_k=None)
    by_label = [{each["label"]: each["score"] for each in row} for row in piped]
    assert_close([[row[label] for label in model.labels] for row in by_label], scores)
    page = (tmp_path / "a/report.html").read_text("utf-8")
    assert "As delivered" in page and page.count('<span title="') > 30


@pytest.mark.parametrize("kind", ["bert", "bilstm"])
def test_removing_the_top_words_moves_the_score_far_more_than_random_ones(kind, models, tmp_path):
    train = [(row["text"], "yes" if "good" in row["tags"] else "no") for row in TRAIN]
    start = {"model": models / kind, "lr": 3e-3} if kind == "bert" else {"model": kind, "lr": 5e-3}
    model = engine.fit(
        train, **start, steps=60, batch_size=16, folds=0, device="cpu", output=tmp_path
    )
    texts, draws = [text for text in TEXTS if "good" in text], np.random.default_rng(0)

    def loss(choose):
        rest = [
            " ".join(
                np.delete([word for word, _ in words], choose([weight for _, weight in words]))
            )
            for words in model.explain(texts)
        ]
        return (model.scores(texts) - model.scores(rest))[:, model.labels.index("yes")].mean()

    assert loss(np.argmax) > max(0.3, 3 * loss(lambda weights: draws.integers(len(weights))))


def run_snippet(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text("utf-8"), re.S)
    assert "engine" not in code
    exec(code, {})


def test_the_card_tells_the_whole_history_and_nothing_private(
    flags, models, reviews, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(
        "engine.reporting.card._on_hub", lambda name: name.endswith("discriminator")
    )
    monkeypatch.setattr("engine.reporting.card.HUB_ID", re.compile(".*discriminator"))
    run(flags["word"], tmp_path / "word")
    base = ModelCard.load(tmp_path / "word/model/README.md").data.base_model
    assert base == str(models / "electra-discriminator")
    monkeypatch.undo()

    run(f"{flags['word']} --overwrite", tmp_path / "word")
    (tmp_path / "word/model").rename(tmp_path / "moved")  # The history travels with the model.
    run(f"{flags['polarity']} --model {tmp_path}/moved", tmp_path / "polarity")
    run(
        f"{flags['finetune']} --model {tmp_path}/polarity/model --no-comparison", tmp_path / "tuned"
    )
    card = ModelCard.load(tmp_path / "tuned/model/README.md")
    assert re.findall(r"^\| (\w+) \| reviews.tsv", card.text, re.M) == [
        "word",
        "polarity",
        "finetune",
    ]
    for said in (
        "from a local electra model",
        "bundled English lexicon",
        "TF-IDF",
        "commonest class",
    ):
        assert said in card.text
    summary = json.loads((tmp_path / "tuned/summary.json").read_text())
    assert card.data.eval_results[0].metric_value == round(summary["valid"]["accuracy"], 4)
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)
    texts = [line.split("\t")[1] for line in reviews.read_text("utf-8").splitlines()[1:]]
    for file in (tmp_path / "tuned/model").rglob("*.*"):
        content = file.read_bytes()
        assert not any(
            str(each).encode() in content
            for each in (tmp_path.parent, *texts)
            if len(str(each)) > 20
        )
    for folder, printed in (("moved", "tensor("), ("tuned/model", "'score'")):
        run_snippet(tmp_path / folder, monkeypatch)
        assert printed in capsys.readouterr().out
