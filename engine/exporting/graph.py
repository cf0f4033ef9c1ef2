"""Writes an ONNX graph one operator at a time. A value is known by its name."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

OPSET, _IR_VERSION = 20, 9
RUNTIME = "com.microsoft"  # The domain of ONNX Runtime's own operators.
FLOAT, INT32, INT64, BOOL = (getattr(TensorProto, n) for n in ("FLOAT", "INT32", "INT64", "BOOL"))


class Graph:
    def __init__(self, prefix: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.prefix, self._numbers = prefix, count()

    def _name(self, kind: str) -> str:
        return f"{self.prefix}{kind}_{next(self._numbers)}"

    def constant(self, values: Any, name: str | None = None) -> str:
        """Python's floats become float32, and its integers int64."""
        array = np.asarray(values.detach() if isinstance(values, Tensor) else values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, name or self._name("constant")))
        return self.constants[-1].name

    def several(self, op: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """An input is a name, None to leave it out, or else the values of a constant."""
        names = [x if isinstance(x, str) else "" if x is None else self.constant(x) for x in inputs]
        while not names[-1]:  # ONNX Runtime's optimiser crashes on a blank at the end.
            names.pop()
        outputs = [self._name(op) for _ in range(count)]
        self.nodes.append(helper.make_node(op, names, outputs, outputs[0], **attributes))
        return outputs

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(op, 1, *inputs, **attributes)[0]

    def fused(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self(op, *inputs, domain=RUNTIME, **attributes)

    def shape(self, *sizes: int | str) -> str:
        """A size is a number, or the name of a vector of numbers."""
        return self("Concat", *(n if isinstance(n, str) else [n] for n in sizes), axis=0)

    def either(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        """Runs the operators of one of the two functions, which both give floats."""

        def branch(build: Callable[[], str]) -> onnx.GraphProto:
            outer, self.nodes = self.nodes, []
            result = helper.make_tensor_value_info(build(), FLOAT, None)
            inner, self.nodes = self.nodes, outer
            return helper.make_graph(inner, self._name("branch"), [], [result])

        return self("If", condition, then_branch=branch(then), else_branch=branch(otherwise))

    def model(self, inputs: list[str], logits: str, outputs: int) -> onnx.ModelProto:
        self.nodes.append(helper.make_node("Identity", [logits], ["logits"]))
        versions = [helper.make_opsetid("", OPSET), helper.make_opsetid(RUNTIME, 1)]
        graph = helper.make_graph(
            self.nodes,
            "classifier",
            [helper.make_tensor_value_info(name, INT64, ["texts", "tokens"]) for name in inputs],
            [helper.make_tensor_value_info("logits", FLOAT, ["texts", outputs])],
            self.constants,
        )
        return helper.make_model(graph, opset_imports=versions, ir_version=_IR_VERSION)
