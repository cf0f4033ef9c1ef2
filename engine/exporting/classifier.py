"""A classifier of any family as an ONNX model, from `input_ids` and `attention_mask` to `logits`."""

from __future__ import annotations

import logging
import warnings
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError, first_line
from ..models.encoder import Encoder
from ..models.families.bilstm import BiLSTM
from ..models.heads import Activation, Classifier, ClassifierHead
from ..models.stock_backbone import StockClassifier
from . import bilstm
from .encoder import EncoderGraph, layer_norm
from .graph import OPSET, Graph

_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
_ACTIVATIONS: dict[Activation, str] = {torch.tanh: "Tanh", torch.relu: "Relu", F.gelu: "Gelu"}


def _logits(g: Graph, head: ClassifierHead, pooled: str) -> str:
    x = g("Gemm", pooled, head.dense.weight, head.dense.bias, transB=1)
    if head.activation is F.silu:
        x = g("Mul", x, g("Sigmoid", x))
    else:
        x = g(_ACTIVATIONS[head.activation], x)
    if isinstance(head.norm, nn.LayerNorm):
        x = layer_norm(g, x, head.norm)
    return g("Gemm", x, head.out.weight, head.out.bias, transB=1)


class _Logits(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        if self.stock.config.model_type == "xlnet":  # The exporter fails on its `1.0 - mask`.
            attention_mask = attention_mask.float()
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.stock(input_ids=input_ids, attention_mask=attention_mask, **types).logits


def traced(stock: Any, with_types: bool) -> onnx.ModelProto:
    """A classifier of `transformers`, as PyTorch's exporter finds it by following its code."""
    from onnxscript.optimizer import optimize

    ids, names = torch.arange(5, 23).view(2, -1), _INPUTS[: 2 + with_types]
    inputs = dict(zip(names, (ids, (ids > 0).long(), 0 * ids), strict=False))
    shapes = {name: {0: "texts", 1: "tokens"} for name in names}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Logits(stock).eval(),
                kwargs=inputs,
                output_names=["logits"],
                dynamic_shapes=shapes,
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"PyTorch can't export a {stock.config.model_type} model to ONNX: "
            f"{first_line(error.__cause__ or error)} Distil it into another model with --teacher."
        ) from None
    assert program is not None
    # By default, only small weights are transposed beforehand, and only those could be quantised.
    optimize(program.model, input_size_limit=2**24, output_size_limit=2**24)
    exported = program.model_proto
    for node in exported.graph.node:
        del node.metadata_props[:]  # These are stack traces, with the paths of this machine.
    return exported


def to_onnx(model: Classifier, max_length: int, with_types: bool) -> onnx.ModelProto:
    """`with_types` is whether a text may come with an aspect, whose tokens have another type."""
    if isinstance(model, StockClassifier):
        return traced(model.encoder.model, model.encoder.padding.last_type is not None)
    g, encoder, head = Graph(), model.encoder, model.head
    assert isinstance(head, ClassifierHead)
    if isinstance(encoder, Encoder):
        with_types = with_types and encoder.shape.types > 1
        pooled = EncoderGraph(g, encoder, max_length, with_types).pooled()
    else:
        assert isinstance(encoder, BiLSTM)
        with_types, pooled = False, bilstm.pooled(g, encoder)
    return g.model(_INPUTS[: 2 + with_types], _logits(g, head, pooled), len(head.out.weight))
