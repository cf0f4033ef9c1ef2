"""From a list of texts to their scores, tokenising included."""

from __future__ import annotations

import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import engine
from engine.data.labelled.examples import Example
from engine.inference.commands import note
from engine.runtime.backend import Backend

from ..classifiers import Classifiers, Trained, Untrained
from ..measure import ENGINE, Build, Case, Runner
from ..ours import CHECKED
from ..stock_prediction import INT8_TOLERANCE, with_onnx_runtime, with_pipeline, with_sorted_loop
from ..workload import LENGTHS, Plan, Workload

_TOLERANCE = 1e-2


def _in_pytorch(folder: Path, texts: list[str], half: bool, backend: Backend) -> Runner:
    load = partial(engine.load, folder, device=str(backend.device))
    exact = load(precision="fp32").scores(texts[:CHECKED])
    half = half and backend.dtype != torch.float32
    model = load(precision="bf16" if half else "fp32")

    def scored_twice() -> str:
        close = model.task.close_calls(model.task.logits(model.scores(texts)))
        return f"{close.mean():.0%} close calls"

    return Runner(partial(model.predict, texts), len(texts), [exact], scored_twice if half else str)


def _as_export(folder: Path, texts: list[str], tolerance: float, _: Backend) -> Runner:
    model = engine.load(folder)
    scores = model.scores(texts[:CHECKED])
    return Runner(partial(model.predict, texts), len(texts), [scores], tolerance=tolerance)


def _with_accuracy(folder: Path, examples: list[Example], _: Backend) -> Runner:
    model = engine.load(folder, device="cpu")
    work = partial(model.predict, [example.text for example in examples])
    right = np.mean([p["label"] == e.label for p, e in zip(work(), examples, strict=True)])
    return Runner(work, len(examples), remark=lambda: f"{right:.1%} right", warm=True)


def _from_cold(folder: Path, _: Backend) -> Runner:
    command = [sys.executable, "-m", "engine.predict", f"--model={folder}", "A joy to watch."]
    return Runner(partial(subprocess.run, command, check=True, capture_output=True), 1)


def _texts(made: Classifiers, length: str, count: int) -> list[str]:
    examples = made.short if length == LENGTHS[0] else made.load.examples(length)
    return [example.text for example in examples[:count]]


def _pytorch_case(made: Classifiers, length: str, count: int, name: str) -> Case:
    given = made.model, _texts(made, length, count)
    contenders: dict[str, Build] = {
        ENGINE: partial(_in_pytorch, *given, True),
        "length-sorted loop": partial(with_sorted_loop, *given),
        "pipeline, cast": partial(with_pipeline, *given, True),
        "pipeline in fp32": partial(with_pipeline, *given, False),
    }
    return Case(name, "texts", contenders, tolerance=_TOLERANCE)


def _export_case(made: Classifiers, length: str, count: int, name: str) -> Case:
    folder, texts, plain = made.model, _texts(made, length, count), made.plain_onnx
    runtime = partial(with_onnx_runtime, folder)
    contenders: dict[str, Build] = {
        ENGINE: partial(_as_export, made.export(folder, int8=True), texts, INT8_TOLERANCE),
        "ONNX Runtime, plain int8": partial(runtime, plain / "plain-int8.onnx", texts),
        "ONNX Runtime, plain fp32": partial(runtime, plain / "plain.onnx", texts),
        "our fp32 export": partial(_as_export, made.export(folder, int8=False), texts, 0),
        "our PyTorch path": partial(_in_pytorch, folder, texts, True),
        "our PyTorch path in fp32": partial(_in_pytorch, folder, texts, False),
    }
    return Case(name, "texts", contenders, tolerance=INT8_TOLERANCE)


def _cold_case(made: Classifiers, name: str) -> Case:
    folders = {ENGINE: made.export(made.model, int8=True), "our PyTorch path": made.model}
    return Case(name, "commands", {n: partial(_from_cold, f) for n, f in folders.items()})


def _student_case(made: Trained, name: str) -> Case:
    folders = {
        "the teacher": made.model,
        "the teacher in int8": made.export(made.model, int8=True),
        "its tiny student": made.student,
        "the student in int8": made.export(made.student, int8=True),
    }
    test = made.short
    return Case(name, "texts", {n: partial(_with_accuracy, f, test) for n, f in folders.items()})


def plan(load: Workload) -> Plan:
    options = load.options
    trains = options.model or not (options.quick or options.preset or load.on_gpu)
    made = Trained(load) if trains else Untrained(load)
    many = 2048 if load.on_gpu else 128 if options.quick else 512
    sizes = {
        f"{many:,} {LENGTHS[0]}": (LENGTHS[0], many),
        f"{many // 16} {LENGTHS[1]}": (LENGTHS[1], many // 16),
        "one short text": (LENGTHS[0], 1),
    }
    for texts, size in sizes.items():
        yield f"{made.name}, {texts}", partial(_pytorch_case, made, *size)
    if load.on_gpu or options.quick:
        return
    if not find_spec("onnxscript"):
        note("predict: the exports are left out, since the extra [onnx] is not installed")
        return
    for texts, size in sizes.items():
        yield f"int8 export of {made.name}, {texts}", partial(_export_case, made, *size)
    yield f"int8 export of {made.name}, the command from cold", partial(_cold_case, made)
    if isinstance(made, Trained):
        yield f"distilling {made.name}", partial(_student_case, made)
