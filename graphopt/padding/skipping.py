"""Handing the live rows to the CPU's kernels.

The functions' bodies stay as they are, and the one that finds the rows has an empty body. So a
session without these kernels does what it did, and no more.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphopt.fusion.decompose import DECOMPOSITIONS
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.decompose.skipping import LIVE_ROWS, Axes
from graphopt.fusion.kernel import Kernel
from graphopt.io.lowering import graph_of
from graphopt.ir.dtypes import BOOL
from graphopt.ir.graph import Graph
from graphopt.ir.making import Maker
from graphopt.ir.model import Call, Device, Opened, members
from graphopt.ir.node import DeviceData, Node, Value, constant, upstream
from graphopt.ir.operators import NotKnown
from graphopt.ir.rows import PRODUCTS
from graphopt.ir.types import Type, fresh_dim
from graphopt.padding.live_rows import live_rows_kernel
from graphopt.padding.liveness import Liveness, Whole
from graphopt.padding.readers import Rows, Tokens
from graphopt.partition.members import normalises
from graphopt.partition.partitioner import Partitioner
from graphopt.passes.attention.sizes import likely_shape

_OLDEST_OPSET = 11  # with Range


@dataclass(frozen=True)
class Padding:
    """What became of the rows of one batch of sequences: how many kernels skip the dead ones, or
    else why none does."""

    rows: str
    kernels: int = 0
    reason: str = ""


class _Candidate(NamedTuple):
    tokens: Tokens
    row_axes: Sequence[Axes]  # for each result


def _row_axes(rows: Rows, value: Value) -> Axes | None:
    """The axes of a result whose indices, the slowest first, number its rows."""
    shape, (batch, length) = likely_shape(value), rows.tokens
    if all(place.is_whole_axis(shape) for place in rows.places):
        return tuple(place.axis for place in rows.places)
    is_merged = rows.batch and (rows.batch.axis, rows.batch.step) == (rows.token.axis, length)
    return (rows.token.axis,) if is_merged and shape[rows.token.axis] is batch * length else None


class RowSkipping:
    """For all the graphs of a model. `findings` says what was skipped, and why not."""

    def __init__(self, partitioner: Partitioner, make: Maker) -> None:
        self._partitioner, self._make = partitioner, make
        self.findings: list[Padding] = []

    def run(self, graph: Graph) -> Graph:
        calls = [node for node in graph.nodes if isinstance(node, Call)]
        if self._make.opset < _OLDEST_OPSET or not any(map(self._multiplies, calls)):
            return graph
        opened = Opened(graph)
        liveness, finders = Liveness(opened.graph), dict[Tokens, Call]()
        candidates = {
            call: found
            for call in calls
            if self._is_worth_it(call) and (found := _candidate(call, opened, liveness))
        }
        wanted = [found.tokens for call, found in candidates.items() if self._multiplies(call)]
        for tokens in dict.fromkeys([*wanted, *(each.keys.tokens for each in liveness.attentions)]):
            try:
                if tokens in wanted:
                    finders[tokens] = self._finder(liveness, tokens, opened)
                else:
                    self.findings.append(_why_whole(liveness, tokens))
            except Refusal as refusal:
                self.findings.append(Padding(str(tokens), reason=str(refusal.reason)))
        earlier = set(upstream(list(finders.values()), lambda _: True))
        skipping = {c: f for c, f in candidates.items() if f.tokens in finders and c not in earlier}
        counts = Counter(found.tokens for found in skipping.values())
        self.findings += (Padding(str(tokens), count) for tokens, count in counts.items())

        def visit(old: Node, node: Node) -> Sequence[Value] | None:
            if not isinstance(node, Call) or old not in skipping:
                return None
            tokens, row_axes = skipping[old]
            return self._skipping(node, row_axes, finders[tokens].out).outputs

        return graph.transform(visit)

    def _multiplies(self, call: Call) -> bool:
        return call.device is Device.CPU and self._partitioner.kernels[call.op.name].has_products

    def _is_worth_it(self, call: Call) -> bool:
        return not call.calls_random and (self._multiplies(call) or normalises(call))

    def _register(self, kernel: Kernel) -> None:
        self._partitioner.kernels[kernel.name] = self._partitioner.planned(kernel)

    def _finder(self, liveness: Liveness, tokens: Tokens, opened: Opened) -> Call:
        try:
            kernel, operands = live_rows_kernel(
                liveness, tokens, _at_hand(opened, self._partitioner.kernels), self._make
            )
        except NotKnown:
            raise Refusal("the shape of a mask is not known") from None
        self._register(kernel)
        nothing = graph_of(kernel.body.inputs, [constant(np.zeros(0, bool))])
        finder = Call(kernel.name, nothing, operands)
        finder.known_types = (Type(BOOL, (fresh_dim(),)),)
        return finder

    def _skipping(self, call: Call, row_axes: Sequence[Axes], live: Value) -> Call:
        """One that all devices share goes inside a function for the CPU."""
        plain = self._partitioner.kernels[call.op.name]
        marks = DeviceData(Type(BOOL, (LIVE_ROWS,)), f"x{len(call.operands)}").out
        inputs, outputs = call.function.inputs, call.function.outputs
        if call.device is Device.ALL:
            outputs = Call(call.op.name, call.function, inputs, call.origin).outputs
        body = function = graph_of([*inputs, marks], outputs)
        if plain.is_paired:
            body = graph_of([*plain.body.inputs, marks], plain.body.outputs)
        kernel = Kernel(
            body,
            plain.likely,
            Device.CPU,
            plain.tuning,
            row_axes=row_axes,
            replaces=plain.replaces,
        )
        self._register(kernel)
        made = Call(kernel.name, function, [*call.operands, live], call.origin)
        made.known_types = call.types
        return made


def _after_products(nodes: Iterable[Node], through_sizes: bool) -> set[Node]:
    """The nodes, which come in order, that multiply matrices or follow one that does."""
    found = set[Node]()
    for node in (node for node in nodes if through_sizes or node.kind != "Shape"):
        own = members(node.function) if isinstance(node, Call) else [node]
        if any(n.kind in PRODUCTS for n in own) or any(v.node in found for v in node.operands):
            found.add(node)
    return found


def _at_hand(opened: Opened, kernels: Mapping[str, Kernel]) -> dict[Value, Value]:
    """The graph's own value for each that is in memory.

    A mask that was fused with a product's reader, or sized by one, comes too late. A paired kernel
    does not make its own. Each is computed again.
    """
    late = _after_products(dict.fromkeys(value.node for value in opened.inner), through_sizes=True)
    needing = _after_products(opened.graph.nodes, through_sizes=False)

    def is_at_hand(node: Node, inner: Value) -> bool:
        kernel = kernels[node.op.name] if isinstance(node, Call) else None
        if kernel and kernel.is_paired and not kernel.has_products:
            return False
        can_repeat = inner.kind in DECOMPOSITIONS or inner.type.values is not None
        return node not in late or inner.node in needing or not can_repeat

    return {inner: value for value, inner in opened.inner.items() if is_at_hand(value.node, inner)}


def _candidate(call: Call, opened: Opened, liveness: Liveness) -> _Candidate | None:
    results = [opened.inner[value] for value in call.outputs]
    rows = list(filter(None, map(liveness.rows_of, results)))
    axes = list(filter(None, map(_row_axes, rows, results))) if len(rows) == len(results) else []
    is_alike = len(axes) == len(results) and len({each.tokens for each in rows}) == 1
    return _Candidate(rows[0].tokens, axes) if is_alike else None


def _why_whole(liveness: Liveness, tokens: Tokens) -> Padding:
    """The first layer's rows are whole if any later one's are, and for the same cause."""
    for attention in liveness.attentions_to(tokens):
        if isinstance(need := liveness.needs.get(attention.queries), Whole):
            return Padding(str(tokens), reason=need.because)
    return Padding(str(tokens), reason="none of their products has a kernel")
