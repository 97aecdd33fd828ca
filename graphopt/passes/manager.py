"""The pass manager: which passes run, in what order, and for how long."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from graphopt.errors import GraphoptError
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import typed_bodies
from graphopt.ir.model import Model
from graphopt.ir.node import Node, Value
from graphopt.passes import (
    algebra,
    attention,
    concat,
    control_flow,
    cse,
    dead_code,
    einsum,
    fold_constants,
    fold_shapes,
    layout,
    lists,
    pooling,
    products,
    rows,
    slices,
    tied_weights,
    weights,
)
from graphopt.passes.context import Context, Pass, TargetOption

REPEATED = (
    pooling.PASS,
    lists.PASS,
    concat.PASS,
    fold_shapes.PASS,
    fold_constants.PASS,
    control_flow.PASS,
    algebra.PASS,
    einsum.PASS,
    layout.PASS,
    slices.PASS,
    cse.PASS,
    dead_code.PASS,
    weights.PASS,
)
# These need a graph that is simple already, and leave more to simplify.
AROUND_PRODUCTS = (rows.PASS, attention.PASS, products.PASS)
FINAL = (*AROUND_PRODUCTS, tied_weights.PASS)
MAX_ROUNDS = 32


@dataclass(frozen=True)
class PassStep:
    """One run of a pass that changed something."""

    name: str
    seconds: float
    graph: Graph
    rewrites: Sequence[tuple[str, Node]] = ()
    results: Mapping[Node, Sequence[Value]] = field(default_factory=dict)


class PassManager:
    def __init__(
        self,
        model: Model,
        target: TargetOption,
        enabled: Collection[str],
        on_change: Callable[[PassStep], None],
        keep: Sequence[str] = (),
    ) -> None:
        self.context, self.graph = Context(model, target, keep), model.graph
        self.plain = model.graph  # once it is simplified, before its products are rewritten
        self._enabled, self._on_change = enabled, on_change
        self._settled_on: dict[str, Graph] = {}

    @property
    def model(self) -> Model:
        return replace(self.context.model, graph=self.graph)

    def simplify(self) -> None:
        self._settle()
        self.plain = self.graph
        for each in AROUND_PRODUCTS:
            self.run(each)
        self._settle()
        self.run(tied_weights.PASS)

    def _settle(self) -> None:
        for _ in range(MAX_ROUNDS):
            before = self.graph
            for each in REPEATED:
                if self.run(each):
                    self.run(pooling.PASS)
            if self.graph is before:
                break

    def run(self, each: Pass) -> bool:
        """Run a pass on every graph, if it is enabled; say whether it changed anything."""
        is_settled = self._settled_on.get(each.name) is self.graph
        return not is_settled and self._step(each, partial(self._everywhere, each))

    def run_on_whole(self, each: Pass) -> bool:
        """For a pass that sees to the nested graphs itself."""
        return self._step(each, lambda graph: each.run(graph, self.context))

    def _step(self, each: Pass, run: Callable[[Graph], Graph]) -> bool:
        if each.name not in self._enabled:
            return False
        start = time.perf_counter()
        self.context.begin(self.graph)
        try:
            result = run(self.graph)
        except GraphoptError:
            raise
        except Exception as error:
            error.add_note(f"The pass {each.name!r} failed; `--skip {each.name}` leaves it out.")
            raise
        if result is self.graph:
            self._settled_on[each.name] = result
            return False
        self.graph = result
        seconds = time.perf_counter() - start
        self._on_change(
            PassStep(each.name, seconds, result, self.context.log, self.context.results)
        )
        return True

    def _everywhere(self, each: Pass, graph: Graph) -> Graph:
        def visit(_: Node, node: Node) -> Sequence[Value] | None:
            if not node.bodies:
                return None
            typed = typed_bodies(node)
            bodies = {name: self._everywhere(each, body) for name, body in typed.items()}
            return None if bodies == typed else node.with_bodies(bodies, node.captured).outputs

        return each.run(graph.transform(visit) if graph.has_bodies else graph, self.context)
