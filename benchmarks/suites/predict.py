"""From a list of texts to their scores, tokenising included."""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, pipeline

from engine.inference.model import Model
from engine.models.pretrained import Pretrained
from engine.runtime.backend import Backend
from engine.tasks.task import CLOSE_CALL

from .. import ours
from ..measure import ENGINE, Build, Case, Runner
from ..stock_models import Classifier
from ..workload import LENGTHS, Plan, Workload, forward_flops, on_host
from .finetune import exported

_SURE, _UNSURE = 3.0, 0.01  # With the second, every text is a close call: the engine's worst case.


def _engine(folder: Path, texts: list[str], backend: Backend) -> Runner:
    exact = Model.open(str(folder), str(backend.device), "fp32").scores(texts[: ours.CHECKED])
    model = Model(Pretrained.open(str(folder)), backend)

    def scored_twice() -> str:
        gaps = np.abs(np.diff(np.log(model.scores(texts))))
        return f"{(gaps < CLOSE_CALL).mean():.0%} close calls"

    remark = str if backend.dtype == torch.float32 else scored_twice
    return Runner(lambda: model.predict(texts), len(texts), [exact], remark)


def _pipeline(folder: Path, texts: list[str], half: bool, backend: Backend) -> Runner:
    classify = pipeline("text-classification", str(folder), device=backend.device, truncation=True)
    scored = classify(texts[: ours.CHECKED], top_k=None)
    exact = [[s["score"] for s in sorted(each, key=lambda s: s["label"])] for each in scored]
    classify.model.to(backend.dtype if half else torch.float32)

    def seconds(size: int) -> float:
        began = time.perf_counter()
        classify(texts, batch_size=size)
        return time.perf_counter() - began

    sizes = [size for size in (1, 8, 32, 128, 512) if size <= len(texts)]
    seconds(sizes[-1] if backend.on_gpu else sizes[0])
    best = min(sizes, key=seconds)
    return Runner(lambda: seconds(best), len(texts), [exact], lambda: f"batch {best}", warm=True)


def _sorted_loop(folder: Path, texts: list[str], backend: Backend) -> Runner:
    model = Classifier(folder).model.to(backend.device)
    tokenizer, budget = AutoTokenizer.from_pretrained(folder), 32_768 if backend.on_gpu else 1024

    @torch.inference_mode()
    def scores(texts: list[str]) -> Any:
        ids = tokenizer(texts, truncation=True)["input_ids"]
        order, parts = np.argsort([len(row) for row in ids]), []
        size = max(budget * len(ids) // sum(map(len, ids)), 1)
        for start in range(0, len(ids), size):
            rows = [ids[n] for n in order[start : start + size]]
            batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
            parts.append(model(**batch.to(backend.device)).logits.float().softmax(1))
        return torch.cat(parts).cpu()[np.argsort(order)]

    exact = scores(texts[: ours.CHECKED])
    model.to(backend.dtype)
    return Runner(lambda: scores(texts), len(texts), [exact])


@torch.no_grad()
def _spread_logits(phase: Any, texts: list[str], deviation: float) -> None:
    """Gives the gap between the two logits a mean of 0 and that deviation.

    The engine scores a close call again in fp32, so its speed depends on how sure the model is.
    """
    packed = phase.source.tokenizer.encode(texts, None, 512).packed(phase.backend.round_tokens)
    gaps, out = (
        phase.model(phase.backend.put(packed), torch.float32).diff(),
        phase.model.output_layer,
    )
    out.bias[1] -= gaps.mean()
    for weight in out.parameters():
        weight.mul_(deviation / gaps.std())


def _case(
    load: Workload, preset: str, length: str, count: int, deviation: float, name: str
) -> Case:
    phase = on_host(["--phase=finetune", f"--model={load.model(preset) / 'model'}"])
    sample = [example.text for example in load.examples(length)]
    _spread_logits(phase, sample[:16], deviation)
    folder, texts = exported(load, phase), sample[:count]
    contenders: dict[str, Build] = {
        ENGINE: partial(_engine, folder, texts),
        "pipeline": partial(_pipeline, folder, texts, False),
        "pipeline in bf16": partial(_pipeline, folder, texts, True),
        "length-sorted bf16 loop": partial(_sorted_loop, folder, texts),
    }
    lengths = phase.source.tokenizer.encode(texts, None, 512).lengths
    flops = forward_flops(phase.model.encoder.shape, lengths, count) / count
    return Case(name, "texts", contenders, flops, 1e-2)


def plan(load: Workload) -> Plan:
    preset, many = load.presets[0], 2048 if load.on_gpu else 128 if load.options.quick else 256
    cases = [
        (LENGTHS[0], many, _SURE),
        (LENGTHS[0], many, _UNSURE),
        (LENGTHS[1], many // 8, _SURE),
        (LENGTHS[0], 1, _SURE),
    ]
    for length, count, deviation in cases:
        texts = f"{count:,} {length}" if count > 1 else "one short text"
        name = f"{preset}, {texts}, logits scaled to ±{deviation:g}"
        yield name, partial(_case, load, preset, length, count, deviation)
