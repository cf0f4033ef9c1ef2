"""What each of our weights is called in a Hugging Face checkpoint. QKV joins three of theirs."""

from __future__ import annotations

import re

from .shape import FAMILIES

_LAYER = {
    "qkv": "attention.self.query attention.self.key attention.self.value",
    "mix": "attention.output.dense",
    "mix_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "down_norm": "output.LayerNorm",
}
_ENCODER = {
    "embeddings.words": "embeddings.word_embeddings",
    "embeddings.positions": "embeddings.position_embeddings",
    "embeddings.types": "embeddings.token_type_embeddings",
    "embeddings.norm": "embeddings.LayerNorm",
    "project": "embeddings_project",
}
_DETECTION = {
    "dense": "discriminator_predictions.dense",
    "out": "discriminator_predictions.dense_prediction",
}
_CLASSIFIER = {"dense": "classifier.dense", "out": "classifier.out_proj"}
_HEADS = {
    "generator": {
        "electra": {
            "dense": "generator_predictions.dense",
            "norm": "generator_predictions.LayerNorm",
            "": "generator_lm_head",
        },
        "bert": {
            "dense": "cls.predictions.transform.dense",
            "norm": "cls.predictions.transform.LayerNorm",
            "": "cls.predictions",
        },
        "roberta": {"dense": "lm_head.dense", "norm": "lm_head.layer_norm", "": "lm_head"},
    },
    "detection": dict.fromkeys(FAMILIES, _DETECTION),
    "classifier": dict.fromkeys(FAMILIES, _CLASSIFIER)
    | {"bert": {"dense": "pooler.dense", "out": "classifier"}},
}
ARCHITECTURE = {"electra": "Electra", "bert": "Bert", "roberta": "Roberta"}
# Copies of tied weights, and buffers, which `transformers` makes again when it loads.
REDUNDANT = re.compile(
    r"decoder\.(weight|bias)$|generator_lm_head\.weight$|(position|token_type)_ids$"
)
TIED = {
    **dict.fromkeys(
        ("lm_head.decoder.weight", "cls.predictions.decoder.weight", "generator_lm_head.weight"),
        "embeddings.word_embeddings.weight",
    ),
    "lm_head.decoder.bias": "lm_head.bias",
    "cls.predictions.decoder.bias": "cls.predictions.bias",
}
IN_BASE_MODEL = re.compile(r"embeddings|encoder\.|pooler\.")


def their_names(family: str, part: str, ours: str) -> list[str]:
    """For a weight of the "encoder", or of the "generator", "detection" or "classifier" head."""
    module, _, leaf = ours.rpartition(".")
    if part != "encoder":
        return [f"{_HEADS[part][family][module]}.{leaf}"]
    if module in _ENCODER:
        return [f"{_ENCODER[module]}.{leaf}"]
    _, number, piece = module.split(".")
    return [f"encoder.layer.{number}.{name}.{leaf}" for name in _LAYER[piece].split()]


def plain_name(family: str, stored: str) -> str:
    """Without the family's prefix, and with LayerNorm's present names."""
    name = stored.removeprefix(f"{family}.")
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )
