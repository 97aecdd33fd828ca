"""When agreement on some inputs proves little."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphopt.ir import operators as ops
from graphopt.ir.graph import Graph
from graphopt.ir.node import Value
from graphopt.ir.tensor import Array
from graphopt.ir.types import input_number
from graphopt.verify.inputs.uses import Use
from graphopt.verify.judging.compare import as_float, is_float, tensors
from graphopt.verify.running.variants import inlined, on_data

_CHOOSING = ("ArgMax", "ArgMin", "TopK")
_PASSING_ON = ops.VIEWS | {"Cast", "Gather", "Slice", "Transpose"}


def has_nan(outputs: Sequence[Any]) -> bool:
    arrays = (array for _, array in tensors(list(outputs)) if is_float(array))
    return any(np.isnan(as_float(array)).any() for array in arrays)


def _is_label(value: Value) -> bool:
    """Whether it is a choice among classes, of which 0 is as good as any other."""
    while value.kind in _PASSING_ON:
        value = value.node.operand(0)
    is_classifier = value.node.op.domain == "ai.onnx.ml"
    return value.dtype.is_integer and (value.kind in _CHOOSING or is_classifier)


def _has_content(array: Array) -> bool:
    if is_float(array):
        numbers = as_float(array)
        return bool((np.isfinite(numbers) & (numbers != 0)).any())
    return array.dtype.kind not in "biu" or bool(array.any())


class Triviality:
    """Finds the outputs on which almost any model would agree with this one."""

    def __init__(self, graph: Graph) -> None:
        graph = inlined(graph)
        self._names = [info.name for info in graph.shell.output]
        self._are_labels = list(map(_is_label, graph.outputs))
        # No input can make more of a placeholder, such as zeros in the shape of the batch.
        computed = on_data(graph)
        indices = range(len(graph.outputs))
        self._counted = [i for i in indices if graph.outputs[i].node in computed] or list(indices)

    def of_run(self, outputs: Sequence[Any]) -> dict[str, str]:
        """What each trivial output is, by its name."""
        found = {}
        for index in self._counted:
            arrays = [array for _, array in tensors(outputs[index]) if array.size]
            if not arrays:
                found[self._names[index]] = "is empty"
            elif not self._are_labels[index] and not any(map(_has_content, arrays)):
                found[self._names[index]] = "holds only zeros, infinities or NaN"
        return found


def blind_steering(graph: Graph, uses: Mapping[Value, Use]) -> str:
    """An integer input may be a length. A size can also be one that we merely cannot infer."""
    sizes = (dim for value in graph.outputs for dim in value.shape or ())
    unknown = any(input_number(symbol) is None for dim in sizes for symbol in dim.free)
    blind = any(v.dtype.is_integer and u.steers and not u.is_understood for v, u in uses.items())
    if unknown and blind:
        return "the outputs' sizes depend on the inputs' values, which were made up"
    return ""
