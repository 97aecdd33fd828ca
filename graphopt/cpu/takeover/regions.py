"""Sets of nodes that become one of the CPU's functions each, and the graph that results."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from graphopt.cpu.takeover.members import is_shape_arithmetic
from graphopt.cpu.takeover.weights import Weights, screen, with_unpacking
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.kernel import Kernel, call_of, cut_out
from graphopt.fusion.segment.segmenter import Segmenter
from graphopt.ir.graph import Graph
from graphopt.ir.model import TURNING
from graphopt.ir.node import ABSENT, Node, Value
from graphopt.ir.packing import turned
from graphopt.ir.quantisation import multiplies_bytes


class Regions:
    """The images in `turned` pass from one function to the next with their channels last."""

    def __init__(self, graph: Graph, segmenter: Segmenter, weights: Weights) -> None:
        self.graph, self.segmenter, self.weights = graph, segmenter, weights
        self.turned: set[Value] = set()
        self.entering: set[tuple[Node, Value]] = set()  # images that are turned for one reader
        self.in_layout: set[Node] = set()  # the nodes that read or make those, in a kernel
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        self._region_of: dict[Node, Sequence[Node]] = {}

    def holds(self, node: Node) -> bool:
        return node in self._region_of

    def first(self, nodes: Collection[Node]) -> Node:
        return min(nodes, key=self._order.__getitem__)

    def add(self, region: Sequence[Node]) -> None:
        self._region_of.update(dict.fromkeys(region, region))

    def screen(self, node: Node) -> None:
        if self.holds(node):
            raise Refusal("it is in another kernel")
        screen(node, self.segmenter, self.weights.protected(self.graph))

    def _sources(self, node: Node) -> Iterator[Node]:
        """What must run before the node, or before the region that it is in."""
        region = self._region_of.get(node, [node])
        found = (value.node for each in region for value in each.operands if value.present)
        return (source for source in found if source not in region)

    def closed(self, nodes: Collection[Node]) -> list[Node]:
        """In order, with the shape arithmetic that leads from one of them to another."""
        inside, earliest = set(nodes), min(map(self._order.__getitem__, nodes))
        leads_back: dict[Node, bool] = {}

        def sources(node: Node) -> list[Node]:
            # A region may reach back beyond the node by which it was met.
            return [
                n
                for n in self._sources(node)
                if self._order[n] >= earliest or self._is_late(n, earliest)
            ]

        pending = [source for node in nodes for source in sources(node) if source not in inside]
        while pending:
            node = pending[-1]
            if unseen := [n for n in sources(node) if n not in inside and n not in leads_back]:
                pending += unseen
            else:
                leads_back[pending.pop()] = any(n in inside or leads_back[n] for n in sources(node))
        between = [node for node, is_between in leads_back.items() if is_between]
        if not all(is_shape_arithmetic(node) and not self.holds(node) for node in between):
            raise Refusal(
                "one node reaches another through one outside, so they would form a cycle"
            )
        return sorted({*inside, *between}, key=self._order.__getitem__)

    def _is_late(self, node: Node, earliest: int) -> bool:
        return self.holds(node) and self._order[self._region_of[node][-1]] >= earliest

    def results(self, region: Sequence[Node]) -> list[Value]:
        """The values that the rest of the graph needs."""
        inside, graph = set(region), self.graph
        values = (value for node in region for value in node.outputs)
        return [
            v
            for v in values
            if v in graph.output_set or not inside.issuperset(graph.users.get(v, ()))
        ]

    def _function(self, region: Sequence[Node]) -> tuple[list[Node], list[Value]]:
        """Its nodes, between those that undo the CPU's layouts, and its results."""
        nodes: list[Node] = []
        moved: dict[Value, Value] = {}
        model = self.weights.model
        for node in region:
            for value in node.operands:
                is_turned = value in self.turned or (node, value) in self.entering
                if is_turned and value not in moved:
                    nodes.append(turned(turned(value, model).out, model, back=True))
                    moved[value] = nodes[-1].out
            operands = [moved.get(value, value) for value in node.operands]
            before = self.weights.unpacking(node)
            if multiplies_bytes(node) and node.operand(1).node in region:
                before = {0: [node.operand(0).node]}  # each product of these rows repeats it
            nodes += with_unpacking(node, operands, before)
            moved.update(zip(node.outputs, nodes[-1].outputs, strict=True))
        for value in filter(self.turned.__contains__, self.results(region)):
            nodes.append(turned(moved[value], model))
            moved[value] = nodes[-1].out
        return nodes, [moved[value] for value in self.results(region)]

    def kernel(self, region: Sequence[Node]) -> Kernel:
        """Planned, or else refused."""
        return self.segmenter.estimate(*self._function(region)).kernel

    def rebuilt(self) -> Graph:
        if not self._region_of:
            return self.graph
        moved: dict[Value, Value] = {}

        def passed(operand: Value) -> Value:
            if operand.node.origin is TURNING:
                if (image := operand.node.operand(0)) in self.turned:
                    return moved[image].node.operand(0)
                return turned(moved.get(image, image), self.weights.model).out
            return moved.get(operand, operand)

        for node in self._in_order():
            if (region := self._region_of.get(node)) is not None:
                nodes, outputs = self._function(region)
                kernel, operands = cut_out(nodes, outputs)
                self.segmenter.kernels[kernel.name] = self.kernel(region)
                call = call_of(kernel, region, list(map(passed, operands)), outputs)
                for old, new in zip(self.results(region), call.outputs, strict=True):
                    moved[old] = self._turned_back(new, old) if old in self.turned else new
                for each in region:
                    self.segmenter.refusals.pop((each,), None)
            elif any(value in moved for value in node.operands):
                copy = node.with_operands([moved.get(v, v) for v in node.operands], equivalent=True)
                moved.update(zip(node.outputs, copy.outputs, strict=True))
        return replace(self.graph, outputs=tuple(moved.get(v, v) for v in self.graph.outputs))

    def _turned_back(self, image: Value, original: Value) -> Value:
        """For the readers outside the CPU's functions, if there are any."""
        node = turned(image, self.weights.model, back=True)
        node.origin = replace(TURNING, outputs=(original.name,))
        return node.out

    def _in_order(self) -> Iterator[Node]:
        """One node for each region, and each of the others, after all that they read."""
        seen = {ABSENT.node}
        stack = [(value.node, False) for value in reversed(self.graph.outputs)]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                yield node
            elif node not in seen:
                seen.update(self._region_of.get(node, [node]))
                stack += [(node, True), *((source, False) for source in self._sources(node))]
