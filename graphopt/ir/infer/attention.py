"""Shape rules for the attention operators that the passes write."""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.ir.infer.registry import TYPE_RULES
from graphopt.ir.infer.schemas import infer_from_schema
from graphopt.ir.node import Node
from graphopt.ir.operators import NotKnown, dims
from graphopt.ir.types import Type


@TYPE_RULES.on("com.microsoft::MultiHeadAttention")
def _multi_head_attention(node: Node) -> Sequence[Type]:
    query, value, heads = dims(node), dims(node, 2), node.attribute("num_heads")
    if len(query) != 3 or len(value) not in (3, 4) or not isinstance(heads, int):
        raise NotKnown
    width = value[-1] * heads if len(value) == 4 else value[-1]
    return Type(node.operand(0).dtype, (*query[:2], width)), *infer_from_schema(node)[1:]
