"""Weights in panels, as the CPU's products read them, and the nodes that undo that.

A matrix of `depth` by `width` is stored as [panels, depth, PANEL], padded with zeros, in 16 bits if
that loses nothing. One layout serves every instruction set.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from graphopt.ir.graph import Graph
from graphopt.ir.model import UNPACKING, Model
from graphopt.ir.node import Node, Value, constant
from graphopt.ir.operators import known
from graphopt.ir.tensor import Array, Tensor

PANEL = 16
FIRST_OPSET = 10  # in which Slice takes its bounds as operands
_OPSET_WITH_BFLOAT16 = 13
_PROBED_ELEMENTS = 1 << 12


def _is_exact(values: Array, dtype: DType) -> bool:
    bits = values.view(np.uint32)
    if dtype is BFLOAT16:
        return not np.any(bits & 0xFFFF)
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(np.float16).astype(np.float32).view(np.uint32), bits)


def narrowest_type(tensor: Tensor, opset: int) -> DType:
    """Many float32 weights were 16-bit numbers before they were exported."""
    if tensor.dtype is not FLOAT32:
        return tensor.dtype
    candidates = [BFLOAT16, FLOAT16] if opset >= _OPSET_WITH_BFLOAT16 else [FLOAT16]
    for chunk in tensor.chunks():
        values = np.frombuffer(chunk, np.float32)
        candidates = [each for each in candidates if _is_exact(values[:_PROBED_ELEMENTS], each)]
        # Checking one type spares checking the other, unless the first fails further on.
        if not candidates or not _is_exact(values, candidates[0]):
            break
    else:
        return candidates[0]
    rest = (each for each in candidates[1:] if _is_exact(tensor.array(), each))
    return next(rest, FLOAT32)


def _converted(array: Array, dtype: DType) -> Array:
    """By their bits where bfloat16 takes part, which keeps those of a NaN."""
    if dtype is BFLOAT16 and array.dtype == np.float32:
        return (array.view(np.uint32) >> 16).astype(np.uint16).view(dtype.numpy)
    if dtype is FLOAT32 and array.dtype == BFLOAT16.numpy:
        return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.astype(dtype.numpy, copy=False)


@dataclass(frozen=True)
class Packed:
    """`panels` is the stored constant. The matrix has `width` columns, of this type."""

    panels: Value
    width: int
    dtype: DType

    @staticmethod
    def of(weight: Value, transposed: bool, opset: int) -> Packed:
        """The weight is [depth, width], or if `transposed`, [width, depth]."""
        tensor = known(weight.tensor)
        width, depth = tensor.shape if transposed else reversed(tensor.shape)
        count, stored = math.ceil(width / PANEL), narrowest_type(tensor, opset)

        def panels() -> Array:
            matrix = _converted(tensor.array(), stored).view(f"u{stored.size}")
            matrix = matrix.T if transposed else matrix
            if padding := count * PANEL - width:
                matrix = np.pad(matrix, [(0, 0), (0, padding)])
            cut = matrix.reshape(depth, count, PANEL).transpose(1, 0, 2)
            return np.ascontiguousarray(cut).view(stored.numpy)

        made = Tensor(stored, (count, depth, PANEL), panels)
        return Packed(constant(made, weight.name), width, tensor.dtype)

    def unpacking(self, transposed: bool, model: Model) -> list[Node]:
        """The nodes that give the matrix back. onnxruntime folds them, if it ever meets them."""
        count, depth, _ = known(self.panels.tensor).shape
        nodes: list[Node] = []

        def then(name: str, *numbers: Sequence[int], **attributes: Any) -> None:
            operands = [nodes[-1].out if nodes else self.panels]
            operands += [constant(np.array(each, np.int64)) for each in numbers]
            nodes.append(Node(model.operator(name), operands, attributes, origin=UNPACKING))

        then("Transpose", perm=(0, 2, 1) if transposed else (1, 0, 2))
        then("Reshape", [count * PANEL, depth] if transposed else [depth, count * PANEL])
        if self.width < count * PANEL:
            then("Slice", [0], [self.width], [0 if transposed else 1])
        if self.panels.dtype is not self.dtype:
            then("Cast", to=self.dtype.code)
        return nodes


def _undone(node: Node) -> Tensor | None:
    """The result of one of the nodes of an unpacking, which is computed when it is needed."""
    source = node.operand(0).tensor
    if source is None or (shape := node.out.type.static_shape) is None:
        return None
    if node.kind == "Slice" and (len(shape) != 2 or node.operand(1).ints != (0,)):
        return None
    dtype = node.out.dtype
    steps = {
        "Transpose": lambda: source.array().transpose(node.attribute("perm")),
        "Reshape": lambda: source.array().reshape(shape),
        "Slice": lambda: source.array()[: shape[0], : shape[-1]],
        "Cast": lambda: _converted(source.array(), dtype),
    }
    return Tensor(dtype, shape, steps[node.kind]) if node.kind in steps else None


def with_plain_weights(graph: Graph) -> Graph:
    """The graph of an optimised model as it was before its weights were packed."""
    made: dict[object, Value] = {}

    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        if node.origin.doc != UNPACKING.doc or (tensor := _undone(node)) is None:
            return None
        key = (node.kind, node.operand(0), node.attribute("perm"), tensor.shape)
        return [made.setdefault(key, constant(tensor, node.operand(0).name))]

    return graph.transform(visit)
