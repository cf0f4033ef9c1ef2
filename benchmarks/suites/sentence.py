"""A sentence-phase step, with in-batch and with hard negatives. Refreshes are timed apart."""

from __future__ import annotations

from functools import partial

from engine.data.ragged import Ragged

from .. import best_stock, ours, stock
from ..measure import ENGINE, Case
from ..stock_models import Sentence
from ..workload import Plan, Workload, forward_flops


def _case(load: Workload, preset: str, size: int, hard: bool, name: str) -> Case:
    steps, folder = 8 if load.on_gpu else 1 if hard else 2, load.model(preset) / "model"
    stages = (0, steps) if hard else (steps, 0)
    flags = ["--phase=sentence", *next(iter(load.texts.values())), f"--batch-size={size}"]
    flags += [f"--inbatch-steps={stages[0]}", f"--steps={stages[1]}", f"--refresh-every={steps}"]
    phase = load.batches(flags)
    ours.draw_negatives(phase)
    drawn = [phase.sequences(step) for step in range(steps)]
    with ours.checking(phase):
        drawn.append(phase.sequences(0))
    *batches, checked = [stock.Sample(sequences, {"sentences": ids}) for sequences, ids in drawn]
    timed = Ragged.join([sequences for sequences, _ in drawn[:-1]])
    engine = partial(ours.trainer, [*flags, f"--model={folder}"], steps, "embeddings.norm.weight")
    others = best_stock.contenders(load, partial(Sentence, folder), stock.Data(checked, batches))
    flops = forward_flops(load.shape(preset), timed.lengths, len(timed))
    return Case(name, "tokens", {ENGINE: engine, **others}, 3 * flops / timed.tokens, 1e-2)


def plan(load: Workload) -> Plan:
    for preset in load.presets:
        for stage, hard in (("warm-up", False), ("7 hard negatives", True)):
            size = 32 if preset == "large" else 64
            if not load.on_gpu:  # Stock holds 9 padded sequences a query.
                size = (16 if preset == "small" else 8) if hard else 32
            name = f"{preset}, {next(iter(load.texts))}, {stage}, batch {size}"
            yield name, partial(_case, load, preset, size, hard)
