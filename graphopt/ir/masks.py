"""What the masks of a block of attention make of scores that are all zero."""

from __future__ import annotations

import numpy as np

from graphopt.ir import operators as ops
from graphopt.ir.attention import AttentionBlock
from graphopt.ir.node import Node, Value, constant
from graphopt.ir.operators import NotKnown

_MASKING = ("Add", "Cast", "Max", "Sub", "Where")
_SCALING = ("Div", "Mul", "Tanh")
_MOST_SCALE = 1e3


def _only_scales(node: Node, inside: set[Node]) -> bool:
    """By a modest number. A score then stays of an ordinary size."""
    numbers = [value.item for value in node.operands if value.node not in inside]
    is_modest = all(each and 1 / _MOST_SCALE < abs(each) < _MOST_SCALE for each in numbers)
    is_dividend = node.kind != "Div" or node.operand(1).node not in inside
    return (
        node.kind in _SCALING
        and len(numbers) == len(node.operands) - 1
        and is_modest
        and is_dividend
    )


def masking_nodes(block: AttentionBlock) -> list[Node]:
    """The chain that ends in the scores. Raises NotKnown if there is a mask before a view."""
    inside, value, chain = set(block.nodes), block.scores, list[Node]()
    is_in_chain = True
    while (node := value.node) is not block.product:
        earlier = [operand for operand in node.operands if operand.node in inside]
        is_masking = node.kind in _MASKING and is_in_chain
        is_moving = node.kind in ops.VIEWS or node.kind == "Cast"
        if len(earlier) != 1 or not (is_masking or is_moving or _only_scales(node, inside)):
            raise NotKnown
        is_in_chain &= node.kind not in ops.VIEWS
        chain, value = [node, *chain] if is_in_chain else chain, earlier[0]
    return chain


def bias_of(block: AttentionBlock) -> Value:
    """It broadcasts to the scores."""
    inside, bias = set(block.nodes), None
    for node in masking_nodes(block):
        (scores,) = (value for value in node.operands if value.node in inside)
        bias = bias or constant(np.zeros((), scores.dtype.numpy))
        bias = node.with_operands([bias if v == scores else v for v in node.operands]).out
    return ops.known(bias)
