"""`python -m engine.export`, and what runs its folders."""

import json
import re

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import engine
from engine import evaluate, export, predict
from engine.errors import UserError
from engine.exporting import int8
from engine.exporting.graph import Graph
from engine.inference.onnx_model import Sessions

from ..checkpoints import PADDING_FREE, STOCK
from ..support import ROOT, assert_close, python, run, snapshot

TEXTS = [
    "a good film",
    "",
    "the story is not very funny , but the cast is good " * 4,
    "so bad",
    "a",
]
QUICK_STOCK = "albert"


def exported(model, output, *flags):
    export.main([f"--model={model}", f"--output={output}", *map(str, flags)])
    return engine.load(output)


def record_of(folder):
    return json.loads((folder / "sentiwsp_export.json").read_text())


def snippet_scores(folder, monkeypatch):
    """Runs the code in the folder's README."""
    monkeypatch.chdir(folder)
    code, found = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1], {}
    exec(code, found)
    return found["scores"]


def classifier(models, name, folder, **config):
    """Saves a classifier as `transformers` would, and returns it with its tokenizer."""
    model = hf.AutoModelForSequenceClassification.from_pretrained(models / name, **config).eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(models / name)
    for each in (model, tokenizer):
        each.save_pretrained(folder)
    return model, tokenizer


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run(flags["finetune"], folder / "run")
    exported(folder / "run/model", folder / "onnx")
    return folder


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *((name, {}) for name in [*PADDING_FREE, QUICK_STOCK]),
        ("modernbert", {"classifier_pooling": "cls", "classifier_activation": "silu"}),
        *(pytest.param(n, {}, marks=pytest.mark.slow) for n in STOCK if n != QUICK_STOCK),
    ],
)
def test_every_family_gives_the_logits_of_transformers(name, config, models, reviews, tmp_path):
    stock, tokenizer = classifier(models, name, tmp_path / "model", num_labels=3, **config)
    ours = exported(tmp_path / "model", tmp_path / "onnx", "--data", reviews)
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    for aspects in (None, ["cast"] * len(TEXTS)):
        sides = (TEXTS,) if aspects is None else (aspects, [text or "a" for text in TEXTS])
        with torch.no_grad():
            alone = [
                stock(**tokenizer(*one, return_tensors="pt")).logits
                for one in zip(*sides, strict=True)
            ]
            batch = tokenizer(*sides, padding=True, return_tensors="pt")
            padded = stock(**batch).logits
        assert_close(ours.scores(sides[-1], aspects), torch.cat(alone).softmax(1))
        inputs = {each.name: batch[each.name].numpy() for each in session.get_inputs()}
        assert_close(session.run(None, inputs)[0], padded)
    assert ours.scores([]).shape == (0, 3)
    for file in (tmp_path / "onnx").iterdir():
        for path in (tmp_path, models, ROOT, hf.__path__[0]):
            assert str(path).encode() not in file.read_bytes()


@pytest.mark.parametrize("kind", ["bilstm", "bilstm-attention"])
def test_a_bilstm_exports(kind, flags, reviews, tmp_path, monkeypatch):
    run(f"{flags['bilstm']} --model {kind} --steps 2", tmp_path / "run")
    original = engine.load(tmp_path / "run/model", device="cpu")
    assert_close(exported(original.name, tmp_path / "onnx").scores(TEXTS), original.scores(TEXTS))
    expected = original.scores(["A warm and funny film.", "Two dull hours."])
    assert_close(snippet_scores(tmp_path / "onnx", monkeypatch), expected)


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification", None])
def test_int8_is_close_and_needs_only_two_packages(problem, models, reviews, tmp_path, monkeypatch):
    count = 1 if problem == "regression" else 3
    classifier(models, "bert", tmp_path / "model", num_labels=count, problem_type=problem)
    original = engine.load(tmp_path / "model", device="cpu", precision="fp32")
    small = exported(original.name, tmp_path / "int8", "--int8", "--data", reviews)
    assert "int8" in small.describe() and record_of(tmp_path / "int8")["check"]["agreeing"] >= 118
    assert 0 < np.abs(small.scores(TEXTS) - original.scores(TEXTS)).max() < 0.1
    assert small.predict(TEXTS)[0].keys() == original.predict(TEXTS)[0].keys()
    expected = small.scores(["A warm and funny film.", "Two dull hours."])
    assert_close(snippet_scores(tmp_path / "int8", monkeypatch), expected, 1e-2)


@given(st.integers(0, 2**31), st.integers(1, 9), st.integers(1, 70))
def test_an_int8_product_is_near_float64_and_each_row_is_its_own(seed, rows, width):
    draws, g = np.random.default_rng(seed), Graph()
    table = draws.normal(size=(rows + 1, width)) * 10.0 ** draws.integers(-4, 4, (rows + 1, 1))
    table[-1], weight = 0, draws.normal(size=(width, 5))
    x = g("Gather", table, g("Reshape", "input_ids", [-1]))
    model = g.model(["input_ids"], g("MatMul", x, g.constant(weight, "weight")), 5)
    session = onnxruntime.InferenceSession(int8.quantised(model, ["weight"]).SerializeToString())
    ids = np.arange(rows + 1)[:, None]
    (together,) = session.run(None, {"input_ids": ids})
    bound = width * np.abs(table).max(1, keepdims=True) * np.abs(weight).max(0) / 80
    assert (np.abs(together - table @ weight) <= bound).all()
    assert (session.run(None, {"input_ids": ids[:1]})[0] == together[:1]).all()


def test_a_sensitive_layer_stays_in_float(models, reviews, tmp_path, capsys):
    """One huge activation, which the next product ignores, leaves int8 nothing for the others."""
    model, tokenizer = classifier(models, "bert", tmp_path / "model")
    layer = model.bert.encoder.layer[0]
    layer.intermediate.dense.bias.data[0], layer.output.dense.weight.data[:, 0] = 1e4, 0
    texts = [line.split("\t")[1] for line in reviews.read_text().splitlines()[1:]]
    gaps = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.diff().detach()
    model.classifier.bias.data[1] -= gaps.quantile(0.25)
    model.save_pretrained(tmp_path / "model")
    exported(tmp_path / "model", tmp_path / "int8", "--int8", "--data", reviews)
    record = record_of(tmp_path / "int8")
    assert record["kept_in_float"][0] == "layers.0.down" and record["precision"] == "int8"
    assert record["check"]["agreeing"] >= 118
    assert "kept in float: layers.0.down" in capsys.readouterr().out


def test_half_a_point_of_accuracy_is_too_much():
    from engine.exporting.checking import Check

    assert Check(1000, 980, 0.1, "accuracy", 0.8, 0.795, 0.8 - 0.795).close_enough
    assert not Check(1000, 990, 0.1, "accuracy", 0.8, 0.794, 0.006).close_enough
    assert not Check(1000, 979, 0.1).close_enough


def test_it_is_checked_on_the_runs_validation_data_while_that_is_there(flags, reviews, tmp_path):
    (copy := tmp_path / "reviews.tsv").write_bytes(reviews.read_bytes())
    run(f"{flags['finetune']} --train {copy} --epochs 1", tmp_path / "run")
    exported(tmp_path / "run/model", tmp_path / "a")
    check = record_of(tmp_path / "a")["check"]
    assert (check["texts"], check["agreeing"], check["metric"]) == (12, 12, "accuracy")
    copy.unlink()
    exported(tmp_path / "run/model", tmp_path / "b")
    assert record_of(tmp_path / "b")["check"]["on"] == "bundled movie reviews"


def test_the_commands_run_an_export_without_torch(trained, reviews, capsys):
    code = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = sys.modules["onnx"] = None
import engine
from engine import evaluate, predict
evaluate.main(["--model={trained}/onnx", "--test={reviews}"])
predict.main(["--model={trained}/onnx", "--explain", "a good film"])
assert engine.load("{trained}/onnx").labels
"""
    scored, predicted = map(json.loads, python("-c", code).stdout.splitlines())
    original = [f"--model={trained}/run/model", "--precision=fp32"]
    evaluate.main([*original, f"--test={reviews}"])
    predict.main([*original, "--explain", "a good film"])
    expected = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert scored == expected[0] and predicted["label"] == expected[1]["label"]
    weights = ([w for _, w in each["explanation"]] for each in (predicted, expected[1]))
    assert_close(*weights, 1e-2)


def test_threads_and_batches_change_nothing(trained, reviews, monkeypatch):
    model, results = engine.load(trained / "onnx"), []
    texts = model.encode(reviews.read_text().splitlines(), None)
    for threads in ("1", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        results.append(Sessions(trained / "onnx/model.onnx", 0).logits(texts, 2))
    assert_close(*results, 1e-6)


def test_it_replaces_only_its_own_files_and_only_when_asked(trained, tmp_path):
    model, before = trained / "run/model", snapshot(trained)
    for output, flags, said in [
        (model, ["--overwrite"], "holds no export"),
        (model / "config.json", [], "holds no export"),
        (trained / "onnx", [], "--overwrite"),
    ]:
        with pytest.raises(UserError, match=said):
            exported(model, output, *flags)
    assert snapshot(trained) == before
    exported(model, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert exported(model, tmp_path, "--overwrite").labels
    assert (tmp_path / "notes.txt").read_text() == "mine"
    modes = {file.stat().st_mode for file in tmp_path.iterdir()}
    assert len(modes) == 1


def test_what_an_export_cannot_do_is_named(trained, models, flags, tmp_path):
    folder = trained / "onnx"
    for said, attempt in {
        "scores alone": lambda: engine.load(folder).embed(["a"]),
        "--device": lambda: engine.load(folder, device="cuda"),
        "--precision": lambda: engine.load(folder, precision="bf16"),
        "without an aspect": lambda: engine.load(folder).scores(["a"], ["b"]),
        "can only predict": lambda: run(f"{flags['finetune']} --model {folder}", tmp_path / "a"),
        "not a classifier": lambda: exported(models / "bert", tmp_path / "b"),
    }.items():
        with pytest.raises(UserError, match=said):
            attempt()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["model.onnx", "model.onnx_data", "config.json", "sentiwsp_export.json"]
)
def test_damage_is_noticed(name, trained, tmp_path):
    for file in (trained / "onnx").iterdir():
        content = file.read_bytes()
        (tmp_path / file.name).write_bytes(
            content[:-9] + bytes(9) if file.name == name else content
        )
    with pytest.raises(UserError, match=r"damaged|can't be read"):
        engine.load(tmp_path)
