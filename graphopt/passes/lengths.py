"""The least length of an input that its convolutions accept, and which sizes then agree.

torch.export computes the length after the convolutions from the input's, by a formula of its own.
That equals the convolutions' own only for an input that is long enough for them.
"""

from __future__ import annotations

from contextlib import suppress

from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.operators import NotKnown
from graphopt.ir.scalar import Expr
from graphopt.ir.windows import windows

_LONGEST = 1 << 12  # any lesser bound is true too


def counted_from_least(graph: Graph) -> sc.Rewrite:
    """Sizes that this makes the same are equal on every run of the graph that succeeds."""
    least: dict[Expr, int] = {}
    for node in graph.nodes:
        with suppress(NotKnown, ZeroDivisionError):
            for room in [window.room for window in windows(node)] if node.kind == "Conv" else ():
                if len(room.free) == 1:
                    (dim,) = room.free
                    lengths = range(least.get(dim, 0), _LONGEST)
                    fitting = (n for n in lengths if sc.evaluate(room, {dim: n}) >= 0)
                    least[dim] = next(fitting, _LONGEST)
    return sc.Rewrite({dim: dim + length for dim, length in least.items()})
