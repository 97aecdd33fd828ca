"""Where two models part ways: the first inner tensor that differs, and that an output feels."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphopt.io.runtime import CPU, RuntimeFailure
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value, upstream
from graphopt.verify.judging.compare import Tolerance, difference
from graphopt.verify.judging.reference import Reference
from graphopt.verify.running.trials import Runnable

# Tensors are fetched some at a time, since all of them may not fit in memory.
_BATCH, _MAX_BATCHES = 128, 16
_FAINT = 100  # a difference this much below the tolerance is rounding, and carries no blame


@dataclass(frozen=True)
class Divergence:
    """`suspects` are the first model's nodes from the last tensors that were compared to `a`."""

    name: str
    a: Value
    b: Value
    detail: str
    suspects: Sequence[Node]


def _named(graph: Graph) -> dict[str, Value]:
    """A name that several values bear tells nothing."""
    bearers: dict[str, list[Value]] = {}
    for value in (*graph.users, *graph.outputs):
        bearers.setdefault(value.name, []).append(value)
    return {name: found[0] for name, found in bearers.items() if name and len(set(found)) == 1}


def _outputs(graph: Graph) -> dict[str, Value]:
    return {info.name: v for info, v in zip(graph.shell.output, graph.outputs, strict=True)}


def _counterparts(a: Graph, b: Graph) -> dict[Value, Value]:
    """Values pair up by name, and renamed ones by their place under like nodes that are paired."""
    ours, theirs, ends = _named(a), _named(b), _outputs(b)
    pairs = {value: theirs[name] for name, value in ours.items() if name in theirs}
    pairs |= {value: ends[name] for name, value in _outputs(a).items() if name in ends}
    for node in reversed(a.nodes):
        twin = next((pairs[value].node for value in node.outputs if value in pairs), None)
        if twin is not None and twin.op.name == node.op.name:
            for own, other in zip(node.operands, twin.operands, strict=False):
                if own.name not in theirs and other.name not in ours and own.name and other.name:
                    pairs.setdefault(own, other)
    return pairs


def first_divergence(
    reference: Reference, a: Runnable, b: Runnable, provider: str = CPU
) -> Divergence | None:
    """On the reference's feeds; None if it cannot be found. Nested graphs count as one node."""
    graph, trials, tolerance = a.model.graph, reference.trials, reference.tolerance
    feeds = reference.feeds or {}
    pairs = _counterparts(graph, b.model.graph)
    names = {value: name for name, value in _outputs(graph).items()}
    values = [
        value
        for node in graph.nodes
        for value in node.outputs
        if value in pairs and (value in names or (value.dtype.is_plain and not node.is_leaf))
    ]
    faint = Tolerance(tolerance.rtol / _FAINT, tolerance.atol and tolerance.atol / _FAINT)
    differences: dict[Value, str] = {}
    agreed: set[Value] = set()

    def found(value: Value, detail: str) -> Divergence:
        suspects = _unchecked_before(value, set(values))
        return Divergence(names.get(value, value.name), value, pairs[value], detail, suspects)

    def fails(batch: Sequence[Value]) -> bool:
        try:
            trials.tensors(b, [pairs[value] for value in batch], feeds, provider)
        except RuntimeFailure:
            return True
        return False

    def first_broken(batch: Sequence[Value]) -> Value:
        return batch[bisect.bisect(range(1, len(batch)), False, key=lambda n: fails(batch[:n]))]

    size = max(_BATCH, -(-len(values) // _MAX_BATCHES))
    for start in range(0, len(values), size):
        batch = values[start : start + size]
        try:
            wanted = trials.tensors(a, batch, feeds, provider)
        except RuntimeFailure:
            return None
        try:
            got = trials.tensors(b, [pairs[value] for value in batch], feeds, provider)
        except RuntimeFailure as error:
            return found(first_broken(batch), f"it cannot be computed: {error}")
        for value, one, want in zip(batch, got, wanted, strict=True):
            name = names.get(value, value.name)
            if difference(one, want, name, faint):
                differences[value] = difference(one, want, name, tolerance)
            else:
                agreed.add(value)
    felt = _felt(graph, differences, agreed)
    first = next((v for v, each in differences.items() if each and v in felt), None)
    return None if first is None else found(first, differences[first])


def _felt(graph: Graph, differences: Mapping[Value, str], agreed: set[Value]) -> set[Value]:
    """The values that reach a wrong output other than through one that agrees."""
    felt = {v for v in graph.outputs if differences.get(v)}
    for node in reversed(graph.nodes):
        if not felt.isdisjoint(node.outputs):
            felt.update(value for value in node.operands if value not in agreed)
    return felt


def _unchecked_before(value: Value, checked: set[Value]) -> list[Node]:
    def is_suspect(node: Node) -> bool:
        return node is value.node or checked.isdisjoint(node.outputs)

    return list(upstream([value.node], is_suspect))
