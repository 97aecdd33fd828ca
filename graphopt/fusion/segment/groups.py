"""Groups of nodes that can be contracted without making the graph cyclic."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value

_MAX_SEARCH = 1000


@dataclass(eq=False)
class Group:
    """Every group is deeper than the groups that it reads, which bounds the search for a cycle."""

    nodes: list[Node]
    depth: int


class Grouping:
    """Nodes are added in the graph's order."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.of: dict[Node, Group] = {}
        self._order = {node: index for index, node in enumerate(graph.nodes)}

    def add(self, node: Node) -> Group:
        group = self.of[node] = Group([node], 0)
        group.depth = max((source.depth + 1 for source in self.sources(group)), default=0)
        return group

    def all(self) -> list[Group]:
        """Each after those that it reads."""
        return sorted(dict.fromkeys(self.of.values()), key=lambda group: group.depth)

    def sources(self, group: Group) -> Iterator[Group]:
        found = (self.of.get(value.node) for node in group.nodes for value in node.operands)
        return (source for source in found if source is not None and source is not group)

    def _readers(self, group: Group) -> Iterator[Group]:
        values = (value for node in group.nodes for value in node.outputs)
        found = (self.of.get(node) for value in values for node in self.graph.users.get(value, ()))
        return (reader for reader in found if reader is not None and reader is not group)

    def together(self, a: Group, b: Group) -> list[Node]:
        return sorted(a.nodes + b.nodes, key=self._order.__getitem__)

    def outputs(self, nodes: list[Node]) -> list[Value]:
        """The values of these nodes that the rest of the graph needs."""
        inside, users = set(nodes), self.graph.users
        return [
            value
            for node in nodes
            for value in node.outputs
            if value in self.graph.output_set or not inside.issuperset(users.get(value, ()))
        ]

    def has_detour(self, a: Group, b: Group) -> bool:
        """Whether a path through some third group may lead from one to the other."""
        early, late = sorted((a, b), key=lambda group: group.depth)
        pending = [source for source in self.sources(late) if source is not early]
        seen: set[Group] = set()
        while pending:
            group = pending.pop()
            if group is early or len(seen) > _MAX_SEARCH:
                return True
            if group.depth > early.depth and group not in seen:
                seen.add(group)
                pending += self.sources(group)
        return False

    def merge(self, a: Group, b: Group) -> Group:
        merged = Group(self.together(a, b), max(a.depth, b.depth))
        self.of.update(dict.fromkeys(merged.nodes, merged))
        pending = [merged]
        while pending:
            group = pending.pop()
            for reader in self._readers(group):
                if reader.depth <= group.depth:
                    reader.depth = group.depth + 1
                    pending.append(reader)
        return merged
