"""Keeping a mask of queries by keys out of the CPU's memory.

onnxruntime's attention wants such a bias whole, and all layers share it. The CPU's kernels work it
out from its narrow parts as they go. So the kernel that makes it hands those parts on in its place,
while the functions' bodies go on making and taking the whole. Such kernels are `paired`: a library
registers all of them or none.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.kernel import Kernel, call_of, cut_out, stand_in, unread
from graphopt.io.lowering import graph_of
from graphopt.ir import operators as ops
from graphopt.ir.graph import Graph
from graphopt.ir.making import Maker
from graphopt.ir.model import Call, Device, flattened
from graphopt.ir.node import DeviceData, Node, Origin, Value, upstream
from graphopt.ir.operators import known
from graphopt.ir.rows import ELEMENTWISE
from graphopt.ir.types import Type, fresh_shape
from graphopt.partition.attention import is_one_nest
from graphopt.partition.groups import Grouping
from graphopt.partition.partitioner import Partitioner
from graphopt.partition.reasons import Reason

_LEAST_LENGTH = 1024  # a mask that is sure to be shorter stays in the cache
_MOST_STEPS = 12  # that each score may cost
_CHEAP = ELEMENTWISE | ops.VIEWS | {"ConstantOfShape", "Expand", "Pad", "Range", "Trilu"}


def _is_wide(value: Value) -> bool:
    sizes = (value.shape or ())[-2:]
    return len(sizes) == 2 and min(size.hi for size in sizes) >= _LEAST_LENGTH


def with_narrow_masks(graph: Graph, partitioner: Partitioner, make: Maker) -> Graph:
    """One mask at a time, since each changes the calls."""
    pairing = _Pairing(graph, partitioner, make)
    for mask in dict.fromkeys(
        v for n in graph.nodes if pairing.is_attention(n) for v in n.operands
    ):
        with suppress(Refusal):
            return with_narrow_masks(pairing.without(mask), partitioner, make)
    return graph


class _Pairing:
    def __init__(self, graph: Graph, partitioner: Partitioner, make: Maker) -> None:
        self._graph, self._partitioner, self._make = graph, partitioner, make

    def is_attention(self, node: Node) -> bool:
        if not isinstance(node, Call) or node.device is not Device.CPU:
            return False
        kernel = self._partitioner.kernels[node.op.name]
        return not kernel.is_paired and is_one_nest(kernel)

    def _makes_mask(self, node: Node) -> bool:
        is_shared = isinstance(node, Call) and node.device is Device.ALL and not node.calls_random
        is_free = not node.origin.matches(self._partitioner.keep)
        return (is_shared or node.kind in _CHEAP) and is_free and any(map(_is_wide, node.outputs))

    def without(self, mask: Value) -> Graph:
        """The graph in which the CPU does not make this operand of attention, or else a refusal."""
        is_mask = _is_wide(mask) and (mask.type.rank == 4 or not known(mask.shape)[-1].is_const)
        makers = list(upstream([mask.node], self._makes_mask)) if is_mask else []
        readers = list(dict.fromkeys(self._graph.users[mask]))
        if not makers or mask in self._graph.output_set or not all(map(self.is_attention, readers)):
            raise Refusal("it is no mask that attention alone reads")
        if (grouping := Grouping(self._graph)).between(makers):
            raise Refusal(Reason.CYCLE)
        results = grouping.results(makers)
        whole, operands = cut_out(makers, results, Device.CPU)
        inner = dict(zip(results, flattened(whole.body).apply(operands), strict=True))
        parts = _parts_of(inner[mask], outer := set(self._graph.nodes))
        own = [part for part in parts if part.node not in outer]
        given = [stand_in(v) if v == mask else inner[v] for v in results]
        function = graph_of(whole.body.inputs, [*whole.body.outputs, *map(stand_in, own)])
        origin = call_of(whole, makers, operands, results).origin
        maker = self._call(
            self._kernel(operands, [*given, *own], whole), function, operands, origin
        )
        maker.known_types = tuple(
            Type(v.dtype, fresh_shape(known(v.type.rank))) if v in (mask, *own) else v.type
            for v in (*results, *own)
        )
        handed = dict(zip((*results, *own), maker.outputs, strict=True))

        def visit(old: Node, node: Node) -> Sequence[Value] | None:
            if old in makers:
                return [handed.get(value, value) for value in old.outputs]
            if not isinstance(old, Call) or old not in readers:
                return None
            extra = [part for part in parts if part not in old.operands]
            taken = [*node.operands, *(handed.get(part, part) for part in extra)]
            return self._reader(old, {mask: inner[mask]}, extra, taken).outputs

        return self._graph.transform(visit)

    def _reader(
        self,
        old: Call,
        masks: Mapping[Value, Value],
        parts: Sequence[Value],
        taken: Sequence[Value],
    ) -> Call:
        """Its kernel reads the parts and not the mask, and its function the reverse."""
        operands = [unread(value) if value in masks else value for value in old.operands]
        results = old.with_operands([masks.get(value, value) for value in old.operands]).outputs
        kernel = self._kernel([*operands, *parts], results, self._partitioner.kernels[old.op.name])
        if not is_one_nest(kernel):
            raise Refusal(Reason.UNTILED_ATTENTION)
        function = graph_of([*old.function.inputs, *map(unread, parts)], old.function.outputs)
        call = self._call(kernel, function, taken, old.origin)
        call.known_types = old.types
        return call

    def _kernel(self, operands: Sequence[Value], results: Sequence[Value], whole: Kernel) -> Kernel:
        """One that takes just these operands, whether or not it reads them."""
        roots = [value.node for value in (*results, *(self._make("Shape", v) for v in operands))]
        ends = {value.node for value in operands}
        nodes = list(upstream(roots, lambda node: not node.is_leaf and node not in ends))
        kernel, taken = cut_out(nodes, results, Device.CPU)
        inputs = dict(zip(taken, kernel.body.inputs, strict=True))
        ordered = (inputs.get(v) or DeviceData(Type(v.dtype, v.shape)).out for v in operands)
        body = graph_of(ordered, kernel.body.outputs)
        return self._partitioner.planned(Kernel(body, kernel.likely, Device.CPU, replaces=whole))

    def _call(
        self, kernel: Kernel, function: Graph, operands: Sequence[Value], origin: Origin
    ) -> Call:
        self._partitioner.kernels[kernel.name] = kernel
        return Call(kernel.name, function, operands, origin)


def _parts_of(mask: Value, outer: Collection[Node]) -> list[Value]:
    """The narrow tensors that the mask is made of. What follows from sizes alone is not one."""

    def is_open(node: Node) -> bool:
        is_plain = node.kind in _CHEAP and node.out.type.values is None
        return not node.is_leaf and (node not in outer or is_plain)

    from_sizes = set[Node]()
    for node in upstream([mask.node], is_open):
        if all(v.node in from_sizes or _is_number(v) for v in node.operands):
            from_sizes.add(node)

    def is_step(node: Node) -> bool:
        return node in from_sizes or (is_open(node) and node not in outer and _is_wide(node.out))

    steps = list(upstream([mask.node], is_step))
    read = (v for node in steps for v in node.operands if v.present and v.node not in steps)
    parts = [v for v in dict.fromkeys(read) if v.tensor is None or not _is_number(v)]
    working = [node for node in steps if _is_wide(node.out)]
    is_cheap = all(node.kind in _CHEAP for node in working) and len(working) <= _MOST_STEPS
    if not is_cheap or any(map(_is_wide, parts)):
        raise Refusal("the mask is dear to work out, or has no narrow parts")
    return parts


def _is_number(value: Value) -> bool:
    return not value.present or value.item is not None or value.type.values is not None
