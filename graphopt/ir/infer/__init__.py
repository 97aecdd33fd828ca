"""Symbolic inference of types, shapes and the values of shape arithmetic."""

from __future__ import annotations

from graphopt.ir.infer import attention, control, shapes
from graphopt.ir.infer.registry import TYPE_RULES
from graphopt.ir.infer.schemas import infer_from_schema
from graphopt.ir.infer.values import with_values
from graphopt.ir.node import Node
from graphopt.ir.operators import NotKnown
from graphopt.ir.types import Type, bounded

__all__ = ["attention", "control", "infer", "shapes"]


def infer(node: Node) -> tuple[Type, ...]:
    """The types of a node whose operands have theirs."""
    try:
        found = TYPE_RULES.get(node.kind, infer_from_schema)(node)
    except (NotKnown, ZeroDivisionError):
        found = infer_from_schema(node)
    types = [found] if isinstance(found, Type) else list(found[: node.output_count])
    types += [Type()] * (node.output_count - len(types))
    return with_values(node, [_bounded(type) for type in types])


def _bounded(type: Type) -> Type:
    if type.shape is None:
        return type
    if any(dim.hi < 0 for dim in type.shape):  # the node fails whenever it runs
        return Type(type.dtype)
    return Type(type.dtype, tuple(map(bounded, type.shape)))
