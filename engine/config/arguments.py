"""Turns a command line and a config file into a checked request for each phase to run."""

from __future__ import annotations

import argparse
import difflib
import os
import shlex
import subprocess
import sys
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..phases import PHASES
from .settings import Settings
from .spec import Spec, flag, specs_of

RUNNING = ("device", "precision", "kernels")
_PHASE = Spec("what to train, or several in order", "word", choices=(*PHASES, "all"), count="+")
SPECS = {"phase": _PHASE} | {
    name: spec for kind in PHASES.values() for name, spec in specs_of(kind).items()
}
Tables = dict[str, dict[str, Any]]  # A config file's settings: "" for the top level, then by phase.


def _phases_with(name: str) -> tuple[str, ...]:
    return tuple(p for p, kind in PHASES.items() if name == "phase" or name in specs_of(kind))


def _options(name: str, spec: Spec) -> dict[str, Any]:
    if name == "overwrite":  # --no-overwrite overrules a config file, so that a run can resume.
        return {"action": argparse.BooleanOptionalAction, "help": spec.help}
    if spec.kind is bool:
        return {"action": "store_true", "help": spec.help}
    return {
        "type": spec.spelled if spec.choices else spec.kind,
        "nargs": spec.count,
        "choices": spec.choices or None,
        "help": spec.help if spec.default is None else f"{spec.help} ({spec.default})",
        "metavar": None if spec.choices else {int: "N", float: "X"}.get(spec.kind, "S"),
    }


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Adds settings as flags. One that is not given is absent from the parsed result."""
    groups: dict[tuple[str, ...], Any] = {tuple(PHASES): parser}
    for name in names:
        if (phases := _phases_with(name)) not in groups:
            groups[phases] = parser.add_argument_group("--phase " + ", ".join(phases))
        options = _options(name, SPECS[name])
        groups[phases].add_argument(flag(name), default=argparse.SUPPRESS, **options)


def given_settings(arguments: argparse.Namespace, names: Iterable[str] = SPECS) -> dict[str, Any]:
    given = vars(arguments)
    return {name: SPECS[name].checked(given[name], flag(name)) for name in names if name in given}


def read_config(path: str) -> Tables:
    try:
        top = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    return checked_tables(top, path)


def checked_tables(top: dict[str, Any], path: str) -> Tables:
    tables = {p: top.pop(p) for p in PHASES if isinstance(top.get(p), dict)} | {"": top}
    result: Tables = {table: {} for table in tables}
    for table, values in tables.items():
        for key, value in values.items():
            name = key.replace("-", "_")
            if name not in SPECS:
                close = difflib.get_close_matches(name, SPECS, 1)
                hint = f"Did you mean {close[0]}?" if close else "The keys are the flags of --help."
                raise UserError(f"{path} has an unknown setting {key}. {hint}")
            if table and (table not in _phases_with(name) or name in ("phase", "output")):
                raise UserError(f"{path} has {key} under [{table}], where it does not belong.")
            result[table][name] = SPECS[name].checked(value, f"{key} in {path}")
    return result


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


def _chosen_phases(names: Sequence[str]) -> list[str]:
    phases = [phase for name in names for phase in (PHASES if name == "all" else [name])]
    if len(set(phases)) < len(phases):
        raise UserError(f"--phase {' '.join(names)} has a phase twice. Name each one once.")
    if "finetune" in phases[:-1] and "all" not in names:
        raise UserError("--phase has finetune before another phase. It must come last.")
    return phases


def _check_places(phases: list[str], top: dict[str, Any], flags: dict[str, Any]) -> None:
    for name in top | flags:
        if len(phases) > 1 and SPECS[name].per_phase:
            *others, last = (f"[{phase}]" for phase in phases)
            raise UserError(
                f"{flag(name)} differs by phase. With several phases, put {name} under "
                f"{', '.join(others)} or {last} in a --config file."
            )
        if name in flags and set(phases).isdisjoint(_phases_with(name)):
            raise UserError(f"{flag(name)} is for --phase {' or '.join(_phases_with(name))}.")


def parse(argv: Sequence[str] | None = None) -> list[Settings]:
    parser = argparse.ArgumentParser(
        "python -m engine.train",
        usage="%(prog)s --phase PHASE [PHASE ...] [options]",
        description="Train SentiWSP. Defaults are in brackets.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE.toml", help="settings under the flags' names")
    add_flags(parser, SPECS)
    arguments = parser.parse_args(argv)
    flags = given_settings(arguments)
    tables = read_config(arguments.config) if arguments.config else {"": {}}
    overwrites = any(table.get("overwrite") for table in tables.values())
    command = _resume_command(sys.argv[1:] if argv is None else argv, overwrites)
    return requests_for(flags, tables, command)


def requests_for(flags: dict[str, Any], tables: Tables, command: str) -> list[Settings]:
    """`flags` and `tables` hold checked values, and `command` is what would resume the run."""
    shared = tables[""] | flags
    names = shared.get("phase", [_PHASE.default])
    phases, output = _chosen_phases(names), shared.get("output", f"runs/{'-'.join(names)}")
    _check_places(phases, tables[""], flags)
    requests = []
    for phase in phases:
        values = tables[""] | tables.get(phase, {}) | flags
        values["output"] = str(Path(output, phase)) if len(phases) > 1 else output
        request = PHASES[phase](resume_command=command, optional=phase not in names)
        requests.append(request.changed(**values))
        if conflict := next(requests[-1].conflicts(), None):
            raise UserError(conflict)
    if any(request.needs_fixed_validation for request in _chained(requests)):
        requests = [request.changed(folds=0) for request in requests]
    return _chained(requests)


def _chained(requests: list[Settings]) -> list[Settings]:
    *earlier, last = requests
    return [*(request.changed(last_phase=last) for request in earlier), last]
