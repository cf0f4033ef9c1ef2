"""The polarity phase, fine-tuning on few labels, and how a run says whether pre-training helped."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import engine
from engine.config.arguments import parse
from engine.config.default_model import Machine, with_model_chosen
from engine.config.settings import DataFacts, ModelFacts, resolve
from engine.data.labelled.held_out import fold_numbers
from engine.errors import UserError
from engine.phases import PHASES
from engine.phases.best_epoch import BestEpoch, chance_margin
from engine.tasks.intervals import accuracy_interval, gain_interval

from ..models.test_checkpoints import assert_predicts_as_pipeline
from ..support import CASES, ROOT, assert_close, gradients, loop_of, run, summary, weights

THINGS = ["film", "plot", "cast", "music", "script", "story", "ending", "acting", "comedy", "drama"]
TEXTS = [
    f"the {t} is {w}" + " really" * n for n in range(3) for t in THINGS for w in ("good", "bad")
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    rows = "".join(f"{text},{int('good' in text)},{5 if 'good' in text else 1}\n" for text in TEXTS)
    (folder / "train.csv").write_text(f"text,label,my_stars\n{rows}")
    (folder / "test.csv").write_text("text,label\nthe end is good,1\nthe end is bad,0\n")
    (folder / "plain.txt").write_text("".join(f"{text.replace('the', 'a')}\n" for text in TEXTS))
    return folder


@pytest.fixture(scope="module")
def both(files, models):
    """A polarity phase, then a fine-tune that is too short to learn anything by itself."""
    config = files / "both.toml"
    config.write_text("[polarity]\nsteps = 100\nlr = 3e-3\n[finetune]\nsteps = 1\nlr = 1e-6")
    (lexicon := files / "words.csv").write_text("word,score\ngood,1\nbad,-1")
    chosen = (
        f"--phase polarity finetune --config {config} --model {models}/bert --lexicon {lexicon}"
    )
    chosen += f" --data {files}/plain.txt --train {files}/train.csv --test {files}/test.csv"
    return files / "both", run(chosen, files / "both"), chosen


def test_a_run_says_that_pretraining_helped(both):
    folder, said, _ = both
    found = summary(folder / "finetune")
    assert found["examples"] == {"train": 60, "valid": 0, "test": 2} and found["folds"] == 3
    assert found["valid"]["accuracy"] == found["baselines"]["tfidf"]["valid"]["accuracy"] == 1
    assert found["baselines"]["commonest_class"]["valid"]["accuracy"] == 0.5
    control = summary(folder / "finetune/without-pretraining")
    assert found["baselines"]["without_pretraining"]["valid"] == control["valid"]
    assert found["pretraining"]["valid"]["gain"] == pytest.approx(1 - control["valid"]["accuracy"])
    assert "pre-training helped" in said and found["pretraining"]["delivered"]
    page = (folder / "report.html").read_text("utf-8")
    assert all(
        part in page for part in ("polarity run", "finetune run", "Pre-training helped", "TF-IDF")
    )


def test_the_polarity_model_predicts_as_it_is(both):
    model = both[0] / "polarity/model"
    found = engine.load(model).predict(["a film is good", "a film is bad"])
    assert [each["label"] for each in found] == ["positive", "negative"]
    assert_predicts_as_pipeline(model)


def test_the_control_is_the_same_fine_tune(both, files, models, tmp_path):
    run(
        f"--phase finetune --model {models}/bert --train {files}/train.csv --steps 1 --lr 1e-6 "
        "--no-calibration",
        tmp_path,
    )
    assert weights(tmp_path).equal(weights(both[0] / "finetune/without-pretraining"))


def test_another_report_is_left_alone_and_a_missing_start_is_named(both, files, tmp_path):
    folder, _, chosen = both
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "report.html").write_text("mine")
    assert "left as it is" in run(chosen, copy) and (copy / "report.html").read_text() == "mine"
    config = copy / "polarity/config.toml"
    config.write_text(config.read_text().replace('/bert"', '/gone"'))
    alone = f"--phase finetune --model {copy}/polarity/model --train {files}/train.csv --steps 1"
    assert "there is no comparison" in run(alone, tmp_path / "a")
    assert "comparison" not in run(f"{alone} --no-comparison", tmp_path / "b")


@pytest.mark.parametrize("validation", ["--folds 3", "--valid {}/valid.csv"])
def test_the_better_model_is_delivered(validation, both, files, tmp_path):
    """A classifier that knows the labels is ruined by pre-training on a rate that is far too high."""
    header, *rows = (files / "train.csv").read_text().splitlines()
    (tmp_path / "valid.csv").write_text("\n".join([header, *rows[:30]]))
    run(
        f"--phase word --model {both[0]}/finetune/model --data {files}/plain.txt --steps 4 --lr 1",
        tmp_path / "word",
    )
    chosen = f"--phase finetune --model {tmp_path}/word/model --train {files}/train.csv --steps 1 --lr 1e-6"
    said = run(f"{chosen} {validation.format(tmp_path)}", folder := tmp_path / "tuned")
    assert "pre-training hurt" in said and "the one without pre-training" in said
    found = summary(folder)
    delivered, control = (
        np.log(engine.load(each / "model", precision="fp32").scores(TEXTS))
        for each in (folder, folder / "without-pretraining")
    )
    assert_close(np.diff(delivered) * found["calibration"]["temperature"], np.diff(control))
    assert "| word |" not in (folder / "model/README.md").read_text()
    assert (
        found["valid"]["accuracy"]
        == 1
        > found["baselines"]["with_pretraining"]["valid"]["accuracy"]
    )
    run(f"{chosen} --overwrite --no-comparison", folder)
    assert not (folder / "without-pretraining/model").exists()


def test_cross_validation_sees_no_label_that_it_scores(models, tmp_path):
    """The model can learn these labels by heart, and in no other way."""
    labels = np.random.default_rng(0).permutation(60) % 2
    rows = "".join(f"{text},{label}\n" for text, label in zip(TEXTS, labels, strict=True))
    (path := tmp_path / "a.csv").write_text(f"text,label\n{rows}")
    chosen = (
        f"--phase finetune --model {models}/bert --train {path} --steps 150 --lr 5e-3 --dropout 0"
    )
    run(chosen, tmp_path / "run")
    learned = engine.load(tmp_path / "run/model").scores(TEXTS).argmax(1) == labels
    assert learned.mean() > 0.85 and summary(tmp_path / "run")["valid"]["accuracy"] < 0.7


def test_the_folds_leave_the_model_as_it_is(files, models, tmp_path):
    chosen = f"--phase finetune --model {models}/bert --train {files}/train.csv --steps 3 --no-calibration"
    with pytest.raises(UserError, match="nothing would be scored"):
        run(f"{chosen} --folds 1", tmp_path / "a")
    for folds in (1, 2):
        run(f"{chosen} --test {files}/test.csv --folds {folds}", tmp_path / str(folds))
    assert (
        weights(tmp_path / "1").equal(weights(tmp_path / "2"))
        and not summary(tmp_path / "1")["valid"]
    )


@given(
    st.lists(st.tuples(st.integers(0, 20), st.sampled_from("ab")), min_size=1), st.integers(2, 5)
)
def test_folds_are_even_and_keep_a_text_together(rows, count):
    texts, labels = zip(*rows, strict=True)
    folds = dict.fromkeys(
        zip(texts, fold_numbers(list(map(str, texts)), labels, count), strict=True)
    )
    sizes = np.bincount([fold for _, fold in folds], minlength=count)
    assert len(folds) == len(set(texts)) and sizes.max() - sizes.min() <= 1


def test_a_student_learns_from_a_teacher_with_another_tokenizer(both, files, models, tmp_path):
    teacher = both[0] / "finetune/model"
    chosen = (
        f"--phase polarity --model {models}/roberta --data {files}/plain.txt --teacher {teacher}"
    )
    run(f"{chosen} --steps 80 --lr 3e-3", tmp_path)
    texts = (files / "plain.txt").read_text().splitlines()
    student, expected = (engine.load(each).predict(texts) for each in (tmp_path / "model", teacher))
    assert [each["label"] for each in student] == [each["label"] for each in expected]
    with pytest.raises(UserError, match=r"signal .* has changed"):
        run(f"{chosen} --steps 80 --lr 3e-3 --teacher {both[0]}/polarity/model", tmp_path)


def test_ratings_of_the_training_rows_fix_the_validation_rows(files, models, tmp_path):
    shared = f"--train {files}/train.csv --label-column label --steps 1"
    run(f"--phase polarity --model {models}/bert --rating-column my_stars {shared}", tmp_path / "a")
    run(f"--phase finetune --model {tmp_path}/a/model --no-comparison {shared}", tmp_path / "b")
    assert (
        summary(tmp_path / "a")["sentences"] == summary(tmp_path / "b")["examples"]["train"] == 54
    )


def test_the_polarity_loss_is_the_cross_entropy_of_transformers(flags, models, tmp_path):
    loop = loop_of(f"{flags['polarity']} --precision fp32 --dropout 0 --micro-batch-size 4")
    loop.phase.export(tmp_path)
    stock = (
        hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model").double().eval()
    )
    texts, targets = loop.phase.examples(0)
    rows = np.split(texts.columns["ids"], texts.starts[1:])
    logits = torch.cat([stock(torch.tensor(ids)[None].long()).logits for ids in rows])
    expected = F.cross_entropy(logits, torch.tensor(targets).double())
    expected.backward()
    loss, gradient = gradients(loop)
    assert_close(loss, expected)
    assert_close(gradient.norm(), torch.cat([w.grad.flatten() for w in stock.parameters()]).norm())


def test_aspects_are_pretrained_as_pairs(models, tmp_path):
    rows = "".join(f"{text},{text.split()[1]},{text.split()[3]}\n" for text in TEXTS)
    (path := tmp_path / "a.csv").write_text(f"text,aspect,label\n{rows}")
    assert "stands in for an aspect" in run(
        f"--phase polarity --model {models}/albert --train {path} --steps 2", tmp_path / "run"
    )
    assert engine.load(tmp_path / "run/model").predict(["good film"], ["film"])


def test_all_goes_on_without_a_phase_that_has_no_signal(models, files, tmp_path, monkeypatch):
    chosen = (
        f"--model {models}/bert --data {files}/plain.txt --lexicon {CASES}/lexicon-one-line.txt"
    )
    with pytest.raises(UserError, match="which words are good or bad"):
        run(f"--phase polarity {chosen}", tmp_path)
    monkeypatch.setattr("engine.training._run", lambda request, *_: (request, {}))
    assert "polarity phase is left out" in run(f"--phase all {chosen}", tmp_path)


def test_all_resumes_a_run_that_began_with_three_phases(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored/v2/run", tmp_path / "run")
    monkeypatch.setattr("engine.training._run", lambda request, *_: (request, {}))
    assert "began before there was one" in run("--phase all", tmp_path / "run")
    assert "polarity" not in (tmp_path / "run/report.html").read_text("utf-8").partition("</h1>")[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--phase finetune polarity", "must come last"),
        ("--phase all word", "twice"),
        ("--phase word finetune --teacher t", "is for --phase polarity"),
        ("--phase polarity --teacher t --rating-column r --data d", "Give one"),
        ("--phase polarity --rating-column r", "--data or --train"),
    ],
)
def test_phases_that_do_not_go_together(flags, message):
    with pytest.raises(UserError, match=message):
        parse(flags.split())


@pytest.mark.parametrize(("rows", "epochs"), [(20, 200), (150, 40), (1600, 4), (9000, 4)])
def test_default_epochs_give_enough_updates(rows, epochs):
    (request,) = parse(["--phase=finetune"])
    assert resolve(request, ModelFacts("m", 128, 2, 64, 64), DataFacts(rows)).epochs == epochs


@pytest.mark.parametrize(("examples", "kept"), [(15, 3), (200, 1)])
def test_a_few_validation_rows_do_not_pick_an_early_epoch(examples, kept):
    best = BestEpoch(torch.nn.Linear(1, 1), chance_margin(examples))
    for step, score in enumerate([0.6, 0.5, 0.4, 0.3], 1):
        best.offer(score, step)
    assert best.step == kept


@pytest.mark.parametrize(
    ("flags", "threads", "model"),
    [
        ("--phase finetune --train {few}", 2, "roberta-base"),
        ("--phase all --train {few} --data {many}", 2, "MiniLM"),
        ("--phase finetune --train {many}", 2, "MiniLM"),
        ("--phase finetune --train {many}", 64, "roberta-base"),
        ("--phase finetune --train {many} --epochs 100", 2, "bert_uncased_L-2"),
        ("--phase finetune --train {few} --preset tiny", 2, "bert_uncased_L-2"),
        ("--phase finetune", 64, "bert_uncased_L-2"),
    ],
)
def test_the_default_model_follows_the_work(flags, threads, model, files):
    given = flags.format(few=files / "train.csv", many=ROOT / "engine/assets/mr/train.tsv")
    first, *later = parse(given.split())
    assert (
        model in with_model_chosen(first, later, Machine(False, threads, True), print).start.model
    )


def test_a_cpu_with_avx2_alone_gets_a_model_that_it_can_finish():
    """MiniLM trains on 1,000 tokens a second there, and this job has about a million."""
    (request,) = parse(["--phase=finetune", f"--train={ROOT / 'engine/assets/mr/train.tsv'}"])
    newer, older = (
        with_model_chosen(request, [], Machine(False, 2, False, avx2_alone), print).start.preset
        for avx2_alone in (False, True)
    )
    assert (newer, older) == ("mini", "tiny")


def test_a_resume_keeps_the_model_that_was_chosen(files, models, tmp_path, monkeypatch):
    chosen = f"--phase finetune --train {files}/train.csv --steps 1 --folds 0"
    monkeypatch.setattr(
        "engine.config.default_model._for_cpu", lambda *_: (f"{models}/bert", "base")
    )
    run(chosen, tmp_path)
    monkeypatch.setattr("engine.config.default_model._for_cpu", None)
    assert "already finished" in run(chosen, tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["model"] == f"{models}/bert"


def test_intervals_hold_the_truth_as_often_as_they_say():
    draws = np.random.default_rng(0)
    levels = draws.random((600, 80))
    right, other = (levels < 0.7), (levels > 0.1) & (levels < 0.72)
    accuracies = np.array([accuracy_interval(each) for each in right])
    gains = np.array([gain_interval(*pair) for pair in zip(right, other, strict=True)])
    for intervals, truth in ((accuracies, 0.7), (gains, 0.08)):
        assert 0.92 < ((intervals[:, 0] < truth) & (truth < intervals[:, 1])).mean() < 0.99


@pytest.mark.parametrize("family", ["electra-discriminator", "modernbert", "deberta-v3"])
def test_the_polarity_head_outlasts_another_phase(family, models, files, tmp_path):
    (config := tmp_path / "a.toml").write_text("".join(f"[{p}]\nsteps = 1\n" for p in PHASES))
    chosen = f"--phase polarity word finetune --config {config} --model {models}/{family}"
    said = run(f"{chosen} --train {files}/train.csv --folds 2", tmp_path / "run")
    assert "the polarity phase's, fitted" in said and "without pre-training " in said
