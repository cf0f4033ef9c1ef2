"""`python -m benchmarks`"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from engine.atomic import write_json
from engine.errors import UserError, run_command
from engine.inference.commands import note

from .options import SPEED, parse_options


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    from engine.runtime.backend import Backend
    from sentiwsp_kernels._backend import HAS_TRITON

    from . import counts, few_labels, machine, quality, speed, tables
    from .tasks import find_tasks

    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {
        "format": 1,
        "machine": machine.describe(Backend.choose(options.device, options.precision)),
    }

    def keep(found: dict[str, Any]) -> None:
        results.update(found)
        if options.json:
            write_json(options.json, results)

    if "quality" in options.names:
        tasks = find_tasks(options.task_folder, options.tasks, options.output)
        for name, part in {"few_labels": few_labels, "quality": quality}.items():
            if name in options.tables:
                keep({name: part.run(options, tasks)})
                print(tables.markdown(part.rows(results[name])))
    if "counts" in options.names or (not options.names and not options.case and HAS_TRITON):
        keep({"counts": counts.run(options)})
        print(tables.markdown(counts.rows(results["counts"])))
    if names := [name for name in dict.fromkeys(options.names or SPEED) if name in SPEED]:
        for so_far in speed.run(names, options, note):
            keep(so_far)
        print(tables.heading(results))
        print(tables.markdown(tables.speed_rows(results["cases"], results["matrix_rate"])))
        if len(summary := tables.summary_rows(results["cases"])) > 1:
            print(f"\n{tables.markdown(summary)}")
    for case in results.get("cases", ()):
        if reason := case["results"].get(tables.ENGINE, {}).get("failed"):
            raise UserError(f"The engine failed in {case['benchmark']}: {case['name']}: {reason}")


if __name__ == "__main__":
    run_command(main)
