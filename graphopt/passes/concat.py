"""Variadic Concat and its inverse, Split."""

from __future__ import annotations

from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import known
from graphopt.passes.context import Pass
from graphopt.passes.lists import MAX_LIST_LENGTH
from graphopt.passes.rewriter import Replacement, Rewriter, Rules, need

RULES = Rules()
rule = RULES.on


def _along(value: Value, kind: str, node: Node) -> bool:
    """Whether `value` comes from a `kind` on the axis of `node`, however each spells it."""
    if value.kind != kind:
        return False
    difference: int = value.node.attribute("axis", 0) - node.attribute("axis", 0)
    return difference == 0 or abs(difference) == value.type.rank


@rule("Concat", "Concat(x) = x")
@rule("Split", "Split(x) into one piece = x")
def _single(node: Node, rw: Rewriter) -> Replacement:
    need(len(node.operands if node.kind == "Concat" else node.outputs) == 1)
    return node.operand(0)


@rule("Concat", "Concat(a, empty, b) = Concat(a, b), if it is empty along the axis")
def _drop_empty(node: Node, rw: Rewriter) -> Replacement:
    axis = ops.axis_of(node)
    kept = [v for v in node.operands if not v.shape or v.shape[axis % len(v.shape)] is not sc.ZERO]
    need(len(kept) < len(node.operands))
    return rw.like(node, *kept) if kept else node.operand(0)


@rule("Concat", "Concat(Concat(a, b), c) = Concat(a, b, c), on one axis")
def _flatten(node: Node, rw: Rewriter) -> Replacement:
    flat: list[Value] = []
    for value in node.operands:
        # An inner result that others need is there anyway, and cheaper to copy in one piece.
        inner = _along(value, "Concat", node) and rw.uses(value) <= node.operands.count(value)
        flat += value.node.operands if inner and value.type.values is None else [value]
    need(tuple(flat) != node.operands and len(flat) <= MAX_LIST_LENGTH)
    return rw.like(node, *flat)


@rule("Concat", "Concat(a, *Split(x), b) = Concat(a, x, b)")
def _rejoin(node: Node, rw: Rewriter) -> Replacement:
    for start, value in enumerate(node.operands):
        end = start + value.node.output_count
        if _along(value, "Split", node) and node.operands[start:end] == value.node.outputs:
            return rw.like(
                node, *node.operands[:start], value.node.operand(0), *node.operands[end:]
            )
    return None


@rule("Split", "Split(Concat(a, b)) = a, b, if it cuts at the seams")
def _unjoin(node: Node, rw: Rewriter) -> Replacement:
    need(_along(node.operand(0), "Concat", node))
    parts, axis = node.operand(0).node.operands, ops.axis_of(node)
    need(ops.split_sizes(node) == tuple(known(part.shape)[axis] for part in parts))
    return parts


PASS = Pass("concat", "flatten Concats, drop empty operands, cancel against Split", RULES.run)
