"""Constant pooling: one copy per (type, shape, bytes), across all graphs."""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import is_understood
from graphopt.passes.context import Context, Pass


def _pool(graph: Graph, context: Context) -> Graph:
    def visit(old: Node, new: Node) -> Sequence[Value] | None:
        if new.tensor is not None:
            pooled = context.pool.intern(new.out)
            if pooled.node is new:
                return None
            context.log.append(("equal constants are one", old))
            context.results[old] = [pooled]
            return [pooled]
        if not any(value.tensor is not None for value in new.captured) or not is_understood(new):
            return None
        bodies = {name: _with_constants(body, new.captured) for name, body in new.bodies.items()}
        return None if bodies == new.bodies else new.with_bodies(bodies, new.captured).outputs

    return graph.transform(visit)


def _with_constants(body: Graph, captured: Sequence[Value]) -> Graph:
    """A constant belongs to no graph, so a nested one uses it without capturing it."""
    pairs = zip(body.captures, captured, strict=True)
    return body.substitute({inner: outer for inner, outer in pairs if outer.tensor is not None})


PASS = Pass("pool-constants", "keep one copy of each constant, across nested graphs too", _pool)
