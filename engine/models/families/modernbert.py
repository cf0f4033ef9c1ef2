"""ModernBERT, and with it Ettin and mmBERT.

It is pre-norm with no biases, and has rotary positions and a gated MLP. Most of its layers attend
only within a window, which is what lets it read 8,192 tokens.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

from ..config import Config
from ..heads import Activation, ClassifierHead, VocabularyHead
from ..layers import Dense
from ..padding_free import PaddingFree
from ..pooling import Pooling
from ..shape import Attention, DropoutRates, Shape

_HEAD_ACTIVATIONS: dict[str, Activation] = {"gelu": F.gelu, "silu": F.silu}


class _GeneratorHead(VocabularyHead):
    def __init__(self, dense: Dense, activation: Activation, shape: Shape) -> None:
        super().__init__(shape.vocabulary)
        self.dense, self.activation = dense, activation
        self.norm = nn.LayerNorm(shape.hidden, shape.eps, bias=False)

    def transform(self, states: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(states)).float())


class ModernBert(PaddingFree):
    architectures = {"modernbert": "ModernBert"}
    prefix = "model"
    base_modules = ("embeddings.", "layers.", "final_norm.")
    encoder_names = {
        "embeddings.words": "embeddings.tok_embeddings",
        "embeddings.norm": "embeddings.norm",
    }
    block_names = {
        "qkv": "layers.{}.attn.Wqkv",
        "attention_output": "layers.{}.attn.Wo",
        "norm_after_attention": "layers.{}.mlp_norm",
        "up": "layers.{}.mlp.Wi",
        "down": "layers.{}.mlp.Wo",
    }
    # Both heads begin with the same two layers, so a classifier starts from the pre-trained ones.
    generator_names = {"dense": "head.dense", "norm": "head.norm", "": "decoder"}
    classifier_names = {"dense": "head.dense", "norm": "head.norm", "out": "classifier"}
    tied = {"decoder.weight": "embeddings.tok_embeddings.weight"}

    @classmethod
    def unsupported(cls, config: Config) -> str | None:
        if config["classifier_activation"] not in _HEAD_ACTIVATIONS:
            return f"classifier_activation is {config['classifier_activation']}"
        if config["classifier_pooling"] not in ("cls", "mean"):
            return f"classifier_pooling is {config['classifier_pooling']}"
        if len(config["layer_types"]) != config.size("num_hidden_layers"):
            return "layer_types do not match its layers"
        kinds = {each.get("rope_type", "default") for each in config["rope_parameters"].values()}
        if kinds != {"default"}:
            return "rotary positions are scaled"
        return config.differs_from(
            hidden_activation="gelu",
            norm_bias=False,
            attention_bias=False,
            mlp_bias=False,
            decoder_bias=True,
        )

    def _attention(self, kind: str) -> Attention:
        base = float(self.config["rope_parameters"][kind]["rope_theta"])
        local = kind == "sliding_attention"
        return Attention(base, self.config.size("local_attention") // 2 if local else None)

    def read_shape(self) -> Shape:
        config = self.config
        return Shape(
            vocabulary=config.size("vocab_size"),
            hidden=config.size("hidden_size"),
            layers=config.size("num_hidden_layers"),
            heads=config.size("num_attention_heads"),
            inner=config.size("intermediate_size"),
            positions=config.size("max_position_embeddings"),
            embedding=config.size("hidden_size"),
            types=0,
            pad=config["pad_token_id"],
            eps=config["norm_eps"],
            dropout=DropoutRates(
                embedding=config.rate("embedding_dropout"),
                attention=config.rate("attention_dropout"),
                attention_output=config.rate("attention_dropout"),
                activation=config.rate("mlp_dropout"),
            ),
            position_table=False,
            attention=tuple(map(self._attention, config["layer_types"])),
            prenorm=True,
            gated=True,
            bias=False,
            pooling=Pooling((config["classifier_pooling"],)),
        )

    def stored_modules(self, part: str, module: str) -> tuple[str, ...]:
        if not module.endswith("norm_after_mlp"):
            return super().stored_modules(part, module)
        following = int(module.split(".")[1]) + 1
        return ("final_norm" if following == self.layers else f"layers.{following}.attn_norm",)

    def _first_layers(self) -> tuple[Dense, Activation]:
        dense = Dense(self.width, self.width, self.config["classifier_bias"])
        return dense, _HEAD_ACTIVATIONS[self.config["classifier_activation"]]

    def generator_head(self) -> VocabularyHead:
        return _GeneratorHead(*self._first_layers(), self.shape)

    def classifier_head(self, outputs: int) -> ClassifierHead:
        norm = nn.LayerNorm(self.width, self.shape.eps, bias=False)
        p = self.config.rate("classifier_dropout")
        return ClassifierHead(*self._first_layers(), outputs, (0, p), norm)
