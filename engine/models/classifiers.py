"""Makes, exports and opens a classifier, be it an encoder with a head or a Bi-LSTM."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.tokenizer import Tokenizer
from ..errors import UserError
from ..settings import Settings
from . import bilstm, folders
from .bilstm import BiLSTM
from .heads import Classifier
from .layers import initialise
from .pretrained import Pretrained

_LSTM_TYPE = "sentiwsp-bilstm"


@dataclass
class Labeller:
    """A classifier with all that it needs to read a text and name a label."""

    model: Classifier | BiLSTM
    tokenizer: Tokenizer
    labels: list[str]  # Empty for a bare encoder, which can only embed.
    max_length: int
    aspects: bool | None  # Whether it was trained on them; unknown for another program's model.
    source: Pretrained | None = None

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
        if pooled := source.has("classifier"):
            source.load(model.head, "classifier", only="dense")
        say(f"classifier head: new{', on the loaded pooling layer' if pooled else ''}")
        return cls(model, source.tokenizer, labels, settings.max_length, aspects, source)

    def export(self, folder: Path) -> None:
        config: dict[str, Any] = {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: index for index, label in enumerate(self.labels)},
            "problem_type": "single_label_classification",
            "sentiwsp": {"max_length": self.max_length, "aspects": self.aspects},
        }
        if isinstance(self.model, BiLSTM):
            config |= {"model_type": _LSTM_TYPE, "vocab_size": self.tokenizer.size}
            config["attention"] = self.model.score is not None
            weights = {name: weight.cpu() for name, weight in self.model.state_dict().items()}
            folders.write_model(folder, config, weights, self.tokenizer, self.max_length)
        elif self.source is not None:
            self.source.config.pop("num_labels", None)
            parts = {"encoder": self.model.encoder, "classifier": self.model.head}
            self.source.export(folder, parts, self.max_length, **config)

    @classmethod
    def open(cls, name: str) -> Labeller:
        config = folders.read_config(name)
        ours = config.get("sentiwsp", {})
        names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        labels = [str(names[index]) for index in sorted(names, key=int)]
        if config.get("model_type") == _LSTM_TYPE:
            files = folders.weight_files(name)
            lstm = BiLSTM(config["vocab_size"], len(labels), config["attention"])
            try:
                lstm.load_state_dict(folders.read_weights(files))
            except RuntimeError:
                raise UserError(
                    f"The weights in {name} are not those of the Bi-LSTM that its config describes."
                ) from None
            return cls(
                lstm,
                folders.read_tokenizer(files[0].parent, config),
                labels,
                ours["max_length"],
                ours["aspects"],
            )
        source = Pretrained.open(name)
        model = Classifier(source.encoder(), len(labels))
        if source.has("classifier", "out.weight") and len(labels) > 1:
            source.load(model.head, "classifier")
        else:
            labels = []
        return cls(
            model,
            source.tokenizer,
            labels,
            ours.get("max_length", source.shape.max_length),
            ours.get("aspects"),
        )
