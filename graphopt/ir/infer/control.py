"""Types across the nested graphs of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from graphopt.ir import dtypes
from graphopt.ir import scalar as sc
from graphopt.ir.composites import NOTES, spelled_out
from graphopt.ir.graph import Graph
from graphopt.ir.infer.registry import TYPE_RULES
from graphopt.ir.infer.schemas import from_type_proto
from graphopt.ir.model import Call
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import is_understood
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Type, fresh_dim, join

_Place = tuple[int, int | None]  # a carried value, and one of its axes or else its rank


def typed_bodies(node: Node) -> dict[str, Graph]:
    """The node's graphs, on parameters that have all that is proved of their operands."""
    captured = [value.type for value in node.captured]
    typed = {}
    for name, body in node.bodies.items():
        if node.kind == "Loop":
            counter = Type(dtypes.INT64, (sc.ONE,) * declared_rank(body, 0))
            states = [Type(dtypes.BOOL), *(value.type for value in node.inputs[2:])]
            typed[name] = _settled(node, [counter], states, [], captured)
        elif node.kind == "Scan" and node.op.version > 8:
            count = len(node.inputs) - node.attribute("num_scan_inputs")
            axes = node.attribute("scan_input_axes") or (0,) * len(node.inputs)
            rows = [_row(v.type, axis) for v, axis in zip(node.inputs[count:], axes, strict=False)]
            typed[name] = _settled(node, [], [v.type for v in node.inputs[:count]], rows, captured)
        else:
            typed[name] = body.retyped([value.type for value in body.inputs], captured)
    return typed


def declared_rank(body: Graph, index: int) -> int:
    """onnxruntime gives a Loop's counter and condition the rank that its body declares, 0 or 1."""
    return min(len(body.shell.input[index].type.tensor_type.shape.dim), 1)


def _row(type: Type, axis: int) -> Type:
    if not type.shape:
        return Type(type.dtype)
    axis %= len(type.shape)
    return Type(type.dtype, type.shape[:axis] + type.shape[axis + 1 :])


def _settled(
    node: Node, before: list[Type], initial: list[Type], after: list[Type], captured: list[Type]
) -> Graph:
    """Assume that the carried values keep their shapes, and assume less until that is so."""
    body = node.bodies["body"]
    # Each try types the loops inside afresh. If those did not remember what varies, they would
    # start over too, and the time would double with every level.
    varying: set[_Place] = node.memo.setdefault("varying", set()) if body.has_bodies else set()
    while True:
        states = [_assumed(type, index, varying) for index, type in enumerate(initial)]
        typed = body.retyped([*before, *states, *after], captured)
        results = enumerate(zip(states, typed.outputs, strict=False))
        found = {(i, axis) for i, (state, value) in results for axis in _changed(state, value.type)}
        if found <= varying:
            return typed
        varying |= found


def _assumed(initial: Type, index: int, varying: set[_Place]) -> Type:
    if initial.shape is None or (index, None) in varying:
        return Type(initial.dtype, is_sequence=initial.is_sequence)
    sizes = enumerate(initial.shape)
    return Type(initial.dtype, tuple(fresh_dim() if (index, i) in varying else d for i, d in sizes))


def _changed(assumed: Type, found: Type) -> Sequence[int | None]:
    if assumed.shape is None or found.shape is None or assumed.rank != found.rank:
        return [None] if assumed.shape is not None else []
    return [axis for axis, size in enumerate(assumed.shape) if size is not found.shape[axis]]


def _outside(type: Type, operands: Iterable[Value]) -> Type:
    """`type` without the dims that mean something only within one run of a nested graph."""
    if type.shape is None:
        return Type(type.dtype, is_sequence=type.is_sequence)
    known = [d for value in operands for d in (*(value.shape or ()), *(value.type.values or ()))]
    outer = frozenset[Expr]().union(*(d.free for d in known))
    return Type(type.dtype, tuple(d if d.free <= outer else fresh_dim() for d in type.shape))


def with_typed_bodies(graph: Graph) -> Graph:
    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        if not node.bodies or not is_understood(node):
            return None
        bodies = {name: with_typed_bodies(body) for name, body in typed_bodies(node).items()}
        return node.with_bodies(bodies, node.captured).outputs

    return graph.transform(visit)


def result_types(body: Graph) -> list[Type]:
    declared = (from_type_proto(info.type, {}) for info in body.shell.output)
    return [
        value.type
        if value.dtype is not dtypes.UNKNOWN
        else Type(t.dtype, None, None, t.is_sequence)
        for value, t in zip(body.outputs, declared, strict=True)
    ]


@TYPE_RULES.on(*NOTES)
def _composite(node: Node) -> Type:
    return spelled_out(node)[-1].out.type


@TYPE_RULES.on("Call")
def _call(node: Node) -> Sequence[Type]:
    assert isinstance(node, Call)
    return [value.type for value in node.function.apply(node.operands)]


@TYPE_RULES.on("If")
def _if(node: Node) -> Sequence[Type]:
    first, second = map(result_types, typed_bodies(node).values())
    return [_outside(join(a, b), node.operands) for a, b in zip(first, second, strict=False)]


@TYPE_RULES.on("Loop", "Scan")
def _loop(node: Node) -> Sequence[Type]:
    body = typed_bodies(node)["body"]
    if node.kind == "Loop":
        carried, results = body.inputs[2:], result_types(body)[1:]
    else:
        carried, results = body.inputs[: -node.attribute("num_scan_inputs")], result_types(body)
    finals = [_outside(value.type, node.operands) for value in carried]
    # After no trips at all, a scan output has whatever shape onnxruntime makes up for it.
    return [*finals, *(Type(type.dtype) for type in results[len(carried) :])]
