"""A checkpoint that runs in PyTorch."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from sentiwsp_kernels.products import keep_packed

from ..data.ragged import Ragged
from ..errors import UserError
from ..models.classifiers import has_sequence_head, inputs_of, load_classifier
from ..models.copies import Bf16Copies
from ..models.groups import parameter_groups
from ..models.layers import copy_of
from ..models.pretrained import Pretrained
from ..runtime.backend import Backend
from ..tasks import task_of
from .explaining import Words
from .model import Model
from .scoring import Scorer, apply, word_weights


class TorchModel(Model):
    def __init__(self, source: Pretrained, backend: Backend) -> None:
        task = task_of(source.config) if has_sequence_head(source) else None
        super().__init__(source.name, source.tokenizer, inputs_of(source), task)
        self.backend, self._path, self._pooling = backend, source.family.path, source.pooling
        self.classifier = load_classifier(source, task) if task else None
        self._backbone = self.classifier.encoder if self.classifier else source.encoder()
        module = (self.classifier or self._backbone).to(backend.device).requires_grad_(False)
        self._copies = Bf16Copies(module, parameter_groups(module), backend.dtype)
        for weight, role in self._backbone.roles().items():
            if role.in_block:
                keep_packed(copy_of(weight, backend.dtype))
        self._scorer = Scorer(self.classifier, backend) if self.classifier else None
        self._lock, self._stream = threading.Lock(), None
        if backend.graphs and backend.device.type == "cuda":
            self._stream = torch.cuda.Stream(backend.device)
            backend.synchronize()

    @classmethod
    def on(cls, source: Pretrained, backend: Backend, precision: str = "auto") -> TorchModel:
        """`precision` is the setting that `backend` was chosen by."""
        if source.family.predicts_in_fp32 and precision == "auto":
            backend = replace(backend, dtype=torch.float32)
        return cls(source, backend.for_family(source.family))

    def describe(self) -> str:
        return f"path: {self._path}, {self.backend.describe()}"

    @contextmanager
    def _using_graphs(self) -> Iterator[None]:
        """Graphs have one set of buffers, and can't be captured on the default stream."""
        with ExitStack() as stack:
            if self.backend.graphs:
                stack.enter_context(self._lock)
                # Buffers that were made in inference mode could not be filled outside it.
                stack.enter_context(torch.inference_mode(False))
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self.backend.device))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def score_tokens(self, texts: Ragged) -> np.ndarray:
        task = self.task
        assert self._scorer is not None
        with self._using_graphs():
            return self._scorer.scores(task, texts)

    def embed(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> np.ndarray:
        backbone, pooling = self._backbone, self._pooling
        if pooling.unknown:
            raise UserError(
                f"{self.name} makes its embeddings with {' and '.join(pooling.unknown)}, so the "
                "engine can't compute them. Use sentence-transformers for it."
            )
        vectors = partial(backbone.pooled, dtype=self.backend.dtype, pooling=pooling)
        width = backbone.width * len(pooling.modes)
        return apply(vectors, width, backbone, self.encode(texts, aspects), self.backend).numpy()

    def attention(self, texts: Iterable[str], aspects: Iterable[str] | None = None) -> list[Words]:
        if not self._backbone.weighs_tokens:
            raise UserError(f"{self.name} has no weights for words. Only bilstm-attention does.")
        encoded = self.encode(texts, aspects)
        return word_weights(self._backbone, encoded, self.tokenizer.pieces, self.backend)
