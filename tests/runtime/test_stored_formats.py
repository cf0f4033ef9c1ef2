"""What earlier releases stored still opens. `tests/stored/vN` is never rewritten.

Each holds a finished `--phase all` run with only the middle checkpoint of each phase left, its inputs,
and the scores that its classifier gave. v1 is a BERT. v2, with checkpoints of format 2, is a ModernBERT.
"""

import hashlib
import json
import re
import shutil

import pytest
from safetensors.torch import load_file

import engine
from engine.data.corpus.corpus import open_corpus
from engine.tensor_files import read_metadata, write_tensors

from ..support import CASES, ROOT, assert_close, request_for, run, splits_of, summary, weights
from .earlier_inputs import SCENARIOS, byte_level_tokenizer, write_inputs

only_v1 = pytest.mark.parametrize("stored", [ROOT / "tests/stored/v1"], ids=["v1"], indirect=True)


@pytest.fixture(params=sorted((ROOT / "tests/stored").glob("v*")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return request.param


def test_a_model_gives_its_scores(stored):
    expected = json.loads((stored / "scores.json").read_text())
    scores = engine.load("run/finetune/model", device="cpu", precision="fp32").scores(
        list(expected)
    )
    assert_close(scores, list(expected.values()))


@pytest.mark.parametrize("phase", ["word", "sentence", "finetune"])
def test_a_run_resumes_to_its_weights(phase, stored, tmp_path):
    folder = tmp_path / "copy/run" / phase
    assert "already finished" in run(f"--config {folder}/config.toml", folder)
    (folder / "summary.json").unlink()
    assert "resuming from step 3" in run(f"--config {folder}/config.toml", folder)
    assert_close(weights(folder), weights(stored / "run" / phase), 1e-3)


@only_v1
def test_a_bilstm_keeps_its_weights_names(stored, flags, tmp_path):
    """Its weights are too large to store here."""
    run(flags["bilstm"], tmp_path / "lstm")
    exported = load_file(tmp_path / "lstm/model/model.safetensors")
    shapes = {name: list(weight.shape) for name, weight in exported.items()}
    assert shapes == json.loads((stored / "bilstm-shapes.json").read_text())


@only_v1
def test_a_bilstm_resumes_from_a_checkpoint_of_format_1(stored, flags, tmp_path):
    folder, chosen = tmp_path / "lstm", f"{flags['bilstm']} --save-every 3"
    run(chosen, folder)
    whole, (middle, last) = weights(folder), sorted((folder / "checkpoints").iterdir())
    tensors = {re.sub(r"/(encoder|head)\.", "/", n): t for n, t in load_file(middle).items()}
    old_names = json.loads((stored / "bilstm-shapes.json").read_text())
    assert {f"weight/{name}" for name in old_names} <= tensors.keys()
    facts = json.loads(read_metadata(middle)["sentiwsp"]) | {"format": 1}
    write_tensors(middle, tensors, {"sentiwsp": json.dumps(facts)})
    last.unlink()
    (folder / "summary.json").unlink()
    assert "resuming from step 3" in run(chosen, folder) and weights(folder).equal(whole)


DIGESTS = json.loads((ROOT / "tests/stored/data-v1.json").read_text())


@pytest.mark.parametrize("name", DIGESTS)
def test_an_earlier_run_finds_its_own_data(name, tmp_path, monkeypatch):
    """The digests are those that the first release gave, on files that are read otherwise today."""
    monkeypatch.chdir(write_inputs(tmp_path))
    values = SCENARIOS[name] | {"max_length": 16, "data_rules": 1}
    if values.get("phase") == "finetune":
        splits = splits_of(**values)
        assert [splits.digest(), *splits.labels] == DIGESTS[name]
    else:
        corpus = open_corpus(request_for(**values).corpus_request(), byte_level_tokenizer(), print)
        assert [corpus.digest, corpus.lexicon_digest] == DIGESTS[name]


def test_an_earlier_run_keeps_its_defaults_until_it_is_overwritten(tmp_path, monkeypatch):
    chosen = (
        f"--phase finetune --model bilstm --train {CASES}/na-labels.csv --valid {CASES}/table.txt"
    )
    chosen, folder = f"{chosen} --steps 2 --save-every 1", tmp_path / "run"
    folder.mkdir()
    record = {"phase": "finetune", "from_scratch": False, "seed": 0, "steps": 2, "batch_size": 64}
    record |= {"lr": 1e-3, "warmup": 0.0, "weight_decay": 0.0, "max_length": 48}
    record |= {"layer_decay": 1.0, "precision": "auto"}
    inputs = {"data": DIGESTS["missing labels"][0], "model": "bilstm"}
    (folder / "run.json").write_text(
        json.dumps({"format": 1, "settings": record, "inputs": inputs})
    )
    assert "max length: 48" in run(chosen, folder) and "NA" in summary(folder)["labels"]
    assert "already finished" in run(chosen, folder)
    assert "max length: 64" in run(f"{chosen} --overwrite", folder)
    assert summary(folder)["labels"] == ["negative", "None", "positive"]


@only_v1
def test_an_earlier_run_resumes_beside_a_stray_weights_file(stored, tmp_path):
    folder, start = tmp_path / "copy/run/word", tmp_path / "copy/start"
    stray = shutil.copy(start / "model.safetensors", start / "model_old.safetensors")
    record = json.loads((folder / "run.json").read_text())
    both = hashlib.sha256(stray.read_bytes() * 2).hexdigest()[:16] + record["inputs"]["model"][16:]
    record["inputs"] |= {"model": both, "generator": both}
    (folder / "run.json").write_text(json.dumps(record))
    assert "already finished" in run(f"--config {folder}/config.toml", folder)


def test_an_export_gives_its_scores():
    """It is v1's classifier in int8, at the first version of that format."""
    expected = json.loads((ROOT / "tests/stored/v1/scores.json").read_text())
    scores = engine.load(ROOT / "tests/stored/export-v1").scores(list(expected))
    assert_close(scores, list(expected.values()), 1e-2)
