"""A folder from `python -m engine.export`, which runs in ONNX Runtime with no torch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from .. import checksums
from ..config.topics import Compute
from ..data.ragged import Arrays, Ragged
from ..data.tokenizer import Tokenizer
from ..errors import UserError, check_format
from ..models.config import Config
from ..models.inputs import EXPORT_RECORD, Inputs, json_object
from ..tasks import Task, task_of
from .explaining import Words
from .model import Model

FORMAT = 1
GRAPH, WEIGHTS = "model.onnx", "model.onnx_data"
_TOKENS = 512  # In one batch. Its states then stay in a core's cache.


def _threads() -> int:
    """As many as PyTorch would be allowed."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(asked) if asked.isdecimal() and int(asked) else cores or 1


def _of_one_length(lengths: np.ndarray) -> list[np.ndarray]:
    """Rows in batches that need no padding. The longest come first, so threads end together."""
    order = np.argsort(-lengths, kind="stable")
    batches = []
    for rows in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1) if len(order) else ():
        batches += np.array_split(rows, min(len(rows), -(-lengths[rows].sum() // _TOKENS) or 1))
    return batches


class Sessions:
    """Runs one ONNX file. Many batches get a thread each, which is faster than sharing each one."""

    def __init__(self, path: Path, last_type: int) -> None:
        """`last_type` is the token type of a single text's last token."""
        self._path, self._last_type, self.threads = path, last_type, _threads()
        self._by_threads: dict[int, Any] = {}

    def _session(self, threads: int) -> Any:
        if threads not in self._by_threads:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = threads, 3
            options.enable_mem_pattern = False  # It would keep a plan for every shape.
            self._by_threads[threads] = onnxruntime.InferenceSession(
                self._path,
                options,
                ["CPUExecutionProvider"],
                disabled_optimizers=["SkipLayerNormFusion"],  # It is slower than its parts.
            )
        return self._by_threads[threads]

    def _inputs(self, texts: Ragged) -> Arrays:
        grids = {n: v.reshape(len(texts), -1).astype(np.int64) for n, v in texts.columns.items()}
        if "types" not in grids:
            grids["types"] = np.zeros_like(grids["ids"])
            grids["types"][:, -1] = self._last_type
        ids, types = grids["ids"], grids["types"]
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": types}

    def logits(self, texts: Ragged, outputs: int, **others: np.ndarray) -> np.ndarray:
        """[texts, outputs]. `others` are more inputs, which every batch gets."""
        batches, result = _of_one_length(texts.lengths), np.zeros((len(texts), outputs), np.float32)
        apart = 1 < self.threads <= len(batches)
        session = self._session(1 if apart else self.threads)
        names = [each.name for each in session.get_inputs()]

        def run(rows: np.ndarray) -> None:
            inputs = self._inputs(texts.take(rows)) | others
            result[rows] = session.run(["logits"], {name: inputs[name] for name in names})[0]

        if apart:
            with ThreadPoolExecutor(self.threads) as pool:
                list(pool.map(run, batches))
        else:
            list(map(run, batches))
        return result


def checksum_of(folder: Path) -> str:
    return checksums.of_files([folder / GRAPH, folder / WEIGHTS])


class OnnxModel(Model):
    def __init__(
        self, name: str, tokenizer: Tokenizer, inputs: Inputs, task: Task, precision: str
    ) -> None:
        super().__init__(name, tokenizer, inputs, task)
        self._sessions = Sessions(Path(name, GRAPH).absolute(), tokenizer.last_type)
        self._precision = precision

    @classmethod
    def open(cls, name: str, compute: Compute, revision: str | None = None) -> OnnxModel:
        folder, record = Path(name), json_object(Path(name, EXPORT_RECORD))
        check_format(name, record.get("format"), FORMAT)
        asked = {
            "--device": compute.device not in ("auto", "cpu"),
            "--precision": compute.precision not in ("auto", record.get("precision")),
            "--kernels": compute.kernels != "auto",
            "--revision": revision is not None,
        }
        if any(asked.values()):
            raise UserError(
                f"{name} is an ONNX export, which runs on a CPU in {record.get('precision')}. Leave "
                f"{max(asked, key=asked.__getitem__)} out, or pass the model that it was made from."
            )
        whole = (folder / GRAPH).is_file() and (folder / WEIGHTS).is_file()
        if not whole or checksum_of(folder) != record.get("checksum"):
            raise UserError(
                f"The {GRAPH} or {WEIGHTS} of {name} is missing or damaged. Copy or export it again."
            )
        config = Config(name, json_object(folder / "config.json"))
        try:
            inputs, precision = Inputs(**record["inputs"]), record["precision"]
        except (KeyError, TypeError):
            raise UserError(
                f"{folder / EXPORT_RECORD} is damaged. Export the model again."
            ) from None
        return cls(name, Tokenizer.read(folder), inputs, task_of(config), precision)

    def describe(self) -> str:
        threads = self._sessions.threads
        return f"path: ONNX Runtime, device: cpu ({threads} threads), precision: {self._precision}"

    def score_tokens(self, texts: Ragged) -> np.ndarray:
        return self.task.scores(self._sessions.logits(texts, self.task.outputs))

    def _only_scores(self, wanted: str) -> UserError:
        return UserError(
            f"{self.name} is an ONNX export, which gives scores alone. For {wanted}, load the model "
            "that it was made from."
        )

    def embed(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> np.ndarray:
        raise self._only_scores("embeddings")

    def attention(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> list[Words]:
        raise self._only_scores("attention weights")
