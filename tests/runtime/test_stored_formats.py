"""What earlier releases stored still opens. `tests/stored/vN` is never rewritten.

Each holds a finished `--phase all` run with only the middle checkpoint of each phase left, its inputs,
and the scores that its classifier gave.
"""

import json
import shutil

import pytest

import engine
from engine.models.bilstm import BiLSTM

from ..support import ROOT, assert_close, run, weights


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


def test_a_bilstm_keeps_its_weights_names(stored):
    """Its weights are too large to store here."""
    shapes = {
        name: list(weight.shape) for name, weight in BiLSTM(30_522, 2, True).state_dict().items()
    }
    assert shapes == json.loads((stored / "bilstm-shapes.json").read_text())
