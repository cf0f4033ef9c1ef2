"""`python -m benchmarks.publish` writes the docs' tables and chart from `benchmarks/results/`.

A page marks each place with `<!-- speed FILE BENCHMARK... -->` or `<!-- quality FILE -->`, and ends
it with `<!-- end -->`.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from engine.atomic import write_text
from engine.errors import run_command

from . import quality, tables
from .measure import ENGINE

RESULTS = Path(__file__).with_name("results")
DOCS = RESULTS.parents[1] / "docs"
_PLACE = re.compile(r"(<!-- (speed|quality) (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def _load(name: str) -> dict[str, Any]:
    return dict(json.loads((RESULTS / name).read_bytes()))


def filled(page: str) -> str:
    def table(place: re.Match[str]) -> str:
        name, *benchmarks = place[3].split()
        results = _load(name)
        if place[2] == "quality":
            rows = quality.rows(results["quality"])
        else:
            cases = [case for case in results["cases"] if case["benchmark"] in benchmarks]
            rows = tables.speed_rows(cases, results["matrix_rate"])
        lines = (
            tables.markdown(rows, padded=False)
            if benchmarks or place[2] == "quality"
            else tables.heading(results)
        )
        return f"{place[1]}{lines}\n{place[4]}"

    return _PLACE.sub(table, page)


def _chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    bars = {}
    for case in results["cases"]:
        others = [name for name in case["results"] if name.startswith("tuned stock")]
        if ENGINE in case["results"] and (
            ratios := [r for n in others if (r := tables.ratio(case, n))]
        ):
            bars[f"{case['benchmark']}: {case['name']}"] = min(ratios)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 0.8 + 0.25 * len(bars)), layout="constrained")
    axes.bar_label(
        axes.barh(list(bars), list(bars.values()), color="#3b6ea5"), fmt="%.1f×", padding=3
    )
    axes.axvline(1, color="#333", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(0.08, 0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Speed over tuned stock ({results['machine']['hardware']})")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    for page in sorted(DOCS.glob("*.md")):
        write_text(page, filled(page.read_text(encoding="utf-8")))
    _chart(_load("cpu.json"), DOCS / "speed.svg")


if __name__ == "__main__":
    run_command(main)
