"""Capture and replay: with CUDA's graphs on a GPU, and with recorded ones everywhere else."""

import gc
import re
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.phases.word import WordPhase
from engine.runtime.graphs import Graphs
from engine.runtime.profiling import Profile

from ..conftest import CUDA
from ..support import assert_close, gradients, loop_of

PHASES = [
    "word",
    "sentence",
    "polarity",
    "finetune",
    "bilstm",
    "modern sentence",
    "modern finetune",
]


def trained(flags, backend, steps=None):
    loop = loop_of(flags, backend)
    for step in range(steps or loop.phase.steps):
        loop.step(step)
    return loop


def weights(loop):
    return torch.cat([weight.detach().flatten() for weight in loop.phase.model.parameters()])


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("micro_batch", [None, 4])
def test_replay_trains_like_eager_launches_in_bf16(phase, micro_batch, flags, graphed):
    backend = replace(graphed, micro_batch_size=micro_batch)
    given = flags[phase] + (" --activation-checkpointing" if micro_batch else "")
    replayed, eager = (trained(given, replace(backend, graphs=on)) for on in (True, False))
    assert 0 < len(replayed.phase.graphs) < replayed.phase.steps and not len(eager.phase.graphs)
    start = weights(loop_of(given, backend))
    assert_close(weights(replayed) - start, weights(eager) - start, 1e-2 if CUDA else 0)


@pytest.mark.parametrize("phase", PHASES)
def test_a_replayed_bf16_step_follows_fp32_after_the_weights_have_moved(phase, flags, graphed):
    """The large lr makes a stale bf16 copy as plain as a wrong gradient."""
    loop = trained(f"{flags[phase]} --lr 2e-2", graphed, 2)
    captures = Graphs.captures
    actual = gradients(loop, 1, comparable=True)
    assert Graphs.captures == captures
    with loop.phase.running_on(replace(graphed, dtype=torch.float32, graphs=False)):
        expected = gradients(loop, 1, comparable=True)
    for ours, exact in zip(actual, expected, strict=True):
        assert_close(ours, exact, 0.1)


@pytest.mark.parametrize("phase", ["word", "sentence", "modern sentence"])
def test_the_triton_launchers_freeze_nothing(phase, flags, graphed, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("SENTIWSP_KERNELS", "triton")
    monkeypatch.setattr(type(graphed), "round_tokens", lambda *_: 32)  # The interpreter is slow.
    monkeypatch.setattr(type(graphed), "round_sequences", lambda _, count: count)
    given = f"{flags[phase]} --batch-size 2 --max-length 8 --steps {2 if phase == 'word' else 0}"
    backend = replace(graphed, dtype=torch.float32)
    replayed, eager = (trained(given, replace(backend, graphs=on)) for on in (True, False))
    # The sentence phase's loss has a graph of its own.
    assert len(replayed.phase.graphs) == (1 if phase == "word" else 2) and replayed.phase.steps == 2
    assert_close(weights(replayed), weights(eager), 1e-6)


def test_a_value_from_the_host_is_frozen(graphed):
    """Without this, the tests above could pass on a replay that ran the Python again."""
    graphs, factor = Graphs(graphed), [2.0]
    total = torch.zeros(2, device=graphed.device)

    def work(batch):
        return total.add_(batch["x"] * factor[0]) + 0

    assert graphs.run(work, {"x": np.float32([1, 2])}).tolist() == [2, 4]
    assert total.tolist() == [2, 4]  # The capture added nothing.
    factor[0] = 100.0
    assert graphs.run(work, {"x": np.float32([3, 4])}).tolist() == [8, 12]


@pytest.mark.parametrize("phase", PHASES)
def test_a_finished_phase_frees_its_graphs_without_the_collector(phase, flags, graphed):
    loop = trained(flags[phase], graphed)
    owners = [loop.phase, loop.optimizer, getattr(loop.phase, "windows", loop.phase)]
    alive = [weakref.ref(owner) for owner in owners]
    gc.disable()
    try:
        del loop, owners
        assert [each() for each in alive] == [None] * 3
    finally:
        gc.enable()


def test_the_collector_is_off_during_a_capture_only(graphed):
    seen = []

    def work(batch):
        seen.append(gc.isenabled())
        return batch["x"] + 1

    Graphs(graphed).run(work, {"x": np.float32([1])})
    assert seen == [True, False] and gc.isenabled()


@pytest.mark.parametrize(
    ("steps", "traced", "included"), [(40, "13 to 22", None), (18, "6 to 15", "1")]
)
def test_a_profile_waits_for_the_shapes_to_settle(steps, traced, included, graphed, tmp_path):
    graphs, said = Graphs(graphed), []
    profile = Profile(
        tmp_path / "trace.json", WordPhase.profile_from, range(steps), CUDA, said.append
    )

    def work(batch):
        return batch["x"] + 1

    for step in range(steps):
        with profile.step(step):
            graphs.run(work, {"x": np.zeros({4: 2, 11: 3}.get(step, 1), np.float32)})
    assert f"steps {traced}," in said[0] and (tmp_path / "trace.json").is_file()
    found = re.search(r"(\d+) graph captures", "".join(said))
    assert (found and found[1]) == included
