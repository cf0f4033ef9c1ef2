"""The Bi-LSTMs as ONNX operators."""

from __future__ import annotations

import torch
from torch import Tensor

from ..models.families.bilstm import LAYERS, WIDTH, BiLSTM
from .graph import BOOL, INT32, Graph

_GATES = [0, 3, 1, 2]  # PyTorch has input, forget, cell, output. ONNX has the output second.


def _both_directions(model: BiLSTM, name: str, layer: int) -> Tensor:
    each = [getattr(model.lstm, f"{name}_l{layer}{suffix}") for suffix in ("", "_reverse")]
    return torch.stack(each).unflatten(1, (4, WIDTH))[:, _GATES].flatten(1, 2)


def pooled(g: Graph, model: BiLSTM) -> str:
    """[texts, 2 × width], as `BiLSTM.pooled` gives it."""
    lengths = g("Cast", g("ReduceSum", "attention_mask", [1], keepdims=0), to=INT32)
    x = g("Gather", g.constant(model.words.weight, "words"), g("Transpose", "input_ids"))
    for layer in range(LAYERS):
        weights = [_both_directions(model, name, layer) for name in ("weight_ih", "weight_hh")]
        bias = torch.cat(
            [_both_directions(model, name, layer) for name in ("bias_ih", "bias_hh")], 1
        )
        options = {"direction": "bidirectional", "hidden_size": WIDTH}
        states, last = g.several("LSTM", 2, x, *weights, bias, lengths, **options)
        x = g(
            "Reshape", g("Transpose", states, perm=[0, 2, 1, 3]), [0, 0, -1]
        )  # [tokens, texts, ·]
    if not model.weighs_tokens:
        return g("Flatten", g("Transpose", last, perm=[1, 0, 2]))
    scores = g("ReduceSum", g("Mul", x, model.score.weight), [2])
    real = g("Unsqueeze", g("Cast", g("Transpose", "attention_mask"), to=BOOL), [2])
    shares = g("Softmax", g("Where", real, scores, -1e30), axis=0)
    return g("ReduceSum", g("Mul", x, shares), [0], keepdims=0)
