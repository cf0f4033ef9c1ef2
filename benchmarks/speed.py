"""Runs the speed benchmarks that were asked for."""

from __future__ import annotations

import os
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from engine.errors import UserError
from engine.runtime.backend import Backend

from . import machine
from .measure import measure
from .workload import Workload


def run(
    names: list[str], options: Namespace, note: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    """The results so far, after each case."""
    backend, cases = Backend.choose(options.device, options.precision), []
    # Contenders are forked after their imports, and a look for a GPU there must not start CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        load = Workload(options, backend.on_gpu, Path(folder))
        planned = [
            (benchmark, name, make)
            for benchmark in names
            for name, make in import_module(f"{__package__}.suites.{benchmark}").plan(load)
        ]
        chosen = [each for each in planned if (options.case or "") in each[1]]
        if not chosen:
            known = "; ".join(name for _, name, _ in planned)
            raise UserError(f'No case has "{options.case}" in its name. There are: {known}.')
        handicap = (
            "neither tuned nor compiled"
            if options.quick
            else "not compiled"
            if options.no_compile
            else ""
        )
        rate = machine.matrix_rate(backend, options.compute)
        for number, (benchmark, name, make) in enumerate(chosen, 1):
            note(f"[{number}/{len(chosen)}] {benchmark}: {name}")
            case = make(name)
            if (
                options.engine_only
            ):  # Where a case has no engine, its first contender stands for it.
                case.contenders = dict(islice(case.contenders.items(), 1))
            results = measure(
                case, options.compute, 2 if options.quick and not backend.on_gpu else 5
            )
            facts = {"benchmark": benchmark, "name": name, "unit": case.unit}
            cases.append(facts | {"flops": float(case.flops), "results": results})
            yield {"matrix_rate": rate, "handicap": handicap, "cases": cases}
