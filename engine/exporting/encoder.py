"""The padding-free families' encoder as ONNX operators.

States are [texts × tokens, hidden]. On three axes, ONNX Runtime would join each addition and norm
in its SkipLayerNormalization, which on a CPU takes several times as long as the two apart.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor, nn

from ..models.block import Block
from ..models.encoder import Encoder
from .graph import BOOL, FLOAT, INT32, Graph

_MASKED = -1e9  # What is added to the score of a key that must not be seen.


def layer_norm(g: Graph, x: str, norm: nn.LayerNorm) -> str:
    return g("LayerNormalization", x, norm.weight, norm.bias, epsilon=norm.eps)


class _Window:
    """Cuts each text into blocks of queries, each with the keys that are near it.

    So time and memory grow with a text's length, and not with its square.
    """

    def __init__(self, g: Graph, reach: int) -> None:
        tokens = g("Gather", g("Shape", "input_ids"), 1)
        block, span = g("Min", tokens, 2 * reach), g("Min", tokens, 4 * reach)
        starts = g("Unsqueeze", g("Range", 0, tokens, block), [1])
        places = g("Add", starts, g("Range", 0, block, 1))
        self.queries = g("Min", places, g("Sub", tokens, 1))  # [blocks, block]
        first = g("Clip", g("Sub", starts, reach), 0, g("Sub", tokens, span))
        self.keys = g("Add", first, g("Range", 0, span, 1))  # [blocks, span]
        apart = g("Sub", g("Unsqueeze", self.queries, [2]), g("Unsqueeze", self.keys, [1]))
        real = g("Gather", g("Cast", "attention_mask", to=BOOL), self.keys, axis=1)
        seen = g("And", g("LessOrEqual", g("Abs", apart), reach), g("Unsqueeze", real, [2]))
        shape = g.shape(-1, 1, g("Shape", apart, start=1))
        self.bias = g("Reshape", g("Where", seen, 0.0, _MASKED), shape)


class EncoderGraph:
    def __init__(self, g: Graph, encoder: Encoder, max_length: int, with_types: bool) -> None:
        self.g, self.encoder, self.shape, self.with_types = g, encoder, encoder.shape, with_types
        self.texts, self.tokens = (g("Shape", "input_ids", start=n, end=n + 1) for n in (0, 1))
        self.by_text = g.shape(self.texts, -1, self.shape.hidden)
        self.mask = g("Cast", "attention_mask", to=INT32)
        self.unpadded = g("Cast", g("ReduceMin", self.mask, keepdims=0), to=BOOL)
        kinds, size = self.shape.attention, self.shape.hidden // self.shape.heads
        self.windows = {w: _Window(g, w) for w in {each.window for each in kinds} if w is not None}
        self.angles = {}
        for base in sorted({each.rotary_base for each in kinds if each.rotary_base is not None}):
            angles = np.arange(max_length)[:, None] * base ** (-np.arange(0, size, 2) / size)
            self.angles[base] = g.constant(np.cos(angles)), g.constant(np.sin(angles))

    def _product(self, x: str, weight: Tensor, name: str, bias: Tensor | None = None) -> str:
        product = self.g("MatMul", x, self.g.constant(weight.T, name))
        return product if bias is None else self.g("Add", product, bias)

    def _embedded(self) -> str:
        g, tables, project = self.g, self.encoder.embeddings, self.encoder.project
        x = g("Gather", g.constant(tables.words.weight, "words"), "input_ids")
        if tables.positions is not None:
            rows = tables.positions.weight[tables.first_position :]
            x = g("Add", x, g("Slice", rows, [0], self.tokens))
        if tables.types is not None:
            types = tables.types.weight
            x = g("Add", x, g("Gather", types, "token_type_ids") if self.with_types else types[0])
        x = layer_norm(g, g("Flatten", x, axis=2), tables.norm)
        return x if project is None else self._product(x, project.weight, "project", project.bias)

    def _first_tokens(self, x: str) -> str:
        return self.g("Gather", self.g("Reshape", x, self.by_text), 0, axis=1)

    def _attend_in_window(self, window: _Window, qkv: list[str], bias: Any) -> str:
        g, blocks = self.g, []
        for x, rows in zip(qkv, (window.queries, window.keys, window.keys), strict=True):
            shape = g.shape(-1, g("Shape", rows, start=1), self.shape.hidden)
            blocks.append(g("Reshape", g("Gather", x, rows, axis=1), shape))
        heads = self.shape.heads
        attended = g.fused("MultiHeadAttention", *blocks, bias, None, window.bias, num_heads=heads)
        return g("Slice", g("Reshape", attended, self.by_text), [0], self.tokens, [1])

    def _attend(self, block: Block, queries: str, x: str) -> str:
        g, heads, attention = self.g, self.shape.heads, block.attention
        parts = zip((queries, x, x), block.qkv.weight.chunk(3), "qkv", strict=True)
        qkv = [
            g("Reshape", self._product(rows, weight, f"layers.{block.number}.{name}"), self.by_text)
            for rows, weight, name in parts
        ]
        bias = None if block.qkv.bias is None else g.constant(block.qkv.bias)
        if attention.rotary_base is not None:
            assert bias is None  # It would have to be added before the rotation.
            angles = self.angles[attention.rotary_base]
            qkv[:2] = (
                g.fused("RotaryEmbedding", y, [0], *angles, num_heads=heads) for y in qkv[:2]
            )
        if attention.window is not None:
            return self._attend_in_window(self.windows[attention.window], qkv, bias)
        # Only without a mask does ONNX Runtime use flash attention.
        return g.either(
            self.unpadded,
            lambda: g.fused("MultiHeadAttention", *qkv, bias, num_heads=heads),
            lambda: g.fused(
                "MultiHeadAttention",
                *qkv,
                bias,
                self.mask,
                num_heads=heads,
                mask_filter_value=_MASKED,
            ),
        )

    def _block(self, block: Block, x: str, residual: str, first_only: bool) -> tuple[str, str]:
        """As `Block.forward`. With `first_only`, it is finished for each text's first token alone."""
        g, name = self.g, f"layers.{block.number}"

        def add_and_norm(y: str, residual: str, part: str, norm: nn.LayerNorm) -> tuple[str, str]:
            dense = getattr(block, part)
            total = g("Add", self._product(y, dense.weight, f"{name}.{part}", dense.bias), residual)
            normed = layer_norm(g, total, norm)
            return normed, total if self.shape.prenorm else normed

        one_query = first_only and block.attention.window is None
        attended = self._attend(block, self._first_tokens(x) if one_query else x, x)
        if first_only:
            attended, residual = self._first_tokens(attended), self._first_tokens(residual)
        else:
            attended = g("Flatten", attended, axis=2)
        x, residual = add_and_norm(
            attended, residual, "attention_output", block.norm_after_attention
        )
        if self.shape.gated:
            first, second = block.up.weight.chunk(2)
            activated = g("Gelu", self._product(x, first, f"{name}.up"))
            activated = g("Mul", activated, self._product(x, second, f"{name}.gate"))
        else:
            up = self._product(x, block.up.weight, f"{name}.up")
            activated = g.fused("BiasGelu", up, block.up.bias)
        return add_and_norm(activated, residual, "down", block.norm_after_mlp)

    def pooled(self) -> str:
        """[texts, hidden], as the classifier's head reads it."""
        g, (mode,) = self.g, self.encoder.pooling.modes
        x = residual = self._embedded()
        for block in self.encoder.layers:
            last = block is self.encoder.layers[-1]
            x, residual = self._block(block, x, residual, first_only=last and mode == "cls")
        if mode == "cls":
            return x
        real = g("Unsqueeze", g("Cast", self.mask, to=FLOAT), [2])
        total = g("ReduceSum", g("Mul", g("Reshape", x, self.by_text), real), [1], keepdims=0)
        return g("Div", total, g("ReduceSum", real, [1], keepdims=0))
