"""An encoder's sizes, read from a Hugging Face config or made from a preset."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..errors import UserError

FAMILIES = ("electra", "bert", "roberta")
LSTM_TYPE = "sentiwsp-bilstm"
_ONLY = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_SIZES = (
    "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size",
    "max_position_embeddings",
)  # fmt: skip


@dataclass(frozen=True)
class Shape:
    family: str
    vocabulary: int
    hidden: int
    layers: int
    heads: int
    inner: int
    positions: int
    embedding: int
    types: int
    pad: int
    eps: float
    dropout: float
    attention_dropout: float
    classifier_dropout: float

    @property
    def first_position(self) -> int:
        return self.pad + 1 if self.family == "roberta" else 0

    @property
    def max_length(self) -> int:
        return self.positions - self.first_position

    @classmethod
    def of(cls, name: str, config: dict[str, Any], dropout: float | None = None) -> Shape:
        family = config.get("model_type")
        if family is None:
            raise UserError(
                f'The config.json of {name} has no "model_type". If it is a plain ELECTRA, BERT or '
                'RoBERTa, add a line such as "model_type": "roberta".'
            )
        if family == LSTM_TYPE:
            raise UserError(f"{name} is a Bi-LSTM, which can predict but can't be trained further.")
        if family not in FAMILIES:
            raise UserError(
                f"{name} is a {family} model. Only ELECTRA, BERT and RoBERTa are supported."
            )
        for key, value in _ONLY.items():
            if config.get(key, value) != value:
                raise UserError(f"{name} has {key} = {config[key]}. Only {value} is supported.")
        for key in _SIZES:
            if type(config.get(key)) is not int or config[key] < 1:
                raise UserError(f"The config.json of {name} gives no usable {key}.")
        sizes: Any = [config[key] for key in _SIZES]

        def setting(key: str, default: Any) -> Any:
            return default if config.get(key) is None else config[key]

        hidden_dropout = setting("hidden_dropout_prob", 0.1)
        rates: Any = [
            hidden_dropout,
            setting("attention_probs_dropout_prob", 0.1),
            setting("classifier_dropout", hidden_dropout),
        ]
        rest: Any = [
            setting("embedding_size", 128) if family == "electra" else config["hidden_size"],
            setting("type_vocab_size", 2),
            setting("pad_token_id", int(family == "roberta")),
            setting("layer_norm_eps", 1e-12),
        ]
        return cls(family, *sizes, *rest, *(rates if dropout is None else [dropout] * 3))


def electra_config(vocabulary: int, embedding: int, layers: int, width: int) -> dict[str, Any]:
    sizes = vocabulary, width, layers, max(width // 64, 1), 4 * width, 512
    return {"model_type": "electra", "embedding_size": embedding} | dict(
        zip(_SIZES, sizes, strict=True)
    )
