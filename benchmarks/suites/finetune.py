"""A fine-tuning step, on short texts and on long ones."""

from __future__ import annotations

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from .. import best_stock, ours, stock
from ..measure import ENGINE, Build, Case
from ..stock_models import Classifier
from ..workload import FAMILIES, LENGTHS, Plan, Workload, forward_flops, on_host


def labelled(phase: Any, rows: np.ndarray) -> stock.Sample:
    texts, labels = phase.encoded["train"]
    return stock.Sample(texts.take(rows), {"labels": labels[rows]})


def exported(load: Workload, phase: Any) -> Path:
    folder = load.folder / "classifier"
    folder.mkdir(exist_ok=True)
    phase.export(folder)
    return folder / "model"


def _case(load: Workload, model: str, length: str, size: int, name: str) -> Case:
    steps = 16 if load.on_gpu else 4 if length == LENGTHS[0] and model == "small" else 2
    flags = ["--phase=finetune", load.labelled(length), f"--batch-size={size}"]
    flags.append(
        f"--model={load.family(model) if model in FAMILIES else load.model(model) / 'model'}"
    )
    phase = on_host(flags)
    make, batch = partial(Classifier, exported(load, phase)), partial(labelled, phase)
    rows, lengths = [phase.rows(step) for step in range(50)], phase.encoded["train"][0].lengths
    checked, pool = batch(rows[0][: ours.CHECKED]), np.concatenate(rows)
    grouped = [batch(pool[each]) for each in stock.like_lengths(lengths[pool], size, steps)]
    contenders: dict[str, Build] = {
        ENGINE: partial(ours.trainer, flags, steps, "encoder.embeddings.norm.weight"),
        **best_stock.contenders(load, make, stock.Data(checked, list(map(batch, rows[:steps])))),
    }
    if model != "ModernBERT" or load.on_gpu:  # Six of them at once would need over 24 GiB.
        contenders["batches sorted by length"] = partial(
            stock.trainer, make, stock.Data(checked, grouped)
        )
    timed = lengths[pool[: size * steps]]
    shape = phase.model.encoder.shape
    flops = 3 * forward_flops(
        shape, timed, len(timed) if shape.pooling.modes == ("cls",) else timed.sum()
    )
    return Case(name, "tokens", contenders, flops / timed.sum())


def plan(load: Workload) -> Plan:
    for model, length in product([load.presets[0], *load.families], LENGTHS):
        few = 4 if load.options.quick or model == "ModernBERT" else 8
        size = 32 if load.on_gpu or length == LENGTHS[0] else few
        yield f"{model}, {length}, batch {size}", partial(_case, load, model, length, size)
