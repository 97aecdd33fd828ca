"""The keys and values that a decoder takes in, and gives back longer."""

from __future__ import annotations

import itertools

from graphopt.ir.graph import Graph
from graphopt.ir.node import Value
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr

LENGTH_AXIS = 2  # of [batch, heads, length, depth]


def caches(graph: Graph) -> dict[Value, Expr]:
    """Each input that an output extends, with the length of that output."""
    given = (value for value in graph.inputs if value.type.rank == 4)
    made = dict.fromkeys(known(value.shape) for value in graph.outputs if value.type.rank == 4)
    found = {}
    for value, new in itertools.product(given, made):
        old = known(value.shape)
        dims = old[LENGTH_AXIS].free
        if old[1::2] == new[1::2] and dims and dims < new[LENGTH_AXIS].free:
            found[value] = new[LENGTH_AXIS]
    return found
