"""Runs the speed benchmarks that were asked for."""

from __future__ import annotations

import os
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from importlib import import_module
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
            else "not timed in every way"
            if options.against
            else ""
        )
        rate = machine.matrix_rate(backend, options.compute)
        for number, (benchmark, name, make) in enumerate(chosen, 1):
            note(f"[{number}/{len(chosen)}] {benchmark}: {name}")
            case = make(name)
            # The first contender is the engine, or stands for it.
            case.contenders = {
                contender: build
                for place, (contender, build) in enumerate(case.contenders.items())
                if not place or load.wants(contender)
            }
            results = measure(
                case, options.compute, 2 if options.quick and not backend.on_gpu else 5
            )
            facts = {"benchmark": benchmark, "name": name, "unit": case.unit}
            cases.append(
                facts | {"flops": float(case.flops), "matrix_rate": rate, "results": results}
            )
            yield {"matrix_rate": rate, "handicap": handicap, "cases": cases}
