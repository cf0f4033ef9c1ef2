"""The check that a GPU run starts with. Each fault here is planted in one part of the fast path."""

from dataclasses import replace

import pytest
import torch

from engine.checks import step
from engine.checks.step import check_run
from engine.errors import UserError
from engine.mining import search
from engine.phases.word import WordPhase
from engine.runtime import optimizer
from engine.runtime.graphs import Graphs
from engine.runtime.ranks import Ranks
from sentiwsp_kernels import _mlm_rows, adamw, gelu, products

from ..support import ROOT, loop_of, python, run, weights


@pytest.mark.parametrize("phase", ["word", "sentence", "finetune", "bilstm"])
def test_a_sound_run_passes_and_is_left_as_it_was(phase, flags, graphed):
    loop = loop_of(flags[phase], graphed)
    with loop.optimizer.state() as state:
        before = {name: tensor.clone() for name, tensor in state.items()}
    assert "a replayed graph matches" in check_run(loop)
    assert all(torch.equal(before[name], now) for name, now in state.items())
    assert not loop.optimizer.grads.any() and loop.phase.backend == graphed


@pytest.mark.parametrize("phase", ["word", "sentence"])
def test_the_check_changes_no_result(phase, flags, tmp_path):
    given = f"{flags[phase]} --precision bf16 --self-check"
    assert "self-check: a step's loss" in run(f"{given} on", tmp_path / "on")
    assert "self-check" not in run(f"{given} auto", tmp_path / "auto")
    assert torch.equal(weights(tmp_path / "on"), weights(tmp_path / "auto"))


def test_ranks_check_together(flags, tmp_path):
    launcher = "-m torch.distributed.run --standalone --nproc-per-node 2 -m engine.train"
    given = f"{flags['sentence']} --precision bf16 --self-check on --output {tmp_path}"
    assert "self-check: a step's loss" in python(*launcher.split(), *given.split(), cwd=ROOT).stdout


def test_every_rank_replays_all_of_the_step_that_the_first_rank_chose(flags, graphed, monkeypatch):
    taken, take = [], step._Steps._take

    def counting(self, number):
        before, result = Graphs.captures, take(self, number)
        taken.append((number, Graphs.captures - before))
        return result

    monkeypatch.setattr(step._Steps, "_take", counting)
    monkeypatch.setattr(Ranks, "on_writer", lambda *_: (1, 2))  # A warm-up step, then a hard one.
    step._Steps(loop_of(flags["sentence"], graphed)).check_replay()
    assert {number for number, _ in taken} == {1, 2} and taken[-1] == (2, 0)


def test_a_frozen_host_value_names_the_graphs(flags, graphed, monkeypatch):
    batch, loss = WordPhase.batch, WordPhase.loss

    def remembering(self, number):
        self.factor = 1 + number
        return batch(self, number)

    monkeypatch.setattr(WordPhase, "batch", remembering)
    monkeypatch.setattr(WordPhase, "loss", lambda self, given: loss(self, given) * self.factor)
    with pytest.raises(UserError, match=r"in CUDA graph replay: .*Pass --no-cuda-graphs"):
        check_run(loop_of(flags["word"], graphed))
    assert "within" in check_run(loop_of(flags["word"], replace(graphed, graphs=False)))


def test_a_negated_gradient_of_the_bf16_products_stops_the_run(flags, tmp_path, monkeypatch):
    add = products.accumulate
    monkeypatch.setattr(products, "accumulate", lambda total, x, *rest: add(total, -x, *rest))
    given = f"{flags['word']} --kernels reference --self-check on --precision"
    with pytest.raises(UserError, match=r"in bf16: the gradient of \S+weight .*--precision fp32"):
        run(f"{given} bf16", tmp_path / "run")
    assert not (tmp_path / "run").exists() and "done" in run(f"{given} fp32", tmp_path / "run")


@pytest.mark.parametrize(
    ("fast", "rounding", "accepted"),
    [
        ([0.9, 0.1, 0.1, 0.1], [0.02, 0.05, 0.05, 0.05], 0.1),  # One unlucky batch stops no run.
        ([0.6, 0.5, 0.4, 0.6], [0.6, 0.3, 0.2, 0.6], 0.4),  # Nor do rounding errors in all of them.
        ([0.5, 0.5, 0.5, 0.5], [0.6, 0.02, 0.02, 0.6], None),  # But one hides no fault.
    ],
)
def test_rounding_is_told_from_a_fault(fast, rounding, accepted, flags, monkeypatch):
    def off_by(error):
        return step._Result(torch.tensor(1.0), {"weight": torch.tensor([1.0 + error])})

    def plain(self, number, dtype):
        return off_by(0 if dtype == torch.float32 else rounding[number])

    monkeypatch.setattr(step._Steps, "_eager", lambda self, number: off_by(fast[number]))
    monkeypatch.setattr(step._Steps, "_plain", plain)
    steps = step._Steps(loop_of(f"{flags['word']} --precision bf16"))
    if accepted:
        assert steps.check_eager() == pytest.approx(accepted)
    else:
        with pytest.raises(UserError, match=r"by 50\.0%"):
            steps.check_eager()


def wrong_gradient(real, kernel, grid, *args, **options):
    real(kernel, grid, *args, **options)
    if args[2] is not None:  # The backward pass.
        args[3].mul_(1.5)


def wrong_sample(real, kernel, grid, *args, **options):
    real(kernel, grid, *args, **options)
    args[5].zero_()


def no_build(*args, **options):
    raise RuntimeError("ptxas failed")


@pytest.mark.parametrize(
    ("module", "fault", "finding"),
    [
        (gelu, wrong_gradient, "the gradient of"),
        (gelu, no_build, "it raised 'ptxas failed'"),
        (_mlm_rows, wrong_sample, "the sampler"),
        (adamw, lambda *_, **__: None, "the update"),
    ],
)
@pytest.mark.parametrize("form", ["triton"], indirect=True)
def test_a_wrong_kernel_names_the_kernels(module, fault, finding, flags, device, monkeypatch):
    real = module.launch
    monkeypatch.setattr(module, "launch", lambda *args, **options: fault(real, *args, **options))
    given = f"{flags['word']} --device {device} --precision fp32 --steps 1 --batch-size 2 --max-length 8"
    with pytest.raises(UserError, match=f"in the Triton kernels: {finding}.*--kernels reference"):
        check_run(loop_of(given))
    assert "plain path already" in check_run(loop_of(f"{given} --kernels reference"))


def test_an_update_that_replays_a_stale_lr_names_the_graphs(flags, graphed, monkeypatch):
    take, update = optimizer.FlatAdamW.step, optimizer.FlatAdamW._update

    def remembering(self, lr, number):
        self.lr = lr
        return take(self, lr, number)

    def from_the_host(self, batch):
        batch["lr_and_step"][:1].fill_(self.lr)
        return update(self, batch)

    monkeypatch.setattr(optimizer.FlatAdamW, "step", remembering)
    monkeypatch.setattr(optimizer.FlatAdamW, "_update", from_the_host)
    with pytest.raises(UserError, match="in CUDA graph replay: the update"):
        check_run(loop_of(flags["word"], graphed))


def test_a_wrong_search_names_faiss(flags, monkeypatch):
    pytest.importorskip("faiss")
    monkeypatch.setattr(
        search.FaissSearch, "__call__", lambda _, q, k: q.new_zeros(len(q), k).long()
    )
    with pytest.raises(UserError, match=r"in FAISS: the search .*--search torch"):
        check_run(loop_of(f"{flags['sentence']} --search auto"))
