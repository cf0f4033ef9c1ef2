"""The command line of `python -m benchmarks`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from engine.config.presets import PRESETS
from engine.config.spec import flag
from engine.config.topics import Compute

SPEED = (
    "word",
    "ladder",
    "sentence",
    "refresh",
    "finetune",
    "accelerate",
    "predict",
    "bilstm",
    "ops",
    "data",
)
SWEEPS = ("p_w", "generator_layers", "p_s", "negatives", "loss", "similarity")
_WITH_FEW_LABELS = ("polarity", "shuffled", "all", "setfit", "fast-setfit")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _labels(text: str) -> str:
    return text if text == "all" else str(_count(text))


def _quality_tables(options: argparse.Namespace) -> list[str]:
    """Both tables, unless the flags are for one of them."""
    only = set(options.only or ())
    if options.labels or options.ratings or options.teacher or only & set(_WITH_FEW_LABELS):
        return ["few_labels"]
    swept = any(getattr(options, setting) for setting in SWEEPS)
    return ["quality"] if only or swept else ["few_labels", "quality"]


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Time the engine beside its baselines.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"{', '.join(SPEED)}, counts (all of these), or quality",
    )
    add(
        "--quick",
        action="store_true",
        help="fewer cases and rounds; stock is neither tuned nor compiled",
    )
    add("--json", type=Path, metavar="F", help="also write the results there")
    add(
        "--data",
        type=Path,
        metavar="F",
        help="text to pre-train on, and to cut batches from (the bundled sample)",
    )
    add("--preset", choices=PRESETS, help="only this model size")
    add("--case", metavar="TEXT", help="only the cases with this in their names")
    add("--no-compile", action="store_true", help="leave out the torch.compile baselines")
    add("--against", nargs="+", metavar="TEXT", help="only the baselines with this in their names")
    add("--engine-only", action="store_true", help="leave out every baseline")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add(
        "--precision",
        choices=("auto", "bf16", "fp32"),
        default="auto",
        help="of the products, for every contender",
    )
    add = parser.add_argument_group("quality").add_argument
    add(
        "--model",
        metavar="ID_OR_DIR",
        help="the model to start from, in predict too (the preset's)",
    )
    add("--config", metavar="FILE.toml", help="training settings, in a table for each phase")
    add(
        "--task-folder",
        type=Path,
        metavar="DIR",
        help="holds SemEval's files, and for each other task a folder with train.* and test.*, or "
        "with one table that has a column of domains",
    )
    add("--tasks", nargs="+", metavar="NAME", help="of those, or of --task's (all that are found)")
    add(
        "--only",
        nargs="+",
        choices=("word", "sentence", "both", "control", *_WITH_FEW_LABELS, "none"),
        help="of the variants (all but setfit and fast-setfit, which need that package)",
    )
    add("--labels", nargs="+", type=_labels, metavar="N", help="to fine-tune on (200 1000 all)")
    add(
        "--ratings",
        nargs=2,
        metavar=("FILE", "COLUMN"),
        help="add a variant that learns from these",
    )
    add("--teacher", metavar="ID_OR_DIR", help="fine-tune this model too, and add its student")
    add("--seeds", type=_count, default=5, metavar="N", help="fine-tuning runs for each score (5)")
    add("--split", choices=("test", "valid"), default="test", help="use valid to choose settings")
    add(
        "--output",
        type=Path,
        default=Path("runs/quality"),
        metavar="DIR",
        help="the same command resumes it (runs/quality)",
    )
    for setting in SWEEPS:
        add(flag(setting), nargs="+", metavar="V", help="a variant for each value")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.names if name not in (*SPEED, "counts", "quality")]:
        parser.error(
            f"there is no benchmark {unknown[0]}. Choose from {', '.join(SPEED)}, counts, quality."
        )
    options.tables = _quality_tables(options)
    options.compute = Compute(device=options.device, precision=options.precision)
    if options.quick and "quality" in options.names:
        parser.error("quality has no --quick form. Lower --seeds, or name fewer --tasks.")
    return options
