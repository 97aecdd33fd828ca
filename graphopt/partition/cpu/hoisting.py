"""Unpacking a nested graph's weights in the main graph, for the sessions that inline functions.

onnxruntime never frees what it folds in a nested graph, and would fold a weight once for each
branch. So a function there takes its weight whole, from a call in the main graph. That call's
kernel gives a stand-in, which the nested kernel takes beside the packed weight and does not read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphopt.cpu.targets import can_be_paired
from graphopt.fusion.kernel import Kernel, stand_in, unread
from graphopt.io.lowering import graph_of
from graphopt.ir import operators as ops
from graphopt.ir.composites import UNPACK
from graphopt.ir.graph import Graph
from graphopt.ir.model import Call, Device
from graphopt.ir.node import DeviceData, Node, Value
from graphopt.ir.operators import known
from graphopt.ir.types import Type, fresh_shape
from graphopt.partition.partitioner import Partitioner

_LEAST_BYTES = 1 << 23  # of all such weights: each costs a call in every run


class _Weight(NamedTuple):
    panels: Value
    unpacking: str  # the kernel's name, which stands for how it is done


def with_unpacking_hoisted(graph: Graph, partitioner: Partitioner) -> Graph:
    hoisting = _Hoisting(partitioner)

    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        return hoisting.around(node, lambda weight: hoisting.whole[weight])

    hoisted = graph.transform(visit) if graph.has_bodies else graph
    sizes = (known(weight.panels.tensor).nbytes for weight in hoisting.whole)
    return hoisted if sum(sizes) >= _LEAST_BYTES else graph


class _Hoisting:
    def __init__(self, partitioner: Partitioner) -> None:
        self._partitioner = partitioner
        self.whole: dict[_Weight, Value] = {}  # in the main graph

    def around(self, node: Node, outer: Callable[[_Weight], Value]) -> Sequence[Value] | None:
        """A node whose graphs capture the whole weights that they need."""
        if not node.bodies or not ops.is_understood(node):
            return None
        rebuilt = {name: self._nested(body) for name, body in node.bodies.items()}
        if not (needed := list(dict.fromkeys(w for _, own in rebuilt.values() for w in own))):
            return None
        bodies = {}
        for name, (body, own) in rebuilt.items():
            captures = (own.get(w) or DeviceData(self.whole[w].type).out for w in needed)
            bodies[name] = replace(body, captures=(*body.captures, *captures))
        made = node.with_bodies(bodies, (*node.captured, *map(outer, needed)))
        made.known_types = node.types
        return made.outputs

    def _nested(self, body: Graph) -> tuple[Graph, dict[_Weight, Value]]:
        captures: dict[_Weight, Value] = {}

        def captured(weight: _Weight) -> Value:
            return captures.setdefault(weight, DeviceData(self.whole[weight].type).out)

        def visit(_: Node, node: Node) -> Sequence[Value] | None:
            if isinstance(node, Call):
                return self._reader(node, captured)
            return self.around(node, captured)

        return body.transform(visit), captures

    def _reader(self, call: Call, captured: Callable[[_Weight], Value]) -> Sequence[Value] | None:
        old, function = self._partitioner.kernels[call.op.name], call.function
        unpackings = [node for node in function.nodes if node.kind == UNPACK]
        if not unpackings or not can_be_paired(old):
            return None
        operands = dict(zip(function.inputs, call.operands, strict=True))
        wholes = [captured(self._hoisted(n, operands[n.operand(0)])) for n in unpackings]
        inputs = {node: DeviceData(node.out.type).out for node in unpackings}
        inner = function.transform(lambda node, _: [inputs[node]] if node in inputs else None)
        body = graph_of([*map(unread, inputs.values()), *old.body.inputs], old.body.outputs)
        kernel = Kernel(
            body, old.likely, Device.CPU, old.tuning, row_axes=old.row_axes, replaces=old
        )
        function = graph_of([*inputs.values(), *function.inputs], inner.outputs)
        made = Call(self._named(kernel), function, [*wholes, *call.operands], call.origin)
        made.known_types = call.types
        return made.outputs

    def _hoisted(self, unpacking: Node, panels: Value) -> _Weight:
        given = DeviceData(panels.type).out
        function = graph_of([given], unpacking.with_operands([given]).outputs)
        plain = Kernel(function, {}, Device.CPU)
        kernel = Kernel(
            graph_of([given], [stand_in(unpacking.out)]), {}, Device.CPU, replaces=plain
        )
        if (weight := _Weight(panels, self._named(kernel))) not in self.whole:
            call, whole = Call(kernel.name, function, [panels]), unpacking.out
            call.known_types = (Type(whole.dtype, fresh_shape(known(whole.type.rank))),)
            self.whole[weight] = call.out
        return weight

    def _named(self, kernel: Kernel) -> str:
        self._partitioner.kernels[kernel.name] = self._partitioner.planned(kernel)
        return kernel.name
