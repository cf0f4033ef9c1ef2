import json
import os
import platform
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from engine.errors import UserError
from engine.phases.word import WordPhase

from ..support import assert_close, metrics, run, start, status, stop_before, weights


def test_a_run_says_its_path_logs_and_learns(flags, tmp_path):
    said = run(f"{flags['word']} --steps 40 --log-every 10 --lr 5e-3", tmp_path)
    assert all(part in said for part in ("device: cpu", "precision:", "kernels: ", "120 sentences"))
    lines = metrics(tmp_path)
    assert [line["step"] for line in lines] == [10, 20, 30, 40]
    assert {
        "generator_loss",
        "detection_loss",
        "precision",
        "recall",
        "tokens_per_s",
        "memory_gib",
    } < lines[0].keys()
    assert lines[-1]["generator_loss"] < lines[0]["generator_loss"] - 0.5


def test_tensorboard_and_wandb_offline(flags, tmp_path):
    pytest.importorskip("wandb")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    folder, home = (
        tmp_path / "run",
        {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")},
    )
    chosen = f"{flags['word']} --report-to tensorboard wandb"
    assert (
        status(start(chosen, folder, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", **home))
        == 0
    )
    logged = events.EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert_close([event.value for event in logged], [line["loss"] for line in metrics(folder)])
    (stored,) = folder.glob("wandb/offline-*/*.wandb")
    assert b"detection_loss" in stored.read_bytes()


def test_a_resume_continues_its_wandb_run(flags, tmp_path, monkeypatch):
    wandb, started = pytest.importorskip("wandb"), []

    def init(id=None, resume=None, **_):
        assert id is None or resume == "allow"
        started.append(id or f"run{len(started)}")
        return SimpleNamespace(id=started[-1], log=lambda *_: None, finish=lambda: None)

    monkeypatch.setattr(wandb, "init", init)
    chosen = f"{flags['word']} --report-to wandb --save-every 2"
    for number in (1, 5):  # The first stop comes before any checkpoint.
        with stop_before(monkeypatch, number):
            run(chosen, tmp_path)
    run(chosen, tmp_path)
    run(f"{chosen} --overwrite", tmp_path)
    assert started == ["run0", "run0", "run0", "run3"]


def as_on_windows():
    sys.modules["resource"] = None
    platform.system = lambda: "Windows"
    psutil.Process.memory_info = lambda _: SimpleNamespace(peak_wset=2**30, rss=0)
    for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"):
        delattr(signal, name)
    del os.sched_getaffinity


def as_on_macos():
    sys.modules["faiss"] = SimpleNamespace(__spec__=sys.__spec__)  # Any use of it fails.
    platform.system = lambda: "Darwin"
    del os.sched_getaffinity


@pytest.mark.parametrize("system", [as_on_windows, as_on_macos])
def test_a_run_needs_nothing_that_another_system_lacks(system, flags, tmp_path):
    search = "auto" if system is as_on_macos else "torch"
    assert status(start(f"{flags['sentence']} --search {search}", tmp_path / "run", system)) == 0
    assert metrics(tmp_path / "run")[-1]["memory_gib"] > 0


def test_a_profile_marks_each_part(flags, tmp_path):
    said = run(f"{flags['sentence']} --profile", tmp_path)
    names = {
        event.get("name")
        for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    assert {"data", "forward", "backward", "optimizer", "refresh"} <= names and "ms a step" in said


def test_running_out_of_memory_names_the_flags(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(WordPhase, "loss", lambda *_: torch.empty(2**60, dtype=torch.int8))
    with pytest.raises(UserError, match=r"--micro-batch-size.*--activation-checkpointing"):
        run(flags["word"], tmp_path)


class FusedAdam(torch.optim.Optimizer):
    """apex's interface: the step count is in the group, and the state is made only if absent."""

    def __init__(self, params, betas, eps, adam_w_mode):
        assert adam_w_mode
        super().__init__(params, {"betas": betas, "eps": eps})

    def step(self):
        for group in self.param_groups:
            group["step"] += 1
            (weight,), (b1, b2), count = group["params"], group["betas"], group["step"]
            m = self.state[weight]["exp_avg"].lerp_(weight.grad, 1 - b1) / (1 - b1**count)
            v = self.state[weight]["exp_avg_sq"].lerp_(weight.grad**2, 1 - b2) / (1 - b2**count)
            weight -= group["lr"] * (m / (v.sqrt() + group["eps"]) + group["weight_decay"] * weight)


def test_apex_is_driven_like_our_optimizer(flags, tmp_path, monkeypatch):
    chosen = f"{flags['finetune']} --precision fp32"
    monkeypatch.setitem(sys.modules, "apex.optimizers", None)
    with pytest.raises(UserError, match="NVIDIA's apex"):
        run(f"{chosen} --optimizer apex", tmp_path / "apex")
    monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedAdam=FusedAdam))
    run(f"{chosen} --optimizer apex", tmp_path / "apex")
    run(chosen, tmp_path / "ours")
    assert_close(weights(tmp_path / "apex"), weights(tmp_path / "ours"), 1e-5)
