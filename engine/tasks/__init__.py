"""What a classifier can be trained to predict, and which of those a checkpoint was trained for."""

from __future__ import annotations

from ..errors import UserError
from ..models.config import Config
from .multi_label import MultiLabel
from .regression import Regression
from .single_label import SingleLabel
from .task import Task

__all__ = ["TASKS", "SingleLabel", "Task", "label_names", "task_of"]
TASKS: dict[str, type[Task]] = {k.problem: k for k in (SingleLabel, MultiLabel, Regression)}
_MOST_UNNAMED = 100_000


def label_names(config: Config) -> list[str]:
    try:
        count = min(config.get("num_labels", 2), _MOST_UNNAMED)
        names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(count)}
        return [str(names[index]) for index in sorted(names, key=int)]
    except (ValueError, TypeError, IndexError):
        raise UserError(
            f"The id2label in the config.json of {config.name} can't be read."
        ) from None


def _thresholds(config: Config, labels: list[str]) -> list[float] | None:
    found = config.get("sentiwsp", {}).get("thresholds")
    fit = isinstance(found, list) and len(found) == len(labels)
    if found is not None and not (fit and all(type(t) is float and 0 < t < 1 for t in found)):
        raise UserError(
            f"The thresholds in the config.json of {config.name} must be one number between 0 and 1 "
            "for each label."
        )
    return list(found) if found else None


def task_of(config: Config) -> Task:
    """The task of a trained model. `transformers` trains a single output as a regression."""
    labels, problem = label_names(config), config.get("problem_type")
    if problem == "multi_label_classification" or config.get("function_to_apply") == "sigmoid":
        return MultiLabel(labels, _thresholds(config, labels))
    return (Regression if problem == "regression" or len(labels) == 1 else SingleLabel)(labels)
