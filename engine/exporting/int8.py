"""Rewrites an ONNX model's matrix products and its word table in int8.

Each column of a weight has its own scale, and so has each token's input, which is found as the
model runs. ONNX Runtime's own dynamic quantisation has one scale for a whole batch. That is less
exact, and makes a text's scores depend on the texts beside it.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .graph import BOOL, FLOAT, RUNTIME, Graph

SWITCHES = "in_int8"  # The extra input of a model from `switchable`.
# A CPU without VNNI adds each two products in 16 bits, which larger weights would overflow.
_LARGEST_WEIGHT = 64
_LARGEST_INPUT, _ZERO = 127, np.uint8(128)


def _matrices(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    constants = model.graph.initializer
    return {
        each.name: each for each in constants if len(each.dims) == 2 and each.data_type == FLOAT
    }


def _weight_of(node: onnx.NodeProto) -> str | None:
    if node.op_type == "Gather" and not any(axis.i for axis in node.attribute):
        return str(node.input[0])
    return str(node.input[1]) if node.op_type == "MatMul" else None


def quantisable(model: onnx.ModelProto) -> list[str]:
    """The names of the weights that are multiplied by, and of the largest table of embeddings."""
    matrices = _matrices(model)
    used = [(n.op_type, name) for n in model.graph.node if (name := _weight_of(n)) in matrices]
    tables = [name for op, name in used if op == "Gather"]
    words = sorted(tables, key=lambda name: matrices[name].dims[0])[-1:]
    return list(dict.fromkeys([*words, *(name for op, name in used if op == "MatMul")]))


class _Rewriter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.g, self._model, self._matrices = Graph("int8_"), model, _matrices(model)
        self._weights: dict[tuple[str, int], tuple[str, str]] = {}
        self._inputs: dict[str, tuple[str, str]] = {}

    def _weight(self, name: str, axis: int, largest: int) -> tuple[str, str]:
        """Its integers, and the scale of each of its vectors along `axis`."""
        if (name, axis) not in self._weights:
            values = numpy_helper.to_array(self._matrices[name])
            scales = np.maximum(np.abs(values).max(axis, keepdims=True), 1e-20) / largest
            integers = self.g.constant(np.rint(values / scales).astype(np.int8))
            self._weights[name, axis] = integers, self.g.constant(scales if axis else scales[0])
        return self._weights[name, axis]

    def _input(self, x: str) -> tuple[str, str]:
        """Its integers, and each token's largest magnitude."""
        if x not in self._inputs:
            g = self.g
            size = g("Add", g("ReduceMax", g("Abs", x), [-1]), 1e-20)
            unit = g("Mul", x, g("Reciprocal", size))
            self._inputs[x] = g("QuantizeLinear", unit, 1 / _LARGEST_INPUT, _ZERO), size
        return self._inputs[x]

    def in_int8(self, node: onnx.NodeProto) -> str:
        g = self.g
        if node.op_type == "Gather":
            table, scales = self._weight(node.input[0], 1, _LARGEST_INPUT)
            rows = g("Cast", g("Gather", table, node.input[1]), to=FLOAT)
            return g("Mul", rows, g("Gather", scales, node.input[1]))
        (x, size), (weight, scales) = (
            self._input(node.input[0]),
            self._weight(node.input[1], 0, _LARGEST_WEIGHT),
        )
        product = g.fused("MatMulIntegerToFloat", x, weight, 1 / _LARGEST_INPUT, scales, _ZERO)
        return g("Mul", product, size)

    def model(self, *inputs: onnx.ValueInfoProto) -> onnx.ModelProto:
        """The new operators, with the constants that they still read."""
        old, nodes = self._model, self.g.nodes
        branches = [n for node in nodes for each in node.attribute for n in each.g.node]
        read = {name for node in (*nodes, *branches) for name in node.input}
        constants = [c for c in (*old.graph.initializer, *self.g.constants) if c.name in read]
        graph = helper.make_graph(
            nodes, old.graph.name, [*old.graph.input, *inputs], old.graph.output, constants
        )
        versions = {
            each.domain: each for each in (helper.make_opsetid(RUNTIME, 1), *old.opset_import)
        }
        return helper.make_model(graph, opset_imports=versions.values(), ir_version=old.ir_version)


def quantised(model: onnx.ModelProto, weights: Collection[str]) -> onnx.ModelProto:
    rewriter = _Rewriter(model)
    for node in model.graph.node:
        if _weight_of(node) in weights:
            node = helper.make_node("Identity", [rewriter.in_int8(node)], node.output)
        rewriter.g.nodes.append(node)
    return rewriter.model()


def switchable(model: onnx.ModelProto, weights: list[str]) -> onnx.ModelProto:
    """It has both forms of each weight. The input `SWITCHES` says for each which one counts."""
    rewriter = _Rewriter(model)
    g = rewriter.g
    for node in model.graph.node:
        if (weight := _weight_of(node)) in weights:
            switch = g("Gather", SWITCHES, weights.index(weight))
            forms = rewriter.in_int8(node), g(node.op_type, *node.input)
            node = helper.make_node("Where", [switch, *forms], node.output)
        g.nodes.append(node)
    return rewriter.model(helper.make_tensor_value_info(SWITCHES, BOOL, [len(weights)]))
