"""The precisions, and what may have one."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import is_understood
from graphopt.ir.quantisation import NarrowProducts

Precision = Literal["fp16", "bf16", "int8", "int4"]
# "bytes" is the quicker kind of int8: weights of 7 bits, which meet rows of 8 bits and not of 16.
Rung: TypeAlias = Precision | Literal["bytes"]
DEFAULT_BUDGETS = {"fp16": 5e-3, "bf16": 2e-2, "int8": 4e-2, "int4": 0.25}  # relative errors
# One position that is far off hardly shows in the norm of a long sequence.
DEFAULT_ROW_BUDGETS = {"int8": 6e-2}
KEPT_BY_USER = "--keep names it"
_SCAN_WITH_BATCH = 8  # an opset


@dataclass(frozen=True, eq=False)
class Candidate:
    """A weight or a node. It can have any of the `precisions`, the narrowest first.

    `limit` says why the one that was asked for is not among them.
    """

    name: str
    node: Node
    shape: tuple[int, ...]  # of its weight, if it has one
    precisions: Sequence[Rung]
    limit: str = ""


Assignment: TypeAlias = Mapping[Candidate, Rung]  # the others stay as they are


class Conversion(abc.ABC):
    """`ladder` has the precision that was asked for, and the wider ones to fall back on."""

    ladder: Sequence[Rung]
    candidates: Sequence[Candidate]

    @abc.abstractmethod
    def applied(self, chosen: Assignment) -> Graph: ...

    def simulated(self, chosen: Assignment) -> Graph:
        """What errs on any provider as the converted graph may on some."""
        return self.applied(chosen)

    def products(self, chosen: Assignment) -> NarrowProducts:
        """What the CPU's plan must know of the converted graph."""
        return NarrowProducts()


def precision_of(rung: Rung) -> Precision:
    return "int8" if rung == "bytes" else rung


def carried_count(node: Node) -> int | None:
    """How many states a Loop or a Scan carries from one trip to the next."""
    if node.kind == "Scan" and node.op.version > _SCAN_WITH_BATCH:
        return len(node.inputs) - int(node.attribute("num_scan_inputs"))
    return len(node.inputs[2:]) if node.kind == "Loop" else None


def everywhere(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """`rewrite` sees each graph as it was, and must keep the types of its results."""
    graph = rewrite(graph)

    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        if not node.bodies or not is_understood(node):
            return None
        bodies = {name: everywhere(body, rewrite) for name, body in node.bodies.items()}
        return node.with_bodies(bodies, node.captured).outputs

    return graph.transform(visit) if graph.has_bodies else graph
