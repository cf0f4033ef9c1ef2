"""A model's card, and the history in its config that the card is written from.

Both travel with the model, so they hold no folder of the user's machine and none of their text.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ..atomic import write_json, write_text
from ..config.settings import Settings
from ..fitting import SCRATCH_PREFIX
from ..models.inputs import HUB_ID
from .pages import TEMPLATES
from .results import Summary, headline, split_names

History = dict[str, Any]  # "base_model", which is None for random weights, and a list of "phases".


def _on_hub(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and not Path(name).exists()


def _data_name(name: str) -> str:
    *before, last = name.rpartition("the training text of ")
    path = Path(last).absolute()
    if path.parent.name.startswith(SCRATCH_PREFIX):
        return "".join(before) + "data given in Python"
    return "".join(before) + (path.name if path.exists() or Path(last).is_absolute() else last)


def stored_history(config: dict[str, Any]) -> History | None:
    """One that has been edited into another shape counts as none."""
    history = config.get("sentiwsp", {}).get("history")
    phases = history.get("phases") if isinstance(history, dict) else None
    usable = isinstance(phases, list) and all(isinstance(each, dict) for each in phases)
    return dict(history) if usable else None


def _start(settings: Settings, config: dict[str, Any]) -> History:
    """`config` is that of the model that the run began with."""
    earlier, start = stored_history(config), settings.start
    if earlier is not None:
        return earlier
    if start.from_scratch or config["model_type"].startswith("sentiwsp"):
        return {"base_model": None, "phases": []}
    name = start.model if _on_hub(start.model) else f"a local {config['model_type']} model"
    return {"base_model": name, "phases": []}


def history_of(
    settings: Settings, config: dict[str, Any], summary: Summary, inputs: dict[str, tuple[str, str]]
) -> History:
    """The history of the run's first model, with the run added."""
    history, training = _start(settings, config), settings.training
    phases = history["phases"]
    if not summary.get("pretraining", {}).get("delivered", True):
        while phases and phases[-1].get("phase") != "finetune":
            phases = phases[:-1]
    phase = {
        "phase": settings.phase,
        "data": _data_name((inputs.get("corpus") or inputs["data"])[0]),
        "signal": summary.get("signal"),
        "steps": summary["steps"],
        "batch_size": training.batch_size,
        "lr": float(f"{training.lr:.3g}"),
    }
    if teacher := getattr(settings, "teacher", None):
        phase["signal"] = f"the teacher {teacher}" if _on_hub(teacher) else "a local teacher"
    return history | {"phases": [*phases, phase]}


def _metadata(settings: Settings, summary: Summary, history: History, in_transformers: bool) -> str:
    from huggingface_hub import EvalResult, ModelCardData

    data, base = history["phases"][-1]["data"], history.get("base_model")
    results = [
        EvalResult(
            "text-classification",
            dataset_type=data,
            dataset_name=data,
            dataset_split=name,
            metric_type=metric,
            metric_value=round(summary[split][metric], 4),
        )
        for split, name in split_names(summary).items()
        for metric in headline(summary)
    ]
    card = ModelCardData(
        library_name="transformers" if in_transformers else None,
        pipeline_tag="text-classification" if "labels" in summary else "feature-extraction",
        base_model=base if base and HUB_ID.fullmatch(str(base)) else None,
        tags=["sentiwsp", "sentiment"],
        model_name=settings.title,
        eval_results=results or None,
    )
    return str(card.to_yaml())


def write_card(
    folder: Path, settings: Settings, summary: Summary, history: History, in_transformers: bool
) -> None:
    """Also puts `history` in the folder's config, for the card of any model that is made from it."""
    config = json.loads((folder / "config.json").read_bytes())
    config["sentiwsp"]["history"] = history
    write_json(folder / "config.json", config)
    card = TEMPLATES.get_template("card.md.jinja").render(
        settings=settings,
        summary=summary,
        history=history,
        classifier="labels" in summary,
        aspects=config["sentiwsp"].get("aspects"),
        in_transformers=in_transformers,
    )
    metadata = _metadata(settings, summary, history, in_transformers)
    write_text(folder / "README.md", f"---\n{metadata}\n---\n\n{card}")
