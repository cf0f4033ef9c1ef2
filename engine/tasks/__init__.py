"""What a classifier can be trained to predict, and which of those a checkpoint was trained for."""

from __future__ import annotations

from ..errors import UserError
from ..models.config import Config
from .single_label import SingleLabel
from .task import Task

__all__ = ["SingleLabel", "Task", "UnsupportedTask", "label_names", "task_of"]
_MOST_UNNAMED = 100_000


class UnsupportedTask(UserError):
    """The model is sound, and can still embed texts."""


def label_names(config: Config) -> list[str]:
    try:
        count = min(config.get("num_labels", 2), _MOST_UNNAMED)
        names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(count)}
        return [str(names[index]) for index in sorted(names, key=int)]
    except (ValueError, TypeError, IndexError):
        raise UserError(
            f"The id2label in the config.json of {config.name} can't be read."
        ) from None


def task_of(config: Config) -> Task:
    """The task of a trained classifier, as `pipeline` would take it."""
    labels, problem = label_names(config), config.get("problem_type")
    by_sigmoid = config.get("function_to_apply") == "sigmoid" and len(labels) > 1
    if problem == "multi_label_classification" or by_sigmoid:
        raise UnsupportedTask(
            "is a multi-label classifier, and multi-label models are not supported yet"
        )
    if problem == "regression" or len(labels) == 1:
        raise UnsupportedTask(
            "gives a number and not a class, and regression models are not supported yet"
        )
    return SingleLabel(labels)
