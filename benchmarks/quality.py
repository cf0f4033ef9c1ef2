"""The paper's ablation: what each pre-training phase adds to a fine-tuned classifier.

Each variant is pre-trained once, then fine-tuned on every task with every seed. A folder or a score
is named after all that decides it, so a second run carries on where the first one stopped.
"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from engine.checksums import digest
from engine.config.arguments import parse
from engine.config.spec import flag, specs_of
from engine.phases.word_settings import WordSettings
from engine.runtime.tracking import say

from .few_labels import BASELINE
from .options import SWEEPS
from .runs import Runs, gains, name_for, shown
from .tasks import Tasks, write_corpus

Recipe = dict[str, list[str]]  # The phases to run, each with its own flags.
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


def run(options: Namespace, tasks: Tasks) -> dict[str, Any]:
    variants, runs = _variants(options), Runs(options)
    corpus = runs.folder / f"corpus-{name_for(tasks, str(options.data))}.txt"
    left_out = write_corpus(corpus, tasks, options.data)
    say(f"tasks: {', '.join(tasks)}; {left_out:,} held-out sentences were kept out of pre-training")
    text, content = [f"--data={corpus}", "--no-split"], digest(corpus.read_text("utf-8"))
    scores: dict[str, dict[str, list[float]]] = {}
    for variant, recipe in variants.items():
        phases = {phase: [*text, *flags] for phase, flags in recipe.items()}
        start, scores[variant] = runs.pretrain(phases, content), {}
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
    baseline = result["accuracy"][BASELINE]
    tasks = list(baseline)
    table = [[f"{result['split']} accuracy, {result['model']}", *tasks, "gain"]]
    for variant, by_task in result["accuracy"].items():
        gain = "" if variant == BASELINE else shown(gains(by_task, baseline), "+")
        table.append([variant, *map(shown, by_task.values()), gain])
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
