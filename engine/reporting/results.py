"""A classifier's result in words and rows, for the terminal, the report and the model card."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

Summary = dict[str, Any]
_BASELINES = {
    "with_pretraining": "with pre-training",
    "without_pretraining": "without pre-training",
    "tfidf": "TF-IDF and logistic regression",
    "commonest_class": "the commonest class",
}


def split_names(summary: Summary) -> dict[str, str]:
    """The splits that were scored, each with what to call it."""
    names = {"valid": "cross-validation" if summary.get("folds") else "validation", "test": "test"}
    return {split: name for split, name in names.items() if summary.get(split)}


def _accuracy(scores: dict[str, Any]) -> str:
    low, high = scores["accuracy_interval"]
    return f"{scores['accuracy']:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def comparison_rows(summary: Summary) -> list[list[str]]:
    """A header, the model and its baselines. It is empty for a run that has no baselines."""
    if "baselines" not in summary:
        return []
    splits = split_names(summary)
    rows = [["", *(c for name in splits.values() for c in (f"{name} accuracy", "macro-F1"))]]
    for key, each in ({"": summary} | summary["baselines"]).items():
        sample = f", on {each['sample']:,} texts" if "sample" in each else ""
        cells = (c for s in splits for c in (_accuracy(each[s]), f"{each[s]['macro_f1']:.1%}"))
        rows.append([_BASELINES.get(key, "this model") + sample, *cells])
    return rows


def verdicts(summary: Summary) -> Iterator[str]:
    """Whether pre-training helped, if the run knows."""
    if "pretraining" not in summary:
        return
    for split, name in split_names(summary).items():
        gain, (low, high) = (summary["pretraining"][split][key] for key in ("gain", "interval"))
        effect = "helped" if low > 0 else "hurt" if high < 0 else "made no clear difference"
        yield (
            f"pre-training {effect}: {100 * gain:+.1f} points of {name} accuracy "
            f"({100 * low:+.1f} to {100 * high:+.1f})"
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
        scores = summary[split]
        yield f"{split} accuracy: {scores['accuracy']:.4f}, macro-F1: {scores['macro_f1']:.4f}"
