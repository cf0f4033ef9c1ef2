"""ELECTRA, whose embeddings may be narrower than its layers. Models from scratch are of this kind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..family import Parts
from ..heads import ClassifierHead
from ..layers import Dense
from ..shape import Shape
from .bert import WORDS, Bert

DETECTION_PREFIX = "discriminator_"
DETECTION_NAMES = {
    "dense": "discriminator_predictions.dense",
    "out": "discriminator_predictions.dense_prediction",
}


class Electra(Bert):
    architectures = {"electra": "Electra"}
    prefix = "electra"
    base_output = "BaseModelOutputWithPastAndCrossAttentions"
    stores_detection_head = True
    encoder_names = {**Bert.encoder_names, "project": "embeddings_project"}
    generator_names = {
        "dense": "generator_predictions.dense",
        "norm": "generator_predictions.LayerNorm",
        "": "generator_lm_head",
    }
    classifier_names = {"dense": "classifier.dense", "out": "classifier.out_proj"}
    tied = {"generator_lm_head.weight": WORDS}

    def read_shape(self) -> Shape:
        return replace(super().read_shape(), embedding=self.config.size("embedding_size"))

    def classifier_head(self, outputs: int) -> ClassifierHead:
        p = self.classifier_dropout
        return ClassifierHead(Dense(self.width, self.width), F.gelu, outputs, (p, p))

    def task_of(self, parts: Parts, weights: Mapping[str, Tensor]) -> str | None:
        if f"{DETECTION_NAMES['dense']}.weight" in weights:
            return "ForPreTraining"
        return super().task_of(parts, weights)


def new_config(
    vocabulary: int, pad: int, embedding: int, layers: int, width: int
) -> dict[str, Any]:
    """The config of a model from scratch."""
    return {
        "model_type": "electra",
        "vocab_size": vocabulary,
        "pad_token_id": pad,
        "embedding_size": embedding,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": max(width // 64, 1),
        "intermediate_size": 4 * width,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
    }
