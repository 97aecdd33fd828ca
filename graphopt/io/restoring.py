"""Importing an optimised model as it was before any device's layouts were chosen."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphopt.ir.composites import (
    CONV_BIAS,
    NOTES,
    RELAYOUT,
    UNPACK,
    operands_of_filters,
    with_own_bias,
)
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value, constant
from graphopt.ir.packing import converted
from graphopt.ir.quantisation import filters_of
from graphopt.ir.tensor import Tensor


def _undone(node: Node) -> Tensor | None:
    """The result of one of the nodes of an unpacking, which is computed when it is needed."""
    source = node.operand(0).tensor
    if source is None or (shape := node.out.type.static_shape) is None:
        return None
    if node.kind == "Slice" and (node.operand(1).ints != (0,) or node.operand(4).present):
        return None
    dtype = node.out.dtype
    steps = {
        "Transpose": lambda: source.array().transpose(node.attribute("perm")),
        "Reshape": lambda: source.array().reshape(shape),
        "Slice": lambda: source.array()[tuple(map(slice, shape))],
        "Cast": lambda: converted(source.array(), dtype),
    }
    return Tensor(dtype, shape, steps[node.kind]) if node.kind in steps else None


def _dequantised(filters: Value, operands: Sequence[Value]) -> Tensor | None:
    codes, scales, zeros = (value.tensor for value in operands)
    if codes is None or scales is None or zeros is None or not (shape := filters.type.static_shape):
        return None
    return filters_of(codes, scales, zeros, shape)


def _undoes_relayout(node: Node) -> bool:
    if node.origin.doc != NOTES[RELAYOUT] or {node.kind, node.operand(0).kind} != {"Transpose"}:
        return False
    first, second = (each.attribute("perm", ()) for each in (node.operand(0).node, node))
    return bool(first) and list(second) == np.argsort(first).tolist()


def _adds_bias(node: Node) -> bool:
    kinds = [node.kind, *(value.kind for value in node.operands)]
    is_marked = node.origin.doc == NOTES[CONV_BIAS] and kinds == ["Add", "Conv", "Reshape"]
    return is_marked and not node.operand(0).node.operand(2).present


def restored(graph: Graph) -> Graph:
    made: dict[object, Value] = {}

    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        if node.bodies:
            bodies = {name: body.transform(visit) for name, body in node.bodies.items()}
            return (
                None if bodies == node.bodies else node.with_bodies(bodies, node.captured).outputs
            )
        if _undoes_relayout(node):
            return node.operand(0).node.operands
        if _adds_bias(node):
            return with_own_bias(node.operand(0).node, node.operand(1).node.operand(0)).outputs
        if (operands := operands_of_filters(node.out)) and (
            made_of := _dequantised(node.out, operands)
        ):
            return [made.setdefault(operands, constant(made_of, operands[0].name))]
        if node.origin.doc != NOTES[UNPACK] or (tensor := _undone(node)) is None:
            return None
        key = (node.kind, node.operand(0), node.attribute("perm"), tensor.shape)
        return [made.setdefault(key, constant(tensor, node.operand(0).name))]

    return graph.transform(visit)
