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
from engine.data.tokenizer import Tokenizer
from engine.models.config import Config
from engine.models.families.electra import Electra
from engine.models.folders import read_config
from engine.models.pretrained import Pretrained
from engine.models.shape import Attention, Shape
from engine.runtime.backend import Backend
from engine.training import quiet

from .measure import Case
from .ours import phase_of

Plan = Iterator[tuple[str, Callable[[str], Case]]]  # Names, and how to make the case of that name.
LENGTHS = ("short texts", "IMDB-length texts")
# For each: the config, which leaves the sizes to `transformers`, and the sizes of a tiny one.
FAMILIES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "ModernBERT": (
        {"model_type": "modernbert", "classifier_pooling": "mean"},
        {
            "hidden_size": 128,
            "num_attention_heads": 2,
            "num_hidden_layers": 2,
            "intermediate_size": 192,
        },
    ),
    "DistilBERT": (
        {"model_type": "distilbert"},
        {"dim": 128, "n_heads": 2, "n_layers": 2, "hidden_dim": 512},
    ),
}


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
    def families(self) -> list[str]:
        """Those to time beside the presets. They come in base size, or very small."""
        in_base_size = not self.options.quick and self.options.preset in (None, "base")
        return list(FAMILIES) if in_base_size or self.options.preset == "tiny" else []

    @property
    def compiles(self) -> bool:
        return not (self.options.quick or self.options.no_compile)

    def wants(self, baseline: str) -> bool:
        texts = self.options.against or [""]
        return not self.options.engine_only and any(text in baseline for text in texts)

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

    def family(self, name: str) -> Path:
        """A model of that family in its base size, or a very small one under `--preset tiny`."""
        folder = self.folder / name
        if not folder.exists():
            config, small = FAMILIES[name]
            config = config | small if self.options.preset == "tiny" else config
            source = Pretrained.new(name, config, Tokenizer.bundled(), None)
            source.export(folder, {"encoder": source.encoder()})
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
    """Counts the products of an encoder whose last layer is finished for `rows` tokens only."""
    tokens, width = int(lengths.sum()), shape.hidden
    scores = 0
    for attention in shape.attention or [Attention()] * shape.layers:
        # A window leaves out two corners of a sequence's square of scores.
        beyond = (
            0 * lengths
            if attention.window is None
            else np.maximum(lengths - attention.window - 1, 0)
        )
        scores += int((lengths**2 - beyond * (beyond + 1)).sum())
    mlp = (3 if shape.gated else 2) * width * shape.inner
    finishing = (width**2 + mlp) * ((shape.layers - 1) * tokens + rows)
    return 2.0 * (shape.layers * 3 * width**2 * tokens + 2 * width * scores + finishing)
