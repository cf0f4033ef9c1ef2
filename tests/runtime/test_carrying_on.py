"""Raising the length of a finished run."""

import shutil

import pytest
import torch

from engine.errors import UserError
from engine.runtime.loop import Loop

from ..support import metrics, run, snapshot, stop_before, summary, weights

LONGER = {"word": "--steps 14", "sentence": "--steps 14", "finetune": "--epochs 4"}


@pytest.mark.parametrize("phase", LONGER)
def test_it_goes_on_from_the_end_and_keeps_the_model_meanwhile(phase, flags, tmp_path, monkeypatch):
    short = f"{flags[phase]} --log-every 1 --save-every 1" + " --steps 2" * (phase == "sentence")
    longer, whole, stopped = f"{short} {LONGER[phase]}", tmp_path / "whole", tmp_path / "stopped"
    run(short, whole)
    shutil.copytree(whole, stopped)
    end, logged, model = summary(whole)["steps"], metrics(whole), snapshot(stopped / "model")
    assert f"resuming from step {end}" in run(longer, whole)
    assert summary(whole)["steps"] == len(metrics(whole)) > end and metrics(whole)[:end] == logged
    assert f"| {summary(whole)['steps']} |" in (whole / "model/README.md").read_text()
    assert "already finished" in run(longer, whole)
    with pytest.raises(UserError, match="holds another run"):
        run(short, whole)

    with stop_before(monkeypatch, end + 3):
        run(longer, stopped)
    assert snapshot(stopped / "model") == model and summary(stopped)["steps"] == end
    run(longer, stopped)
    assert torch.equal(weights(whole), weights(stopped))


def test_the_added_steps_have_mined_negatives(flags, tmp_path, monkeypatch):
    command, seen, step = flags["sentence"].replace("--refresh-every 3", ""), [], Loop.step

    def watched(self, at):
        result = step(self, at)
        seen.append(self.phase.windows.negatives(at).copy())
        return result

    run(f"{command} --steps 7", tmp_path)
    monkeypatch.setattr(Loop, "step", watched)
    assert "refreshed every 2" in run(f"{command} --steps 30 --log-every 1", tmp_path)
    assert len({each.tobytes() for each in seen}) == 23 and "refresh_s" in metrics(tmp_path)[9]


def test_what_may_not_change(flags, tmp_path, monkeypatch):
    command = f"{flags['word']} --save-every 1"
    run(command, tmp_path)
    with pytest.raises(UserError, match="--lr was"):
        run(f"{command} --steps 12 --lr 0.5", tmp_path)
    with stop_before(monkeypatch, 11):
        run(f"{command} --steps 12", tmp_path)
    with pytest.raises(UserError, match="got to step 11"):
        run(f"{command} --steps 9", tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    assert "checkpoints are gone" in run(f"{command} --steps 9", tmp_path)


def test_of_several_phases_only_the_last_can(models, reviews, tmp_path):
    def command(polarity, finetune):
        (config := tmp_path / "a.toml").write_text(
            f"polarity.steps = {polarity}\nfinetune.steps = {finetune}"
        )
        return f"--phase polarity finetune --model {models}/bert --train {reviews} --folds 0 --config {config}"

    run(command(2, 2), output := tmp_path / "run")
    before = snapshot(output)
    with pytest.raises(UserError, match="Move the later phases"):
        run(command(4, 2), output)
    assert snapshot(output) == before
    run(command(2, 4), output)
    assert summary(output / "finetune/without-pretraining")["steps"] == 4


def test_a_control_that_is_longer_already_stays(models, reviews, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.phases.finetune_settings._LEAST_STEPS", 32)
    monkeypatch.setattr("engine.phases.finetune_settings._LEAST_STEPS_AFTER_POLARITY", 4)
    run(f"--phase polarity --model {models}/bert --train {reviews} --steps 2", tmp_path / "a")
    command = f"--phase finetune --model {tmp_path}/a/model --train {reviews} --folds 0"
    for more, steps in (("", [16, 32]), ("--epochs 5", [20, 32]), ("--epochs 9", [36, 36])):
        run(f"{command} {more}", output := tmp_path / "b")
        assert [
            summary(each)["steps"] for each in (output, output / "without-pretraining")
        ] == steps
