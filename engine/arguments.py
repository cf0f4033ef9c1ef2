"""Turns a command line and a config file into checked settings for each phase to run."""

from __future__ import annotations

import argparse
import difflib
import os
import shlex
import subprocess
import sys
import tomllib
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any

from .errors import UserError
from .settings import LSTMS, PHASES, SPECS, Settings, flag

RUNNING = ("device", "precision", "kernels")


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Adds settings as flags. One that is not given is absent from the parsed result."""
    groups: dict[tuple[str, ...], Any] = {PHASES: parser}
    for name in names:
        spec, default = SPECS[name], getattr(Settings, name)
        if spec.phases not in groups:
            groups[spec.phases] = parser.add_argument_group("--phase " + ", ".join(spec.phases))
        options: dict[str, Any] = {"action": "store_true", "help": spec.help}
        if name == "overwrite":  # --no-overwrite overrules a config file, so that a run can resume.
            options["action"] = argparse.BooleanOptionalAction
        if spec.kind is not bool:
            options = {"type": spec.kind, "nargs": spec.count, "choices": spec.choices or None}
            options["help"] = spec.help if default is None else f"{spec.help} ({default})"
            options["metavar"] = (
                None if spec.choices else {int: "N", float: "X"}.get(spec.kind, "S")
            )
        groups[spec.phases].add_argument(flag(name), default=argparse.SUPPRESS, **options)


def given_settings(arguments: argparse.Namespace, names: Container[str] = SPECS) -> dict[str, Any]:
    return {n: _checked(n, v, flag(n)) for n, v in vars(arguments).items() if n in names}


def _checked(name: str, value: Any, where: str) -> Any:
    spec = SPECS[name]
    if spec.count is None:
        return _checked_item(name, value, where)
    values = value if isinstance(value, list) else [value]
    if not values or spec.count not in ("+", len(values)):
        raise UserError(
            f"{where} takes {'one or more' if spec.count == '+' else spec.count} values."
        )
    return [_checked_item(name, item, where) for item in values]


def _checked_item(name: str, value: Any, where: str) -> Any:
    spec = SPECS[name]
    if type(value) is int and (spec.kind is float or name.endswith("_column")):
        value = spec.kind(value)
    kind: Any = spec.kind
    if value.__class__ is not kind or value == "":
        kinds = {int: "a whole number", float: "a number", bool: "true or false", str: "some text"}
        raise UserError(f"{where} is {value!r}. It must be {kinds[spec.kind]}.")
    if spec.choices and value not in spec.choices:
        raise UserError(f"{where} is {value!r}. Choose from {', '.join(spec.choices)}.")
    if spec.kind in (int, float) and not (
        spec.low <= value <= spec.high and (value or not spec.positive)
    ):
        low = "above 0" if spec.positive else f"at least {spec.low}"
        raise UserError(f"{where} is {value}. It must be {low} and at most {spec.high:,}.")
    return value


def _read_config(path: str) -> dict[str, dict[str, Any]]:
    """The file's settings by table: "" for the top level, and one for each phase."""
    try:
        top = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    tables = {p: top.pop(p) for p in PHASES if isinstance(top.get(p), dict)} | {"": top}
    result: dict[str, dict[str, Any]] = {table: {} for table in tables}
    for table, values in tables.items():
        for key, value in values.items():
            name = key.replace("-", "_")
            if name not in SPECS:
                close = difflib.get_close_matches(name, SPECS, 1)
                hint = f"Did you mean {close[0]}?" if close else "The keys are the flags of --help."
                raise UserError(f"{path} has an unknown setting {key}. {hint}")
            if table and (table not in SPECS[name].phases or name in ("phase", "output")):
                raise UserError(f"{path} has {key} under [{table}], where it does not belong.")
            result[table][name] = _checked(name, value, f"{key} in {path}")
    return result


def _check_together(s: Settings) -> None:
    low, high = s.sentiment_share
    mining = s.phase == "sentence" and s.steps != 0
    conflicts = [
        (s.steps == 0 and (s.phase != "sentence" or s.inbatch_steps == 0),
         "--steps is 0, so there is nothing to train."),
        (mining and s.negatives > s.top_k,
         f"--negatives is {s.negatives}, above --top-k {s.top_k}. Lower the first or raise the second."),
        (low > high, f"--sentiment-share {low} {high} is empty. Give the lower share first."),
        (s.phase == "sentence" and s.batch_size == 1 and s.inbatch_steps != 0,
         "--batch-size is 1, which leaves the warm-up no negatives."),
        (s.loss == "pairwise" and s.similarity == "dot", "--loss pairwise needs --similarity cosine."),
        (s.index and s.search == "torch", "--index needs FAISS. Leave out --search torch."),
        (s.mask_share == s.p_w == 0, "--mask-share and --p-w are both 0, so nothing would be masked."),
        (s.task and (s.train or s.valid or s.test),
         "--task brings its own data. Leave out --train, --valid and --test."),
        ((s.valid or s.test) and not s.train, "--valid and --test need --train."),
        (s.revision and (s.model in LSTMS or s.from_scratch), "--revision is for a model on the Hub."),
        (s.steps and s.epochs, "--steps and --epochs both set the length of fine-tuning. Give one."),
        (s.model in LSTMS and s.phase != "finetune", f"--model {s.model} is only for --phase finetune."),
        (s.from_scratch and (s.generator or s.model not in (None, *LSTMS)),
         "--from-scratch takes its shapes from --preset. Leave out --model and --generator."),
    ]  # fmt: skip
    for holds, message in conflicts:
        if holds:
            raise UserError(message)


def _resume_command(argv: Sequence[str], config_overwrites: bool) -> str:
    """The command that was given, without the part that would remove the checkpoints."""
    words = [word for word in argv if word not in ("--overwrite", "--no-overwrite")]
    if config_overwrites:
        words.append("--no-overwrite")
    launcher = [sys.executable]
    if "LOCAL_WORLD_SIZE" in os.environ:
        launcher = ["torchrun", f"--nproc-per-node={os.environ['LOCAL_WORLD_SIZE']}"]
    quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return quote([*launcher, "-m", "engine.train", *words])


def parse(argv: Sequence[str] | None = None) -> list[Settings]:
    """Flags win over a phase's table in the config file, and that wins over its top level."""
    parser = argparse.ArgumentParser(
        "python -m engine.train", usage="%(prog)s --phase PHASE [options]", allow_abbrev=False,
        description="Train SentiWSP. Defaults are in brackets.",
    )  # fmt: skip
    parser.add_argument("--config", metavar="FILE.toml", help="settings under the flags' names")
    add_flags(parser, SPECS)
    arguments = parser.parse_args(argv)
    flags = given_settings(arguments)
    tables = _read_config(arguments.config) if arguments.config else {"": {}}
    shared = tables[""] | flags
    chosen = shared.get("phase", Settings.phase)
    output = shared.get("output", f"runs/{chosen}")
    for name in shared:
        if chosen == "all" and SPECS[name].per_phase:
            raise UserError(
                f"{flag(name)} differs by phase. With --phase all, put {name} under [word], "
                "[sentence] or [finetune] in a --config file."
            )
        if chosen != "all" and name in flags and chosen not in SPECS[name].phases:
            raise UserError(f"{flag(name)} is for --phase {' or '.join(SPECS[name].phases)}.")
    overwrites = any(table.get("overwrite") for table in tables.values())
    command = _resume_command(sys.argv[1:] if argv is None else argv, overwrites)
    runs = []
    for phase in PHASES if chosen == "all" else [chosen]:
        values = tables[""] | tables.get(phase, {}) | flags
        values = {name: value for name, value in values.items() if phase in SPECS[name].phases}
        folder = str(Path(output, phase)) if chosen == "all" else output
        values.update(phase=phase, output=folder, resume_command=command)
        runs.append(Settings(**values))
        _check_together(runs[-1])
    for earlier in runs[:-1]:
        earlier.finetuning = runs[-1]
    return runs
