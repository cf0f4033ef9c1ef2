"""Regression, several labels a text and imbalanced classes, from training to `pipeline`."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as reference

import engine
from engine import evaluate, predict
from engine.tasks import SingleLabel
from engine.tasks.intervals import bootstrap_interval
from engine.tasks.multi_label import MultiLabel

from ..support import assert_close, gradients, loop_of

WORDS = ["good", "bad", "funny", "love"]
FILLER = ["the", "film", "is", "movie", "and", "story", "it", "of"]


def rows(count, seed):
    """Each word is a label, and adds to a price."""
    draws, made = np.random.default_rng(seed), []
    for _ in range(count):
        chosen = draws.random(4) < [0.5, 0.4, 0.3, 0.1]
        tags = [word for word, has in zip(WORDS, chosen, strict=True) if has]
        text = " ".join(draws.permutation([*tags, *draws.choice(FILLER, 6)]))
        made.append({"text": text, "tags": tags, "price": 5000 + chosen @ [800, -800, 300, 0]})
    return made


TRAIN, TEST = rows(400, 0), rows(80, 1)
TEXTS = [row["text"] for row in TEST]


@pytest.fixture(scope="module")
def fit(models, tmp_path_factory):
    def trained(**options):
        usual = {"train": TRAIN, "test": TEST, "model": models / "bert", "lr": 3e-3, "steps": 120}
        usual |= {"folds": 0, "dropout": 0, "precision": "fp32", "device": "cpu"}
        return engine.fit(**usual | {"output": tmp_path_factory.mktemp("run")} | options)

    return trained


@pytest.fixture(scope="module")
def regressor(fit):
    return fit(label_column="price", problem="regression")


@pytest.fixture(scope="module")
def tagger(fit):
    return fit(label_column="tags")


def piped(model):
    answers = hf.pipeline("text-classification", model.name, top_k=None)(TEXTS[:8])
    return [[{a["label"]: a["score"] for a in row}[n] for n in model.labels] for row in answers]


def evaluated(folder, tmp_path, capsys, *flags):
    (path := tmp_path / "test.json").write_text(json.dumps(TEST, default=int))
    capsys.readouterr()
    evaluate.main([f"--model={folder}", f"--test={path}", "--precision=fp32", *flags])
    return json.loads(capsys.readouterr().out)


def test_a_regression_is_in_the_users_units(regressor, tmp_path, capsys):
    values = np.array([each["value"] for each in regressor.predict(TEXTS)])
    truth, summary = [row["price"] for row in TEST], regressor.summary
    assert summary["test"]["mae"] == pytest.approx(
        reference.mean_absolute_error(truth, values), 1e-3
    )
    assert summary["test"]["spearman"] == pytest.approx(stats.spearmanr(truth, values)[0], 1e-3)
    assert summary["test"]["mae"] < summary["baselines"]["median"]["test"]["mae"] / 3
    assert summary["baselines"]["tfidf"]["test"]["spearman"] > 0.8
    assert_close(piped(regressor), values[:8, None], 1e-5)
    found = evaluated(regressor.name, tmp_path, capsys)
    assert found["mae"] == pytest.approx(summary["test"]["mae"], 1e-3)


def test_a_regression_goes_on_from_its_own_head(regressor, fit):
    again = fit(label_column="price", problem="regression", model=regressor.name, lr=1e-9, steps=1)
    assert_close(again.scores(TEXTS), regressor.scores(TEXTS), 1e-5)


def test_several_labels_go_by_their_thresholds(tagger, tmp_path, capsys):
    summary, scores = tagger.summary, tagger.scores(TEXTS)
    truth = [[label in row["tags"] for label in tagger.labels] for row in TEST]
    chosen = [
        [label in each["labels"] for label in tagger.labels] for each in tagger.predict(TEXTS)
    ]
    assert np.array_equal(chosen, scores >= summary["thresholds"])
    assert set(summary["thresholds"]) != {0.5}
    for kind in ("macro", "micro"):
        expected = reference.f1_score(truth, chosen, average=kind)
        assert summary["test"][f"{kind}_f1"] == pytest.approx(expected) and expected > 0.85
    assert summary["baselines"]["tfidf"]["test"]["macro_f1"] > 0.85
    assert_close(piped(tagger), scores[:8])
    assert evaluated(tagger.name, tmp_path, capsys)["macro_f1"] == summary["test"]["macro_f1"]


@pytest.mark.parametrize("name", ["regressor", "tagger"])
def test_predicting_and_explaining(name, request, capsys):
    model, text = request.getfixturevalue(name), "the movie is good and it is the story"
    capsys.readouterr()
    predict.main([f"--model={model.name}", "--precision=fp32", "--explain", text, ""])
    first, empty = map(json.loads, capsys.readouterr().out.splitlines())
    assert first.keys() == empty.keys() == {"text", "explanation", *model.predict(text)[0]}
    assert [word for word, _ in first["explanation"]] == text.split()
    assert max(first["explanation"], key=lambda pair: pair[1])[0] == "good"


def test_a_words_part_is_what_leaving_it_out_changes(regressor):
    words, nothing, long = regressor.explain(["good  bad film", " ", "it is good " * 200])
    whole, *without = regressor.scores(["good bad film", "bad film", "good film", "good bad"])[:, 0]
    assert_close([weight for _, weight in words], whole - np.array(without), 1e-3)
    assert nothing == [] and len(long) == 130


@pytest.mark.parametrize("column", ["price", "tags"])
def test_after_pretraining_with_folds_and_a_control(column, fit, tmp_path):
    config = {"polarity": {"steps": 2}, "finetune": {"steps": 3}}
    problem = "regression" if column == "price" else None
    options = {"label_column": column, "problem": problem, "config": config, "folds": 2}
    model = fit(phase=["polarity", "finetune"], steps=None, lr=None, output=tmp_path, **options)
    summary, metric = model.summary, "mae" if problem else "macro_f1"
    other = next(iter(summary["baselines"].values()))["test"][metric]
    gain = summary["pretraining"]["test"]["gain"] * (
        1 if summary["pretraining"]["delivered"] else -1
    )
    assert gain == pytest.approx((summary["test"][metric] - other) * (-1 if problem else 1))
    assert ("MAE" if problem else "Threshold") in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("labels", "problem", "column"),
    [(WORDS, "multi_label_classification", "tags"), (["LABEL_0"], None, "price")],
)
def test_another_programs_checkpoint(labels, problem, column, models, tmp_path, capsys):
    names = {"id2label": dict(enumerate(labels)), "problem_type": problem}
    theirs = hf.AutoModelForSequenceClassification.from_pretrained(models / "roberta", **names)
    tokenizer = hf.AutoTokenizer.from_pretrained(models / "roberta")
    theirs.save_pretrained(folder := tmp_path / "model"), tokenizer.save_pretrained(folder)
    logits = theirs(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.detach()
    assert_close(
        engine.load(folder, precision="fp32").scores(TEXTS), logits.sigmoid() if problem else logits
    )
    found = evaluated(folder, tmp_path, capsys)
    if problem:
        truth = [[word in row[column] for word in WORDS] for row in TEST]
        assert found["micro_f1"] == pytest.approx(
            reference.f1_score(truth, logits > 0, average="micro")
        )
    else:
        assert found["mae"] == pytest.approx(
            reference.mean_absolute_error([r[column] for r in TEST], logits)
        )


def test_a_rare_class_counts_by_default(fit):
    draws = np.random.default_rng(0)

    def noisy(some):
        """Most texts with "love" are of the common class too, so only weights pick the rare one."""
        return [
            (r["text"], "rare" if "love" in r["tags"] and draws.random() < 0.4 else "common")
            for r in some
        ]

    data = {"train": noisy(rows(1500, 2)), "test": noisy(rows(400, 3)), "steps": 80}
    default, plain = fit(**data), fit(**data, class_weights="none", select_by="accuracy")
    assert default.summary["test"]["macro_f1"] > plain.summary["test"]["macro_f1"] + 0.1


@given(st.lists(st.integers(0, 3), min_size=2, max_size=40))
def test_balanced_weights_give_pytorchs_weighted_loss(targets):
    task, targets = SingleLabel(list("abcd")), np.array(targets)
    logits, tensor = torch.randn(len(targets), 4), torch.tensor(targets)
    ours = task.losses(logits, tensor) * torch.tensor(task.class_weights(targets, "balanced"))
    by_class = 1 / torch.bincount(tensor, minlength=4).clamp_min(1)
    assert_close(ours.mean(), torch.nn.functional.cross_entropy(logits, tensor, by_class))
    assert (task.class_weights(np.arange(6) // 4, "auto") == 1).all()


def test_thresholds_find_the_best_f1():
    draws = np.random.default_rng(0)
    truth = draws.random((4000, 3)) < [0.3, 0.1, 0]
    scores = np.clip([0.1, 0.5, 0.1] + 0.2 * truth + draws.normal(0, 0.05, truth.shape), 0, 1)
    tuned = MultiLabel(list("abc")).tuned(truth, scores)
    for n in range(2):
        precision, recall, _ = reference.precision_recall_curve(truth[:, n], scores[:, n])
        best = (2 * precision * recall / (precision + recall)).max()
        assert reference.f1_score(truth[:, n], tuned.decide(scores)[:, n]) > best - 0.01


@pytest.mark.parametrize("count", [300, 20_000])
def test_a_bootstrap_interval_is_that_of_a_mean(count):
    values = np.random.default_rng(1).normal(size=count)
    low, high = bootstrap_interval(lambda some: values[some].mean(), count)
    assert (high - low) / 2 == pytest.approx(1.96 * stats.sem(values), rel=0.15)


@pytest.mark.parametrize("labels", ["price --problem regression", "tags"])
def test_graphs_with_filler_give_the_same_gradient(labels, models, graphed, tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(TEST, default=int))
    chosen = f"--phase finetune --model {models}/bert --train {path} --batch-size 7 --label-column {labels}"
    replayed, plain = loop_of(chosen, graphed), loop_of(f"{chosen} --device cpu --precision fp32")
    for step in range(3):
        assert_close(gradients(replayed, step)[1], gradients(plain, step)[1], 0.1)


def test_a_bilstm_on_numbers(fit):
    model = fit(
        model="bilstm", label_column="price", problem="regression", steps=2, lr=None, dropout=None
    )
    assert model.predict("good")[0]["value"] == pytest.approx(5000, abs=1000)
    assert model.explain("good")[0][0][0] == "good"
