"""Fills in a run's `report.html`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2

from ..atomic import write_text
from ..config.settings import Settings
from .charts import charts
from .results import comparison_rows, figure, headline, split_names, verdicts

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,  # Users' text stays text.
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.globals.update(
    comparison_rows=comparison_rows,
    figure=figure,
    headline=headline,
    split_names=split_names,
    verdicts=verdicts,
)
_OVERVIEW_TITLE = "<title>SentiWSP run of several phases</title>"


def write_report(
    folder: Path,
    settings: Settings,
    summary: dict[str, Any],
    metrics: list[dict[str, float]],
    examples: dict[str, Any],
) -> None:
    page = TEMPLATES.get_template("report.html.jinja").render(
        settings=settings.in_force(),
        summary=summary,
        charts=charts(metrics),
        examples=examples,
        refreshes=[line for line in metrics if "refresh_s" in line],
    )
    write_text(folder / "report.html", page)


def write_overview(folders: list[Path], summary: dict[str, Any]) -> str:
    """One page with the last phase's result and every phase's report. It says what it did."""
    path = folders[0].parent / "report.html"
    if path.exists() and _OVERVIEW_TITLE.encode() not in path.read_bytes():
        return f"warning: {path} is another report and is left as it is; each phase has its own"
    pages = [folder / "report.html" for folder in folders]
    # A phase's examples are kept only in its page, where they have been escaped already.
    bodies = [page.read_text("utf-8").partition("</style>")[2] for page in pages if page.is_file()]
    page = TEMPLATES.get_template("overview.html.jinja").render(
        title=_OVERVIEW_TITLE,
        phases=[folder.name for folder in folders],
        summary=summary,
        bodies=[body.replace("</html>", "") for body in bodies],
    )
    write_text(path, page)
    return f"all phases: {path}"
