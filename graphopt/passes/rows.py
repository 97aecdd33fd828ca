"""Moving a choice of rows up through the nodes that work row by row, so that they do less.

A classifier reads one token of its last layer. Through attention, that reaches the queries alone.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value, upstream
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.rows import ELEMENTWISE, MASK_SLOTS, PRODUCTS, Place, follow
from graphopt.ir.types import Shape, likely
from graphopt.passes.attention.sizes import are_tied
from graphopt.passes.context import Context, Pass
from graphopt.passes.reshape_targets import viewed
from graphopt.passes.rewriter import Rewriter, need
from graphopt.passes.selections import Axes, Selection, selection_by

_OLDEST_OPSET = 11  # with GatherElements, and a Slice's bounds as operands
_ORDERING = ("is_causal", "unidirectional", "left_window_size", "right_window_size")


def _shape(value: Value) -> Shape:
    return known(value.shape)


def _sources(result: Value, axes: Axes, selection: Selection) -> dict[int, Axes]:
    """The axes of each operand that has the rows. Raises NotKnown if the choice must stay below."""
    node, shape = result.node, _shape(result)
    rows, *batches = (follow(result, Place(axis, shape[axis]), _shape) for axis in axes)
    if node.kind in MASK_SLOTS:
        need(all(node.attribute(name, 0) in (0, -1) for name in _ORDERING))
    if node.kind == "Expand":
        sizes = known(node.operand(1).type.values)
        need(sc.ONE in (sizes[::-1][len(shape) - 1 - axes[0] :] or (sc.ONE,))[:1])
    need(rows)
    for axis, places in zip(axes, (rows, *batches), strict=True):
        for slot, place in places.items():
            own = _shape(node.operands[slot])
            need(place.step is sc.ONE and (node.kind not in ops.VIEWS or place.is_whole_axis(own)))
            may_stretch = selection.suits_stretched and (
                axis == axes[0] or node.kind not in MASK_SLOTS
            )
            need(may_stretch or are_tied(own[place.axis], shape[axis]))
    sources: dict[int, Axes] = {slot: (place.axis,) for slot, place in rows.items()}
    for batch, slot in ((batch, slot) for batch in batches for slot in rows):
        shared = axes[1] + len(_shape(node.operands[slot])) - len(shape)  # where its size is 1
        need(slot in batch or (shared >= 0 and node.kind not in (*ops.VIEWS, "Transpose")))
        sources[slot] += (batch[slot].axis if slot in batch else shared,)
    return sources


def _is_wide_mask(node: Node) -> bool:
    """One of queries by keys. Its few rows are made anew, so that nothing needs it in memory."""
    sizes = [likely(size) for size in node.out.shape or ()][-2:]
    if node.kind not in ELEMENTWISE or len(sizes) < 2 or sizes[0] is not sizes[1]:
        return False
    sources = upstream([node], lambda each: each.out.type.values is None)
    return all(each.kind not in PRODUCTS for each in sources)


class _Cone:
    """The nodes of whose results nothing but the selection's rows are read."""

    def __init__(
        self, selection: Selection, graph: Graph, order: Mapping[Node, int], kept: set[Node]
    ) -> None:
        self.selection, self._graph = selection, graph
        self.sources: dict[Node, dict[int, Axes]] = {}
        self._axes = {selection.source: selection.axes}
        self._reads = Counter([selection.source])
        pending = [-order[selection.source.node]]
        while pending:
            node = graph.nodes[-heapq.heappop(pending)]
            used = [value for value in node.outputs if graph.use_count(value)]
            is_own = self._is_own(node)
            if (
                node in self.sources
                or node in kept
                or node.is_leaf
                or not (is_own or _is_wide_mask(node))
            ):
                continue
            with suppress(NotKnown):
                for operand in self._enter(node, used):
                    heapq.heappush(pending, -order[operand.node])

    def _is_own(self, node: Node) -> bool:
        return all(self._reads[value] == self._graph.use_count(value) for value in node.outputs)

    def _enter(self, node: Node, used: list[Value]) -> list[Value]:
        (axes, *others) = (known(self._axes.get(value)) for value in used)
        need(
            all(other == axes for other in others) and (used == [node.out] or node.kind == "Split")
        )
        self.sources[node] = _sources(used[0], axes, self.selection)
        for slot, own in self.sources[node].items():
            operand = node.operands[slot]
            is_alike = self._axes.setdefault(operand, own) == own
            self._reads[operand] += is_alike and self._is_own(node)  # else its old self stays
        return [node.operands[slot] for slot in self.sources[node]]

    def rebuilt(self, rw: Rewriter) -> Value:
        """What the selection gives, from the same nodes on fewer rows."""
        made: dict[tuple[Value, Axes], Value] = {}

        def selected(value: Value, axes: Axes) -> Value:
            if (value, axes) not in made:
                made[value, axes] = self.selection.of(value, axes, rw)
            return made[value, axes]

        for node, sources in reversed(self.sources.items()):
            operands = [
                selected(value, sources[slot]) if slot in sources else value
                for slot, value in enumerate(node.operands)
            ]
            results = node.with_operands(operands).outputs
            if node.kind in ops.VIEWS:
                shape = list(_shape(node.out))
                for axis, own in zip(self._axes[node.out], sources[0], strict=True):
                    shape[axis] = _shape(operands[0])[own]
                results = (viewed(rw, operands[0], tuple(shape)),)
            for old, new in zip(node.outputs, results, strict=True):
                made[old, self._axes.get(old, ())] = new
        return self.selection.result(selected(self.selection.source, self.selection.axes), rw)


def _move_one(graph: Graph, context: Context) -> Graph:
    order = {node: number for number, node in enumerate(graph.nodes)}
    rw, kept = Rewriter(graph, context), context.untouchable(graph)

    def visit(old: Node, node: Node) -> tuple[str, Value]:
        need(node is old and old not in kept)  # else its cone has changed, and waits for a turn
        selection = selection_by(node)
        need(selection.source == node.operand(0) or graph.use_count(node.operand(0)) == 1)
        cone = _Cone(selection, graph, order, kept)
        need(any(each.kind in (*PRODUCTS, *MASK_SLOTS) for each in cone.sources))
        return "f(x)[rows] = f(x[rows]), if f works row by row", cone.rebuilt(rw)

    return rw.run(visit)


def _move_all(graph: Graph, context: Context) -> Graph:
    if context.model.opsets.get("", 1) < _OLDEST_OPSET:
        return graph
    while (moved := _move_one(graph, context)) is not graph:
        graph = moved
    return graph


PASS = Pass("rows", "move a Slice or Gather of rows up, above the products", _move_all)
