"""DistilBERT: BERT with no token types, and with no dropout on the attention's output."""

from __future__ import annotations

import torch

from ..config import Config
from ..heads import ClassifierHead
from ..layers import Dense
from ..padding_free import PaddingFree
from ..shape import DropoutRates, Shape


class DistilBert(PaddingFree):
    architectures = {"distilbert": "DistilBert"}
    prefix = "distilbert"
    base_modules = ("embeddings.", "transformer.")
    encoder_names = {
        "embeddings.words": "embeddings.word_embeddings",
        "embeddings.positions": "embeddings.position_embeddings",
        "embeddings.norm": "embeddings.LayerNorm",
    }
    block_names = {
        "qkv": (
            "transformer.layer.{}.attention.q_lin",
            "transformer.layer.{}.attention.k_lin",
            "transformer.layer.{}.attention.v_lin",
        ),
        "attention_output": "transformer.layer.{}.attention.out_lin",
        "norm_after_attention": "transformer.layer.{}.sa_layer_norm",
        "up": "transformer.layer.{}.ffn.lin1",
        "down": "transformer.layer.{}.ffn.lin2",
        "norm_after_mlp": "transformer.layer.{}.output_layer_norm",
    }
    generator_names = {
        "dense": "vocab_transform",
        "norm": "vocab_layer_norm",
        "": "vocab_projector",
    }
    classifier_names = {"dense": "pre_classifier", "out": "classifier"}
    tied = {"vocab_projector.weight": "embeddings.word_embeddings.weight"}

    @classmethod
    def unsupported(cls, config: Config) -> str | None:
        return config.differs_from(activation="gelu")

    def read_shape(self) -> Shape:
        config = self.config
        return Shape(
            vocabulary=config.size("vocab_size"),
            hidden=config.size("dim"),
            layers=config.size("n_layers"),
            heads=config.size("n_heads"),
            inner=config.size("hidden_dim"),
            positions=config.size("max_position_embeddings"),
            embedding=config.size("dim"),
            types=0,
            pad=config["pad_token_id"],
            eps=1e-12,  # It is in the model's code, and not in its config.
            dropout=DropoutRates(
                embedding=config.rate("dropout"),
                attention=config.rate("attention_dropout"),
                mlp_output=config.rate("dropout"),
            ),
        )

    def classifier_head(self, outputs: int) -> ClassifierHead:
        p = self.config.rate("seq_classif_dropout")
        return ClassifierHead(Dense(self.width, self.width), torch.relu, outputs, (0, p))
