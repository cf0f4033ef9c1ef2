"""The classifiers that the prediction benchmark times, each made when a case first needs it."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path

import torch

from engine.config.presets import PRESETS
from engine.data.labelled.examples import Example

from .runs import Runs
from .stock_prediction import write_plain_onnx
from .suites.finetune import exported
from .tasks import find_tasks, splits_of
from .workload import LENGTHS, Workload, on_host

_LOGIT_GAP = 3.0  # Its deviation in a classifier that is sure of most texts.


class Classifiers(ABC):
    name: str

    def __init__(self, load: Workload) -> None:
        self.load = load
        self._exports: dict[tuple[Path, bool], Path] = {}

    @property
    @abstractmethod
    def model(self) -> Path:
        """The folder of the classifier."""

    @property
    def short(self) -> list[Example]:
        return self.load.examples(LENGTHS[0])

    def export(self, model: Path, int8: bool) -> Path:
        from engine.export import main

        if (model, int8) not in self._exports:
            folder = self._exports[model, int8] = self.load.folder / f"onnx-{len(self._exports)}"
            with redirect_stdout(sys.stderr):
                main([f"--model={model}", f"--output={folder}", *(["--int8"] if int8 else [])])
        return self._exports[model, int8]

    @cached_property
    def plain_onnx(self) -> Path:
        write_plain_onnx(self.model, self.load.folder)
        return self.load.folder


class Untrained(Classifiers):
    """It needs no download. A close call is scored twice, so its logits get a realistic spread."""

    def __init__(self, load: Workload) -> None:
        super().__init__(load)
        self.name = f"{load.presets[0]} with random weights"

    @cached_property
    @torch.no_grad()
    def model(self) -> Path:
        load = self.load
        phase = on_host(["--phase=finetune", f"--model={load.model(load.presets[0]) / 'model'}"])
        texts = phase.source.tokenizer.encode([e.text for e in self.short[:16]], None, 512)
        batch, out = phase.backend.put(phase.backend.pack(texts)), phase.model.output_layer
        gaps = phase.model(batch, torch.float32).diff()
        out.bias[1] -= gaps.mean()
        for weight in out.parameters():
            weight.mul_(_LOGIT_GAP / gaps.std())
        return exported(load, phase)


class Trained(Classifiers):
    """`--model`, or else MiniLM, fine-tuned for one epoch on the first of `--tasks`, or else on MR."""

    def __init__(self, load: Workload) -> None:
        super().__init__(load)
        options = load.options
        self._start = options.model or PRESETS["mini"].discriminator
        self._task = (options.tasks or ["mr"])[0]
        self.name = f"{Path(self._start).name} on {self._task}"

    @cached_property
    def _flags(self) -> list[str]:
        options = self.load.options
        return find_tasks(options.task_folder, [self._task], options.output)[self._task]

    @property
    def short(self) -> list[Example]:
        return splits_of(self._flags).test

    def _trained(self, *flags: str) -> Path:
        return Runs(self.load.options).train([*self._flags, *flags])[0]

    @cached_property
    def model(self) -> Path:
        return self._trained("--phase=finetune", f"--model={self._start}", "--epochs=1")

    @cached_property
    def student(self) -> Path:
        return self._trained("--phase=polarity", "--preset=tiny", f"--teacher={self.model}")
