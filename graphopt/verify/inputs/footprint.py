"""The memory that a run of a graph will take, worked out from its shapes before anything runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import typed_bodies
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, dims
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Shape

_ATTENTION = ("Attention", "GroupQueryAttention", "MultiHeadAttention")


def peak_bytes(graph: Graph, sizes: Mapping[Expr, int]) -> int:
    """Of the inputs and intermediates that exist at one time. A dim that is not given counts as 1.

    No element counts as less than a float32, in which onnxruntime's CPU provider computes.
    """

    @cache
    def elements(shape: Shape) -> int:
        with suppress(ZeroDivisionError):
            own = {dim: sizes.get(dim, 1) for size in shape for dim in size.free}
            return math.prod(max(sc.evaluate(size, own), 0) for size in shape)
        return 0

    def bytes_of(value: Value) -> int:
        width = max(value.dtype.size if value.dtype.is_plain else 0, FLOAT32.size)
        return 0 if value.tensor is not None else elements(value.shape or ()) * width

    live = peak = 0
    reads = Counter[Value]()
    for node in graph.nodes:
        live += sum(map(bytes_of, node.outputs))
        nested = max((peak_bytes(body, sizes) for body in typed_bodies(node).values()), default=0)
        peak = max(peak, live + nested + elements(_scores(node)) * FLOAT32.size)
        for operand in node.operands:
            reads[operand] += 1
            if operand.present and reads[operand] == graph.use_count(operand):
                live -= bytes_of(operand)
    return peak


def _scores(node: Node) -> Shape:
    """The shape of what an attention operator holds inside it."""
    if node.op.name in _ATTENTION:
        with suppress(NotKnown, ValueError):
            *lead, queries, _ = dims(node)
            heads = node.attribute("num_heads") or node.attribute("q_num_heads", 1)
            keys = dims(node, 1)[-2] if node.operand(1).type.rank in (3, 4) else queries
            return *lead, sc.const(heads if len(lead) == 1 else 1), queries, keys
    return (sc.ZERO,)
