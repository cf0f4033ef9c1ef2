"""BERT. ELECTRA and RoBERTa have the same encoder, and change only what differs."""

from __future__ import annotations

import torch

from ...errors import UserError
from ..config import Config
from ..heads import ClassifierHead
from ..layers import Dense
from ..padding_free import PaddingFree
from ..shape import DropoutRates, Shape

WORDS = "embeddings.word_embeddings.weight"


class Bert(PaddingFree):
    architectures = {"bert": "Bert"}
    prefix = "bert"
    base_modules = ("embeddings", "encoder.", "pooler.")
    base_output = "BaseModelOutputWithPoolingAndCrossAttentions"
    encoder_names = {
        "embeddings.words": "embeddings.word_embeddings",
        "embeddings.positions": "embeddings.position_embeddings",
        "embeddings.types": "embeddings.token_type_embeddings",
        "embeddings.norm": "embeddings.LayerNorm",
    }
    block_names = {
        "qkv": (
            "encoder.layer.{}.attention.self.query",
            "encoder.layer.{}.attention.self.key",
            "encoder.layer.{}.attention.self.value",
        ),
        "attention_output": "encoder.layer.{}.attention.output.dense",
        "norm_after_attention": "encoder.layer.{}.attention.output.LayerNorm",
        "up": "encoder.layer.{}.intermediate.dense",
        "down": "encoder.layer.{}.output.dense",
        "norm_after_mlp": "encoder.layer.{}.output.LayerNorm",
    }
    generator_names = {
        "dense": "cls.predictions.transform.dense",
        "norm": "cls.predictions.transform.LayerNorm",
        "": "cls.predictions",
    }
    classifier_names = {"dense": "pooler.dense", "out": "classifier"}
    tied = {
        "cls.predictions.decoder.weight": WORDS,
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }

    @classmethod
    def unsupported(cls, config: Config) -> str | None:
        if other := config.differs_from(position_embedding_type="absolute"):
            # `transformers` would load it, and silently take its positions as absolute.
            raise UserError(f"{config.name} can't be used, since its {other}.")
        return config.differs_from(hidden_act="gelu")

    def read_shape(self) -> Shape:
        config = self.config
        hidden = config.rate("hidden_dropout_prob")
        return Shape(
            vocabulary=config.size("vocab_size"),
            hidden=config.size("hidden_size"),
            layers=config.size("num_hidden_layers"),
            heads=config.size("num_attention_heads"),
            inner=config.size("intermediate_size"),
            positions=config.size("max_position_embeddings"),
            embedding=config.size("hidden_size"),
            types=config.size("type_vocab_size"),
            pad=config["pad_token_id"],
            eps=config["layer_norm_eps"],
            dropout=DropoutRates(
                embedding=hidden,
                attention=config.rate("attention_probs_dropout_prob"),
                attention_output=hidden,
                mlp_output=hidden,
            ),
        )

    @property
    def classifier_dropout(self) -> float:
        has_own = self.config.get("classifier_dropout") is not None
        return self.config.rate("classifier_dropout" if has_own else "hidden_dropout_prob")

    def classifier_head(self, outputs: int) -> ClassifierHead:
        dense = Dense(self.width, self.width)
        return ClassifierHead(dense, torch.tanh, outputs, (0, self.classifier_dropout))
