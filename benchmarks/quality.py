"""The paper's ablation: what each pre-training phase adds to a fine-tuned classifier.

Each variant is pre-trained once, then fine-tuned on every task with every seed. A folder or a score
is named after all that decides it, so a second run carries on where the first one stopped.
"""

from __future__ import annotations

import json
import shutil
import statistics
from argparse import Namespace
from pathlib import Path
from typing import Any

from scipy import stats

from engine.atomic import write_json
from engine.checksums import digest
from engine.config.arguments import parse
from engine.config.spec import flag, specs_of
from engine.phases.word_settings import WordSettings
from engine.runtime.tracking import say
from engine.training import quiet, train

from .options import SWEEPS
from .tasks import Tasks, find_tasks, write_corpus

Recipe = dict[str, list[str]]  # The phases to run, each with its own flags.
BASELINE = "no pre-training"
ABLATION: dict[str, Recipe] = {
    BASELINE: {},
    "word phase only": {"word": []},
    "sentence phase only": {"sentence": []},
    "both": {"word": [], "sentence": []},
    "control: word phase, p_w = 0": {"word": ["--p-w", "0"]},
}
# Table 2 of Fan et al. (2022), in the order of the first four variants.
_PAPER_TASKS = ("imdb", "sst5", "yelp2", "yelp5", "mr", "res14", "lap14")
_PAPER = {
    "base": [
        (94.98, 57.17, 97.59, 70.67, 89.82, 86.13, 81.35),
        (95.41, 57.97, 98.01, 70.78, 90.12, 86.75, 81.75),
        (95.46, 57.64, 98.02, 70.82, 90.17, 86.82, 81.83),
        (95.57, 58.12, 98.08, 71.09, 90.46, 87.14, 82.12),
    ],
    "large": [
        (95.62, 57.89, 97.87, 71.27, 90.81, 87.32, 82.13),
        (96.17, 58.34, 98.17, 71.35, 91.77, 87.56, 82.89),
        (96.12, 58.67, 98.21, 71.31, 91.87, 87.87, 82.97),
        (96.26, 59.32, 98.25, 71.69, 92.41, 88.75, 83.69),
    ],
}


def interval(values: list[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its 95% interval."""
    if (freedom := len(values) - 1) == 0:
        return values[0], None
    return statistics.mean(values), float(stats.t.ppf(0.975, freedom) * stats.sem(values))


def _variants(options: Namespace) -> dict[str, Recipe]:
    variants = {
        name: r
        for name, r in ABLATION.items()
        if not r or not options.only or name.split()[0].rstrip(":") in options.only
    }
    for setting in SWEEPS:
        for value in getattr(options, setting) or ():
            swept = [flag(setting), value]
            # The paper sweeps each phase's settings with that phase alone.
            phase = "word" if setting in specs_of(WordSettings) else "sentence"
            parse(["--phase", phase, *swept])
            variants[f"{phase} phase, {setting} = {value}"] = {phase: swept}
    return variants


def _name(*deciding: object) -> str:
    return digest(deciding)[:12]


class _Runs:
    def __init__(self, options: Namespace, tasks: Tasks) -> None:
        self._folder: Path = options.output
        self._folder.mkdir(parents=True, exist_ok=True)
        self._corpus = self._folder / f"corpus-{_name(tasks, str(options.data))}.txt"
        self.left_out = write_corpus(self._corpus, tasks, options.data)
        self._text = digest(self._corpus.read_text("utf-8"))
        given = {name: getattr(options, name) for name in ("preset", "config", "device")}
        self._shared = [f"{flag(name)}={value}" for name, value in given.items() if value]
        self._start = [f"--model={options.model}"] if options.model else []

    def _train(self, flags: list[str], *content: str) -> tuple[Path, dict[str, Any]]:
        (settings,) = parse([*self._shared, *flags])
        folder = self._folder / f"{settings.phase}-{_name(settings.in_force(), content)}"
        record = folder.with_suffix(".json")
        if not record.is_file():
            write_json(record, train([settings.changed(output=str(folder))], quiet))
            shutil.rmtree(folder if settings.phase == "finetune" else folder / "checkpoints")
        return folder, json.loads(record.read_bytes())

    def pretrain(self, recipe: Recipe) -> list[str]:
        """The flag that names the model at the recipe's end."""
        start = self._start
        for phase, flags in recipe.items():
            folder, _ = self._train(
                ["--phase", phase, f"--data={self._corpus}", "--no-split", *start, *flags],
                self._text,
            )
            start = [f"--model={folder / 'model'}"]
        return start

    def finetune(self, start: list[str], task: list[str], seed: int) -> dict[str, Any]:
        return self._train(["--phase", "finetune", *start, *task, f"--seed={seed}"])[1]


def run(options: Namespace) -> dict[str, Any]:
    tasks, variants = find_tasks(options.task_folder, options.tasks), _variants(options)
    runs = _Runs(options, tasks)
    say(
        f"tasks: {', '.join(tasks)}; {runs.left_out:,} held-out sentences were kept out of pre-training"
    )
    scores: dict[str, dict[str, list[float]]] = {}
    for variant, recipe in variants.items():
        start, scores[variant] = runs.pretrain(recipe), {}
        for task, flags in tasks.items():
            summaries = [runs.finetune(start, flags, seed) for seed in range(options.seeds)]
            scores[variant][task] = found = [
                round(100 * s[options.split]["accuracy"], 3) for s in summaries
            ]
            say(f"{variant}, {task}: {' '.join(f'{score:.1f}' for score in found)}")
    return {
        "model": options.model or options.preset or "tiny",
        "split": options.split,
        "accuracy": scores,
    }


def rows(result: dict[str, Any]) -> list[list[str]]:
    """A gain is over no pre-training with the same seed, averaged over the tasks."""

    def shown(values: list[float], sign: str = "") -> str:
        mean, margin = interval(values)
        return f"{mean:{sign}.1f}" + ("" if margin is None else f" ± {margin:.1f}")

    means = {
        variant: [statistics.mean(seed) for seed in zip(*by_task.values(), strict=True)]
        for variant, by_task in result["accuracy"].items()
    }
    tasks = list(result["accuracy"][BASELINE])
    table = [[f"{result['split']} accuracy, {result['model']}", *tasks, "gain"]]
    for variant, by_task in result["accuracy"].items():
        gains = [
            ours - theirs for ours, theirs in zip(means[variant], means[BASELINE], strict=True)
        ]
        table.append(
            [
                variant,
                *map(shown, by_task.values()),
                "" if variant == BASELINE else shown(gains, "+"),
            ]
        )
    for size, figures in _PAPER.items() if result["split"] == "test" else ():
        for variant, row in zip(ABLATION, figures, strict=False):
            paper = dict(zip(_PAPER_TASKS, row, strict=True))
            table.append(
                [
                    f"the paper, {size}: {variant}",
                    *(f"{paper[t]:.1f}" if t in paper else "" for t in tasks),
                    "",
                ]
            )
    return table
