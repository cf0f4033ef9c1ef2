"""What holds for a step of every phase, however it is computed."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.on_meta import TritonOnMeta
from engine.runtime.backend import Backend
from engine.runtime.graphs import shapes

from ..conftest import CUDA
from ..support import assert_close, gradients, loop_of, run, weights

STEPS = [
    ("word", 0),
    ("sentence", 0),
    ("sentence", 2),
    ("polarity", 0),
    ("finetune", 4),
    ("bilstm", 0),
    ("modern word", 0),
    ("modern finetune", 0),
]


@pytest.mark.parametrize(("phase", "step"), STEPS)
@pytest.mark.parametrize(
    "saving", ["--micro-batch-size 1", "--micro-batch-size 5 --activation-checkpointing"]
)
def test_saving_memory_keeps_the_gradient_with_dropout_on(phase, step, saving, flags):
    whole, parts = (
        gradients(loop_of(f"{flags[phase]} --precision fp32 {f}"), step) for f in ("", saving)
    )
    for actual, expected in zip(parts, whole, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("phase", "step"), STEPS)
def test_bf16_follows_fp32(phase, step, flags):
    half, full = (
        gradients(loop_of(f"{flags[phase]} --precision {p}"), step, comparable=True)
        for p in ("bf16", "fp32")
    )
    assert_close(half[0], full[0], 0.05)
    assert_close(half[1], full[1], 0.1)


@pytest.mark.parametrize(
    "phase", [pytest.param(p, marks=[pytest.mark.gpu] * CUDA) for p in ("word", "sentence")]
)
def test_whole_steps_through_the_triton_kernels(phase, flags):
    results = []
    for where in ("--kernels reference", f"--kernels triton --device {'cuda' if CUDA else 'cpu'}"):
        stages = "--inbatch-steps 1 --steps 1 --max-sentences 4 --negatives 1" * (
            phase == "sentence"
        )
        loop = loop_of(
            f"{flags[phase]} {where} {stages} --precision fp32 --batch-size 2 --max-length 12"
        )
        before = torch.cat([w.detach().flatten() for w in loop.phase.model.parameters()])
        for step in range(min(loop.phase.steps, 3)):
            loop.step(step)
        results.append(
            torch.cat([w.detach().flatten() for w in loop.phase.model.parameters()]) - before
        )
    assert_close(results[1], results[0], 1e-2)


@pytest.mark.parametrize(("phase", "step"), STEPS)
def test_a_gpu_step_never_reads_on_the_host(phase, step, flags):
    """On the meta device a read raises, and so does a tensor left on the CPU."""
    pytest.importorskip("triton")
    loop = loop_of(flags[phase], Backend(torch.device("meta"), torch.bfloat16))
    with TritonOnMeta() as recorded:
        sums = loop.phase.train(loop.phase.batch(step))
        norm = loop.optimizer.step(1e-3, 1)
    assert sums.is_meta and norm.is_meta and recorded.launches


@pytest.mark.parametrize(
    ("phase", "size", "most"), [("word", 128, 8), ("sentence", 64, 8), ("finetune", 32, 6)]
)
def test_a_thousand_batches_need_few_graphs(phase, size, most):
    stage = "--inbatch-steps 1000 --steps 0" * (phase == "sentence")
    made = loop_of(f"--phase {phase} --from-scratch --device cpu --batch-size {size} {stage}").phase
    made.backend = replace(made.backend, device=torch.device("meta"))
    assert len({shapes(made.batch(step).passes[0]) for step in range(1000)}) <= most


def test_dropout_is_on_in_every_step_and_differs(flags):
    loop = loop_of(flags["finetune"])
    for step in range(6):  # Past the first evaluation.
        loop.step(step)
    keys = [loop.phase.batch(step).passes[0]["keys"][:50] for step in (6, 7)]
    assert len(np.unique(keys)) == 100
    batch = loop.phase.backend.put(loop.phase.batch(6).passes[0])
    assert loop.phase.loss(batch) != loop.phase.loss(
        {k: v for k, v in batch.items() if k != "keys"}
    )


@pytest.mark.parametrize("phase", ["finetune", "bilstm"])
def test_the_best_epoch_is_scored_with_its_own_bf16_copies(phase, flags):
    loop = loop_of(f"{flags[phase]} --precision bf16")
    loop.phase.steps = 99
    for step in range(6):  # The first epoch is the best so far, and one more step follows it.
        loop.step(step)
    loop.phase.finish()
    copies = [(w.bf16_copy, w) for w in loop.phase.model.parameters() if hasattr(w, "bf16_copy")]
    assert copies and all(torch.equal(bf16_copy, weight.bfloat16()) for bf16_copy, weight in copies)


def test_head_steps_keep_detection_out_of_the_encoder(flags):
    loop = loop_of(f"{flags['word']} --head-steps 1")
    for step in (0, 1):
        gradients(loop, step)
        assert loop.phase.model.detection_head.dense.weight.grad.any()
        assert loop.phase.model.discriminator.layers[0].up.weight.grad.any() == bool(step)


@pytest.mark.parametrize(("phase", "step"), STEPS)
def test_a_gpu_step_adds_to_no_weight_with_atomics(phase, step, flags):
    """Their order varies, so a resumed run would not end with the same bits."""
    pytest.importorskip("triton")
    loop = loop_of(flags[phase], Backend(torch.device("meta"), torch.bfloat16))
    with TritonOnMeta() as recorded:
        loop.phase.train(loop.phase.batch(step))
    atomic = [args[0] for op, args in recorded.calls if re.search("index_add|scatter_add", str(op))]
    assert not any(target._base is loop.optimizer.grads for target in atomic)
    assert any(kernel.fn.__module__.endswith("embedding") for kernel, _, _ in recorded.launches)


@pytest.mark.gpu
@pytest.mark.parametrize("phase", ["word", "sentence", "polarity", "finetune"])
def test_a_gpu_run_resumes_to_the_same_bits(phase, flags, tmp_path):
    given = f"{flags[phase]} --device cuda --save-every 3"
    assert "self-check: " in run(given, tmp_path)
    whole = weights(tmp_path)
    (tmp_path / "summary.json").unlink()
    max((tmp_path / "checkpoints").iterdir()).unlink()
    assert "resuming from step" in run(given, tmp_path)
    assert torch.equal(weights(tmp_path), whole)


@pytest.mark.parametrize("phase", ["word --head-steps 1", "sentence", "modern finetune"])
def test_gradients_kept_in_bf16_give_the_update_of_widened_ones(phase, flags):
    name, dashes, extra = phase.partition(" --")
    kept, widened = (loop_of(f"{flags[name]} {dashes}{extra} --precision bf16") for _ in range(2))
    for step in range(2):
        _, norm = kept.update(kept.phase.batch(step), step)
        widened.phase.train(widened.phase.batch(step))
        assert_close(norm, widened.optimizer.step(widened.phase.lr(step), step + 1), 1e-3)
        assert not kept.optimizer.grads.any()
    for ours, theirs in zip(
        *(each.phase.model.parameters() for each in (kept, widened)), strict=True
    ):
        assert_close(ours, theirs, 1e-3)
