"""A classifier's result in words and rows, for the terminal, the report and the model card."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..tasks import TASKS

Summary = dict[str, Any]
_BASELINES = {
    "with_pretraining": "with pre-training",
    "without_pretraining": "without pre-training",
    "tfidf": "TF-IDF and {} regression",
    "commonest_class": "the commonest class",
    "median": "the median",
}
METRICS = {
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "mae": "MAE",
    "rmse": "RMSE",
    "spearman": "rank correlation",
}
_SHARES = ("accuracy", "macro_f1", "micro_f1")  # These are shown in percent.


def split_names(summary: Summary) -> dict[str, str]:
    """The splits that were scored, each with what to call it."""
    names = {"valid": "cross-validation" if summary.get("folds") else "validation", "test": "test"}
    return {split: name for split, name in names.items() if summary.get(split)}


def headline(summary: Summary) -> dict[str, str]:
    """The two metrics to show, each with what to call it."""
    task = TASKS[summary.get("problem", "single-label")]
    return {metric: METRICS[metric] for metric in task.headline[:2]}


def _number(metric: str, value: float, sign: str = "") -> str:
    if metric in _SHARES:
        return f"{100 * value:{sign}.1f}"
    return f"{value:{sign},.0f}" if abs(value) >= 100 else f"{value:{sign}#.3g}"


def figure(metric: str, scores: dict[str, Any], interval: bool = True) -> str:
    shown = _number(metric, scores[metric]) + "%" * (metric in _SHARES)
    ends = [_number(metric, end) for end in scores.get(f"{metric}_interval", ())]
    return f"{shown} ({' to '.join(ends)})" if ends and interval else shown


def comparison_rows(summary: Summary) -> list[list[str]]:
    """A header, the model and its baselines. It is empty for a run that has no baselines."""
    if "baselines" not in summary:
        return []
    splits, metrics = split_names(summary), headline(summary)
    first, second = metrics.values()
    rows = [["", *(cell for name in splits.values() for cell in (f"{name} {first}", second))]]
    linear = "ridge" if "mae" in metrics else "logistic"
    for key, each in ({"": summary} | summary["baselines"]).items():
        sample = f", on {each['sample']:,} texts" if "sample" in each else ""
        cells = (figure(metric, each[split]) for split in splits for metric in metrics)
        rows.append([_BASELINES.get(key, "this model").format(linear) + sample, *cells])
    return rows


def verdicts(summary: Summary) -> Iterator[str]:
    """Whether pre-training helped, if the run knows."""
    if "pretraining" not in summary:
        return
    metric = summary["pretraining"].get("metric", "accuracy")
    for split, name in split_names(summary).items():
        gain, (low, high) = (summary["pretraining"][split][key] for key in ("gain", "interval"))
        effect = "helped" if low > 0 else "hurt" if high < 0 else "made no clear difference"
        shown = [_number(metric, each, "+") for each in (gain, low, high)]
        unit = "points of" if metric in _SHARES else "better in"
        yield (
            f"pre-training {effect}: {shown[0]} {unit} {name} {METRICS[metric]} "
            f"({shown[1]} to {shown[2]})"
        )
    if not summary["pretraining"]["delivered"]:
        yield "the model that is delivered is therefore the one without pre-training"


def conclusion(summary: Summary) -> Iterator[str]:
    """The last lines of a run."""
    if summary.get("test_texts_in_train") and "a held-out text" not in summary["left_out"]:
        yield f"warning: {summary['test_texts_in_train']:,} test texts are also in the training data"
    for misfit in summary.get("misfits", ()):
        yield f"warning: {misfit}"
    if summary.get("one_class"):
        advice = "" if summary.get("misfits") else "; train longer or change --lr"
        yield f"warning: the model predicts one class for every text{advice}"
    if rows := comparison_rows(summary):
        rows[0][0] = "with 95% intervals"
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    yield from verdicts(summary)
    for split in split_names(summary):
        figures = (f"{name}: {summary[split][m]:.4f}" for m, name in headline(summary).items())
        yield f"{split} {', '.join(figures)}"
