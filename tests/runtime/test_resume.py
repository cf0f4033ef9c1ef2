"""A run that is stopped, killed or starved of disk ends with the unbroken run's weights."""

import os
import random
import resource
import shlex
import signal
import time
from functools import partial

import pytest
import torch

from engine.config.arguments import parse
from engine.errors import UserError
from engine.runtime import checkpoints
from engine.runtime.loop import Loop
from engine.training import train

from ..support import metrics, run, start, status, stop_before, weights

SAVING = "--save-every 1 --log-every 1"


def assert_same_run(a, b):
    assert torch.equal(weights(a), weights(b))
    assert [(m["step"], m["loss"]) for m in metrics(a)] == [
        (m["step"], m["loss"]) for m in metrics(b)
    ]


@pytest.mark.parametrize(
    ("phase", "steps"),
    [("word", 8), ("sentence", 11), ("polarity", 8), ("finetune", 10), ("bilstm", 6)],
)
def test_stopping_at_every_step(phase, steps, flags, tmp_path, monkeypatch):
    chosen = f"{flags[phase]} --save-every 1 --log-every 2"
    run(chosen, tmp_path / "whole")
    for number in range(1, steps):
        with stop_before(monkeypatch, number):
            run(chosen, tmp_path / "broken")
    assert f"resuming from step {steps - 1}" in run(chosen, tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert "already finished" in run(chosen, tmp_path / "broken")


@pytest.mark.parametrize("phase", ["word", "sentence", "finetune"])
@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_kill_at_random_moments(phase, kills, flags, tmp_path):
    """Each run starts with an empty cache, so a kill may land in preparation, a step or a save."""
    chosen, draws = f"{flags[phase]} {SAVING}", random.Random(0)
    process, began = (
        start(chosen, tmp_path / "whole", SENTIWSP_CACHE=str(tmp_path)),
        time.monotonic(),
    )
    assert status(process) == 0
    seconds = time.monotonic() - began
    for number in range(kills):
        folder, cache = tmp_path / f"run{number}", str(tmp_path / f"cache{number}")
        process = start(chosen, folder, SENTIWSP_CACHE=cache)
        time.sleep(seconds * (1 - draws.random() ** 2))
        process.kill()
        process.join()
        assert status(start(chosen, folder, SENTIWSP_CACHE=cache)) == 0
        assert_same_run(tmp_path / "whole", folder)
        assert not list(folder.rglob("*.partial"))


def signal_at_step_three(number):
    if number == signal.SIGHUP:  # The tests themselves may run under nohup.
        signal.signal(number, signal.SIG_DFL)
    step = Loop.step
    Loop.step = lambda self, at: (at == 2 and signal.raise_signal(number)) or step(self, at)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_and_stops(number, flags, tmp_path):
    assert (
        status(start(flags["word"], tmp_path / "a", partial(signal_at_step_three, number)))
        == 128 + number
    )
    assert "stopped and saved at step 3" in (tmp_path / "a.log").read_text()
    assert "resuming from step 3" in run(flags["word"], tmp_path / "a")
    run(flags["word"], tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def fill_the_disk_at_step_four():
    save = checkpoints.save

    def limited(folder, step, *rest):
        if step == 4:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        save(folder, step, *rest)

    checkpoints.save = limited


def test_a_full_disk_and_then_a_truncated_checkpoint(flags, tmp_path):
    chosen, folder = f"{flags['word']} {SAVING}", tmp_path / "a"
    assert status(start(chosen, folder, fill_the_disk_at_step_four)) == 1
    log = (tmp_path / "a.log").read_text()
    assert "step 4 was not saved" in log and "Traceback" not in log
    _, newest = sorted((folder / "checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-100])
    said = run(chosen, folder)
    assert "is damaged, so the one before it is used" in said and "resuming from step 2" in said
    run(chosen, tmp_path / "b")
    assert_same_run(folder, tmp_path / "b")


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(flags, tmp_path):
    with pytest.raises(UserError, match="not finite at step 2"):
        run(f"{flags['word']} --lr 1e30 --save-every 1", tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [
        "step-0000000001.safetensors"
    ]
    assert not (tmp_path / "model").exists()


def test_a_newer_checkpoint_is_refused(flags, tmp_path, monkeypatch):
    with monkeypatch.context() as newer, stop_before(newer, 2):
        newer.setattr(checkpoints, "FORMAT", 3)
        run(f"{flags['word']} {SAVING}", tmp_path)
    with pytest.raises(UserError, match=r"format version 3.*Upgrade"):
        run(flags["word"], tmp_path)


def test_all_phases_resume(models, reviews, tmp_path, monkeypatch):
    config = tmp_path / "all.toml"
    config.write_text(
        "[word]\nsteps = 3\n[sentence]\ninbatch_steps = 2\nsteps = 3\nbatch_size = 4\n"
        "[polarity]\nsteps = 5\n[finetune]\nepochs = 2"
    )
    (test := tmp_path / "test.tsv").write_bytes(b"\n".join(reviews.read_bytes().split(b"\n")[:9]))
    chosen = f"--phase all --config {config} --model {models}/bert --train {reviews} --test {test}"
    chosen += f" --device cpu {SAVING}"
    said = run(chosen, tmp_path / "whole")
    assert "left out 8 training rows" in said and "test accuracy" in said
    for number in (2, 4, 6):  # Each is past the end of the phase before.
        with stop_before(monkeypatch, number):
            run(chosen, tmp_path / "broken")
    run(chosen, tmp_path / "broken")
    for phase in ("word", "sentence", "polarity", "finetune", "finetune/without-pretraining"):
        assert_same_run(tmp_path / "whole" / phase, tmp_path / "broken" / phase)


@pytest.mark.parametrize("where", ["flag", "config"])
def test_the_printed_command_resumes_a_run_that_overwrote(where, flags, tmp_path, monkeypatch):
    (config := tmp_path / "a b.toml").write_text("overwrite = true")
    extra = ["--overwrite"] if where == "flag" else ["--config", str(config)]
    said = []
    with stop_before(monkeypatch, 3):
        words = [*f"{flags['word']} {SAVING}".split(), *extra, f"--output={tmp_path}/run"]
        train(parse(words), said.append)
    command = shlex.split(said[-1].removeprefix("to resume, run: "))
    assert command[1:3] == ["-m", "engine.train"]
    train(parse(command[3:]), said.append)
    assert any("resuming from step 3" in line for line in said)


def hang_up_under_nohup():
    signal_at_step_three(signal.SIGHUP)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def hang_up_and_close_the_terminal():
    signal_at_step_three(signal.SIGHUP)
    step, (reader, writer) = Loop.step, os.pipe()
    os.close(reader)
    Loop.step = lambda self, at: (at == 2 and os.dup2(writer, 1), step(self, at))[1]


def test_a_hang_up_saves_with_no_terminal_and_spares_a_run_under_nohup(flags, tmp_path):
    chosen = f"{flags['word']} --log-every 1"
    assert status(start(chosen, tmp_path / "a", hang_up_under_nohup)) == 0
    assert status(start(chosen, tmp_path / "b", hang_up_and_close_the_terminal)) == 129
    assert "resuming from step 3" in run(chosen, tmp_path / "b")
