"""`python -m benchmarks.publish` writes the docs' tables and chart from `benchmarks/results/`.

A page marks each place with `<!-- speed FILE BENCHMARK... -->`, `<!-- summary FILE TEXT -->` (the
training cases, or those whose titles match the pattern TEXT), `<!-- counts FILE -->`,
`<!-- quality FILE -->`, `<!-- few_labels FILE [seconds] -->` or
`<!-- parity FILE -->`, and ends it with `<!-- end -->`.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from engine.atomic import write_text
from engine.errors import run_command

from . import counts, few_labels, parity, quality, tables
from .measure import PADDED

RESULTS = Path(__file__).with_name("results")
DOCS = RESULTS.parents[1] / "docs"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
_PLACE = re.compile(
    r"(<!-- (speed|summary|counts|quality|few_labels|parity) (.+?) -->\n).*?(<!-- end -->)",
    re.DOTALL,
)


def _load(name: str) -> dict[str, Any]:
    return dict(json.loads((RESULTS / name).read_bytes()))


def filled(page: str) -> str:
    def table(place: re.Match[str]) -> str:
        kind, (name, *words) = place[2], place[3].split()
        results = _load(name)
        if kind == "quality":
            rows = quality.rows(results["quality"])
        elif kind == "few_labels":
            rows = (few_labels.time_rows if words else few_labels.rows)(results["few_labels"])
        elif kind == "counts":
            rows = counts.rows(results["counts"])
        elif kind == "parity":
            rows = parity.rows(results["parity"])
        elif kind == "summary":
            header, *found = tables.summary_rows(results["cases"])
            rows = [header, *(row for row in found if re.search(" ".join(words), row[0]))]
        elif words:
            cases = [case for case in results["cases"] if case["benchmark"] in words]
            rows = tables.speed_rows(cases, results["matrix_rate"])
        else:
            return f"{place[1]}{tables.heading(results)}\n{place[4]}"
        return f"{place[1]}{tables.markdown(rows, padded=False)}\n{place[4]}"

    return _PLACE.sub(table, page)


def _chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    cases = [(case, best) for case in results["cases"] if (best := tables.best_stock(case))]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.36 * len(cases)), layout="constrained")
    series = {
        "against best stock": (-0.2, "#3b6ea5", [tables.ratio(case, best) for case, best in cases]),
        "against padded stock": (0.2, "#c3cedb", [tables.ratio(case, PADDED) for case, _ in cases]),
    }
    for label, (shift, colour, ratios) in series.items():
        places = [number + shift for number in range(len(cases))]
        bars = axes.barh(places, [each or 0 for each in ratios], 0.4, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f×", padding=3, fontsize=8)
    axes.set_yticks(
        range(len(cases)), [f"{case['benchmark']}: {case['name']}" for case, _ in cases]
    )
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    axes.axvline(1, color="#333", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(0.08, 0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"The engine's speed ({results['machine']['hardware']})")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    for page in PAGES:
        write_text(page, filled(page.read_text(encoding="utf-8")))
    _chart(_load("cpu.json"), DOCS / "speed.svg")


if __name__ == "__main__":
    run_command(main)
