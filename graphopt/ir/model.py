"""A whole model: its graph, and all that ONNX stores beside it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Op
from graphopt.ir.operators import operator
from graphopt.ir.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Model:
    graph: Graph
    shell: onnx.ModelProto  # without its graph
    opsets: Mapping[str, int]
    defaults: Mapping[str, Tensor] = field(default_factory=dict)  # of inputs that may go unfed
    data_files: frozenset[Path] = frozenset()  # that hold the external weights

    def operator(self, name: str, domain: str = "") -> Op:
        return operator(name, domain, self.opsets.get(domain, 1))


class Call(Node):
    """A call of a local function, which a custom op of the same name can stand in for."""

    function: Graph
