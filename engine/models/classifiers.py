"""Makes, exports and opens a classifier, be it an encoder with a head or a Bi-LSTM."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from ..data.labels import class_keys
from ..data.tokenizer import Tokenizer
from ..errors import UserError
from ..settings import Settings
from . import bilstm, folders
from .bilstm import BiLSTM
from .heads import Classifier
from .layers import Dense, initialise
from .pooling import Pooling
from .pretrained import Pretrained
from .shape import LSTM_TYPE


def _label_names(name: str, config: dict[str, Any]) -> list[str]:
    try:
        unnamed = {str(n): f"LABEL_{n}" for n in range(min(config.get("num_labels", 2), 100_000))}
        names = config.get("id2label") or unnamed
        return [str(names[index]) for index in sorted(names, key=int)]
    except (ValueError, TypeError, IndexError):
        raise UserError(f"The id2label in the config.json of {name} can't be read.") from None


def _has_sequence_head(source: Pretrained) -> bool:
    """A head for tokens or for multiple choice has the same weights' names, but another meaning."""
    kinds = source.config.get("architectures") or []
    other = any(re.search("For(TokenClassification|MultipleChoice)", str(kind)) for kind in kinds)
    return source.has("classifier", "out.weight") and not other


def _why_no_labels(source: Pretrained, labels: list[str]) -> str | None:
    """Why a softmax over the model's outputs would not be what `pipeline` gives, if it would not."""
    problem, function = source.config.get("problem_type"), source.config.get("function_to_apply")
    if not _has_sequence_head(source):
        return "is not a classifier of whole texts"
    if problem == "multi_label_classification" or (function == "sigmoid" and len(labels) > 1):
        return "is a multi-label classifier, and multi-label models are not supported yet"
    if problem == "regression" or len(labels) == 1:
        return "gives a number and not a class, and regression models are not supported yet"
    return None


def _keep_head(model: Classifier, source: Pretrained, labels: list[str]) -> str:
    """Copies what the checkpoint has of a head: its rows go by label name. Says what was kept."""
    if not source.has("classifier"):
        return "new"
    source.load(model.head, "classifier", only="dense")
    if not _has_sequence_head(source):
        return "new, on the loaded pooling layer"
    before = _label_names(source.name, source.config)
    old = nn.ModuleDict({"out": Dense(source.shape.hidden, len(before))})
    source.load(old, "classifier")
    rows = {key: row for row, key in reversed(list(enumerate(class_keys(before))))}
    kept = {new: rows[key] for new, key in enumerate(class_keys(labels)) if key in rows}
    for weight, stored in zip(model.head["out"].parameters(), old.parameters(), strict=True):
        weight.detach()[list(kept)] = stored.detach()[list(kept.values())]
    parts = {
        "kept for": [labels[row] for row in kept],
        "new for": [label for row, label in enumerate(labels) if row not in kept],
        "dropped for": [label for row, label in enumerate(before) if row not in kept.values()],
    }
    return "; ".join(f"{what} {', '.join(some[:20])}" for what, some in parts.items() if some)


@dataclass
class Labeller:
    """A classifier with all that it needs to read a text and name a label."""

    model: Classifier | BiLSTM
    tokenizer: Tokenizer
    labels: list[str]  # Empty for a bare encoder, which can only embed.
    max_length: int
    aspects: bool | None  # Whether it was trained on them; unknown for another program's model.
    source: Pretrained | None = None
    columns: dict[str, str] = field(default_factory=dict)  # Of its training data, for each role.
    pooling: Pooling = field(default_factory=Pooling)
    why_no_labels: str | None = None

    @classmethod
    def new(
        cls, source: Pretrained | None, labels: list[str], aspects: bool, settings: Settings,
        say: Callable[[str], None],
    ) -> Labeller:  # fmt: skip
        if source is None:
            tokenizer = Tokenizer.bundled()
            dropout = bilstm.DROPOUT if settings.dropout is None else settings.dropout
            lstm = BiLSTM(
                tokenizer.size, len(labels), settings.model == "bilstm-attention", dropout
            )
            lstm.initialise(settings.seed)
            return cls(lstm, tokenizer, labels, settings.max_length, aspects)
        model = Classifier(source.encoder(settings.seed, settings.dropout), len(labels))
        model.encoder.recompute = settings.activation_checkpointing
        initialise(model.head, settings.seed + 1)
        say(f"classifier head: {_keep_head(model, source, labels)}")
        return cls(model, source.tokenizer, labels, settings.max_length, aspects, source)

    def export(self, folder: Path) -> None:
        config: dict[str, Any] = {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: index for index, label in enumerate(self.labels)},
            "problem_type": "single_label_classification",
            "sentiwsp": {
                "max_length": self.max_length,
                "aspects": self.aspects,
                "columns": self.columns,
            },
        }
        if isinstance(self.model, BiLSTM):
            config |= {"model_type": LSTM_TYPE, "vocab_size": self.tokenizer.size}
            config["attention"] = self.model.score is not None
            weights = {name: weight.cpu() for name, weight in self.model.state_dict().items()}
            folders.write_model(folder, config, weights, self.tokenizer, self.max_length)
        elif self.source is not None:
            for outdated in ("num_labels", "function_to_apply"):
                self.source.config.pop(outdated, None)
            parts = {"encoder": self.model.encoder, "classifier": self.model.head}
            self.source.export(folder, parts, self.max_length, Pooling(), **config)

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> Labeller:
        config = folders.read_config(name, revision)
        ours, labels = config.get("sentiwsp", {}), _label_names(name, config)
        columns = ours.get("columns", {})
        if config.get("model_type") == LSTM_TYPE:
            files = folders.weight_files(name, config, revision)
            try:
                lstm = BiLSTM(config["vocab_size"], len(labels), config["attention"])
                lstm.load_state_dict(folders.read_weights(files))
                length, aspects = ours["max_length"], ours["aspects"]
            except (RuntimeError, KeyError, TypeError):
                raise UserError(
                    f"The weights in {name} are not those of the Bi-LSTM that its config describes."
                ) from None
            tokenizer = folders.read_tokenizer(files[0].parent, config)
            return cls(lstm, tokenizer, labels, length, aspects, columns=columns)
        source = Pretrained.open(name, revision)
        model = Classifier(source.encoder(), len(labels))
        if why := _why_no_labels(source, labels):
            labels = []
        else:
            source.load(model.head, "classifier")
        limits = source.pooling.max_length or source.tokenizer.max_length, source.shape.max_length
        length = ours.get("max_length", min(filter(None, limits)))
        return cls(
            model,
            source.tokenizer,
            labels,
            length,
            ours.get("aspects"),
            None,
            columns,
            source.pooling,
            why,
        )
