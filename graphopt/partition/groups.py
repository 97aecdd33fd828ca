"""Groups of nodes that can be contracted without making the graph cyclic."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from graphopt.fusion.decompose.primitives import Refusal
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.partition.reasons import Reason

_MAX_SEARCH = 1000
_SPACING = 1 << 20  # of the first depths, so that a merge seldom has to push a reader far


@dataclass(eq=False)
class Group:
    """Every group is deeper than the groups that it reads, which bounds the search for a cycle."""

    nodes: list[Node]
    depth: int


class Grouping:
    """At first each operator is a group of its own."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._order = {node: index for index, node in enumerate(graph.nodes) if not node.is_leaf}
        self.of = {node: Group([node], index * _SPACING) for node, index in self._order.items()}

    def all(self) -> list[Group]:
        """Each after those that it reads."""
        return sorted(dict.fromkeys(self.of.values()), key=lambda group: group.depth)

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._order.__getitem__)

    def _sources(self, group: Group) -> Iterator[Group]:
        found = (self.of.get(value.node) for node in group.nodes for value in node.operands)
        return (source for source in found if source is not None and source is not group)

    def _readers(self, group: Group) -> Iterator[Group]:
        values = (value for node in group.nodes for value in node.outputs)
        found = (self.of[node] for value in values for node in self.graph.users.get(value, ()))
        return (reader for reader in found if reader is not group)

    def results(self, nodes: Collection[Node]) -> list[Value]:
        """The values of these nodes that the rest of the graph needs."""
        inside, users = set(nodes), self.graph.users
        return [
            value
            for node in nodes
            for value in node.outputs
            if value in self.graph.output_set or not inside.issuperset(users.get(value, ()))
        ]

    def between(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes of other groups, through which one of these nodes' groups reaches another."""
        inside = {self.of[node] for node in nodes}
        shallowest = min(group.depth for group in inside)
        upstream, pending = dict[Group, None](), list(inside)
        while pending:
            for source in self._sources(pending.pop()):
                if source.depth > shallowest and source not in inside and source not in upstream:
                    upstream[source] = None
                    pending.append(source)
            if len(upstream) > _MAX_SEARCH:
                raise Refusal(Reason.CYCLE)
        reached = set(inside)
        for group in sorted(upstream, key=lambda group: group.depth):
            if not reached.isdisjoint(self._sources(group)):
                reached.add(group)
        return [node for group in upstream if group in reached for node in group.nodes]

    def merge(self, nodes: Collection[Node]) -> Group:
        """Of whole groups, with nothing between them."""
        merged = Group(self.in_order(nodes), max(self.of[node].depth for node in nodes))
        self.of.update(dict.fromkeys(nodes, merged))
        pending = [merged]
        while pending:
            group = pending.pop()
            for reader in self._readers(group):
                if reader.depth <= group.depth:
                    reader.depth = group.depth + 1
                    pending.append(reader)
        return merged
