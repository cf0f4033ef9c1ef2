"""The usual ways to run a classifier of `transformers` on texts, each with its best batch size."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from transformers import AutoTokenizer, pipeline

from engine.runtime.backend import Backend

from .measure import Runner
from .ours import CHECKED
from .stock_models import Classifier

INT8_TOLERANCE = 0.2
Logits = Callable[[Any], np.ndarray]  # From a padded batch.


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def with_pipeline(folder: Path, texts: list[str], half: bool, backend: Backend) -> Runner:
    classify = pipeline("text-classification", str(folder), device=backend.device, truncation=True)
    numbers = classify.model.config.label2id
    scored = classify(texts[:CHECKED], top_k=None)
    exact = [
        [s["score"] for s in sorted(each, key=lambda s: numbers[s["label"]])] for each in scored
    ]
    classify.model.to(backend.dtype if half else torch.float32)
    sizes = [size for size in (1, 8, 32, 128, 512) if size <= len(texts)]
    classify(texts, batch_size=sizes[-1])
    best = min(sizes, key=lambda size: _seconds(lambda: classify(texts, batch_size=size)))
    work = partial(classify, texts, batch_size=best)
    return Runner(work, len(texts), [exact], lambda: f"batch {best}", warm=True)


class _SortedLoop:
    """Sorts the texts by length, and pads each batch to its longest."""

    def __init__(self, folder: Path, logits: Logits) -> None:
        self._tokenizer, self._logits = AutoTokenizer.from_pretrained(folder), logits

    def scores(self, texts: list[str], budget: int) -> np.ndarray:
        """`budget` is the tokens in an average batch."""
        ids = self._tokenizer(texts, truncation=True)["input_ids"]
        order, parts = np.argsort([len(row) for row in ids]), []
        size = max(budget * len(ids) // sum(map(len, ids)), 1)
        for start in range(0, len(ids), size):
            rows = [ids[n] for n in order[start : start + size]]
            parts.append(
                self._logits(self._tokenizer.pad({"input_ids": rows}, return_tensors="np"))
            )
        return np.asarray(softmax(np.concatenate(parts), 1)[np.argsort(order)])

    def runner(self, texts: list[str], exact: np.ndarray, backend: Backend) -> Runner:
        budgets = (8192, 32_768) if backend.on_gpu else (256, 1024, 4096)
        times = {
            b: min(_seconds(partial(self.scores, texts, b)) for _ in range(2)) for b in budgets
        }
        best = min(times, key=times.__getitem__)
        remark = f"{best:,} tokens a batch" if len(texts) > 1 else ""
        return Runner(partial(self.scores, texts, best), len(texts), [exact], lambda: remark, True)


def with_sorted_loop(folder: Path, texts: list[str], backend: Backend) -> Runner:
    model = Classifier(folder).model.to(backend.device)

    @torch.inference_mode()
    def logits(batch: Any) -> np.ndarray:
        inputs = {name: torch.from_numpy(each).to(backend.device) for name, each in batch.items()}
        return np.asarray(model(**inputs).logits.float().cpu())

    loop = _SortedLoop(folder, logits)
    exact = loop.scores(texts[:CHECKED], 1024)
    model.to(backend.dtype)
    return loop.runner(texts, exact, backend)


def write_plain_onnx(folder: Path, target: Path) -> None:
    """`plain.onnx` is PyTorch's own export, and `plain-int8.onnx` ONNX Runtime's quantisation of it."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    from engine.exporting.classifier import traced

    model = traced(Classifier(folder).model, with_types=False)
    del model.graph.value_info[:]  # The quantiser trips over the shapes that are noted there.
    onnx.save(model, target / "plain.onnx")
    logging.disable(logging.WARNING)
    quantize_dynamic(target / "plain.onnx", target / "plain-int8.onnx")
    logging.disable(logging.NOTSET)


def with_onnx_runtime(folder: Path, file: Path, texts: list[str], backend: Backend) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    loop = _SortedLoop(folder, lambda batch: session.run(None, dict(batch))[0])
    runner = loop.runner(texts, loop.scores(texts[:CHECKED], 1024), backend)
    return replace(runner, tolerance=INT8_TOLERANCE if "int8" in file.name else 0)
