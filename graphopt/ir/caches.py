"""The keys and values that a decoder takes in, and gives back longer."""

from __future__ import annotations

import itertools

from graphopt.ir.graph import Graph
from graphopt.ir.node import Value
from graphopt.ir.operators import known
from graphopt.ir.types import Shape

LENGTH_AXIS = 2  # of [batch, heads, length, depth]


def caches(graph: Graph) -> list[tuple[Value, Value]]:
    """Each input and an output that may extend it."""

    def extends(new: Shape, old: Shape) -> bool:
        dims = old[LENGTH_AXIS].free
        return old[1::2] == new[1::2] and bool(dims) and dims < new[LENGTH_AXIS].free

    given, made = ([v for v in ends if v.type.rank == 4] for ends in (graph.inputs, graph.outputs))
    pairs = itertools.product(given, made)
    return [(old, new) for old, new in pairs if extends(known(new.shape), known(old.shape))]
