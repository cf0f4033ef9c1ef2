"""What the benchmarks run on: models with random weights, and text. Nothing is downloaded."""

from __future__ import annotations

import csv
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from engine.config.topics import LabelledData
from engine.data.files.opening import Reading
from engine.data.labelled.examples import Example
from engine.data.labelled.splits import load_splits
from engine.models.config import Config
from engine.models.families.electra import Electra
from engine.models.folders import read_config
from engine.models.shape import Shape
from engine.runtime.backend import Backend
from engine.training import quiet

from .measure import Case
from .ours import phase_of

Plan = Iterator[tuple[str, Callable[[str], Case]]]  # Names, and how to make the case of that name.
LENGTHS = ("short texts", "IMDB-length texts")


@dataclass
class Workload:
    options: Namespace
    on_gpu: bool
    folder: Path

    @property
    def presets(self) -> list[str]:
        sizes = ["base", "large"] if self.on_gpu else ["small", "base"]
        return [self.options.preset] if self.options.preset else sizes[: 2 - self.options.quick]

    @property
    def compiles(self) -> bool:
        return not (self.options.quick or self.options.no_compile)

    @cached_property
    def texts(self) -> dict[str, list[str]]:
        """Each corpus by name, with its flags. The user's comes first."""
        data = self.options.data
        return ({data.resolve().stem: [f"--data={data}"]} if data else {}) | {"MR": []}

    def model(self, preset: str) -> Path:
        """A word-phase run's folder, before its first step."""
        folder = self.folder / preset
        if not folder.exists():
            folder.mkdir()
            on_host(["--phase=word", f"--preset={preset}", "--from-scratch"]).export(folder)
        return folder

    def shape(self, preset: str, part: str = "model") -> Shape:
        return Electra(Config(part, read_config(str(self.model(preset) / part)))).shape

    def batches(self, flags: list[str]) -> Any:
        """A phase that makes the batches of `flags`, which are the same for every model size."""
        return on_host([*flags, f"--model={self.model('tiny') / 'model'}"])

    @cached_property
    def _sample(self) -> list[Example]:
        return load_splits(LabelledData(), Reading(note=quiet)).train

    def examples(self, length: str) -> list[Example]:
        """MR's sentences, or joined to about the lengths of IMDB's reviews."""
        draws = np.random.default_rng(0)
        sample = [self._sample[n] for n in draws.permutation(len(self._sample))]
        if length == LENGTHS[0]:
            return sample
        counts = np.ceil(draws.lognormal(np.log(8.5), 0.6, 4096)).astype(int).tolist()
        reviews = [[sample[n] for n in draws.choice(len(sample), int(c))] for c in counts]
        return [parts[0]._replace(text=" ".join(p.text for p in parts)) for parts in reviews]

    def labelled(self, length: str) -> str:
        """The flag that names a file of `examples`."""
        path = self.folder / f"{length}.csv"
        with path.open("w", encoding="utf-8", newline="") as file:
            rows = [(example.text, example.label) for example in self.examples(length)]
            csv.writer(file).writerows([("text", "label"), *rows])
        return f"--train={path}"


def on_host(flags: list[str]) -> Any:
    return phase_of(flags, Backend.choose("cpu"))


def forward_flops(shape: Shape, lengths: np.ndarray, rows: int) -> float:
    """Of an encoder whose last layer is finished for `rows` tokens only."""
    tokens, width = int(lengths.sum()), shape.hidden
    everywhere = 3 * width**2 * tokens + 2 * width * int((lengths**2).sum())
    finishing = (width**2 + 2 * width * shape.inner) * ((shape.layers - 1) * tokens + rows)
    return 2.0 * (shape.layers * everywhere + finishing)
