"""Types across the nested graphs of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from graphopt.ir import dtypes
from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.infer.registry import TYPE_RULES
from graphopt.ir.infer.schemas import from_type_proto
from graphopt.ir.model import Call
from graphopt.ir.node import Node, Value
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Type, fresh_dim, join


def typed_bodies(node: Node) -> dict[str, Graph]:
    """The node's graphs, on parameters that have all that is proved of their operands."""
    captured = [value.type for value in node.captured]
    typed = {}
    for name, body in node.bodies.items():
        if node.kind == "Loop" and len(body.inputs) == len(node.inputs):
            counter = Type(dtypes.INT64, (sc.ONE,) * declared_rank(body, 0))
            states = [Type(dtypes.BOOL), *(value.type for value in node.inputs[2:])]
            typed[name] = _settled(body, [counter], states, [], captured)
        elif node.kind == "Scan" and len(body.inputs) == len(node.inputs) and node.op.version > 8:
            count = len(node.inputs) - node.attribute("num_scan_inputs")
            axes = node.attribute("scan_input_axes") or (0,) * len(node.inputs)
            rows = [_row(v.type, axis) for v, axis in zip(node.inputs[count:], axes, strict=False)]
            typed[name] = _settled(body, [], [v.type for v in node.inputs[:count]], rows, captured)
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
    body: Graph, before: list[Type], initial: list[Type], after: list[Type], captured: list[Type]
) -> Graph:
    """Assume that the carried values keep their shapes, and assume less until that is so."""
    states = [Type(type.dtype, type.shape, is_sequence=type.is_sequence) for type in initial]
    varying: set[Expr] = set()
    while True:
        typed = body.retyped([*before, *states, *after], captured)
        results = zip(states, typed.outputs, strict=False)
        widened = [_widened(state, result.type, varying) for state, result in results]
        if widened == states[: len(widened)]:
            return typed
        states = widened + states[len(widened) :]


def _widened(assumed: Type, found: Type, varying: set[Expr]) -> Type:
    if assumed.shape is None or found.shape is None or assumed.rank != found.rank:
        return Type(assumed.dtype, is_sequence=assumed.is_sequence)
    pairs = zip(assumed.shape, found.shape, strict=True)
    shape = tuple(old if old is new or old in varying else fresh_dim() for old, new in pairs)
    varying.update(set(shape) - set(assumed.shape))
    return Type(assumed.dtype, shape)


def _outside(type: Type, operands: Iterable[Value]) -> Type:
    """`type` without the dims that mean something only within one run of a nested graph."""
    if type.shape is None:
        return Type(type.dtype, is_sequence=type.is_sequence)
    known = [d for value in operands for d in (*(value.shape or ()), *(value.type.values or ()))]
    outer = frozenset[Expr]().union(*(d.free for d in known))
    return Type(type.dtype, tuple(d if d.free <= outer else fresh_dim() for d in type.shape))


def _results(body: Graph) -> list[Type]:
    declared = (from_type_proto(info.type, {}) for info in body.shell.output)
    return [
        value.type
        if value.dtype is not dtypes.UNKNOWN
        else Type(t.dtype, None, None, t.is_sequence)
        for value, t in zip(body.outputs, declared, strict=True)
    ]


@TYPE_RULES.on("Call")
def _call(node: Node) -> Sequence[Type]:
    assert isinstance(node, Call)
    return [value.type for value in node.function.apply(node.operands)]


@TYPE_RULES.on("If")
def _if(node: Node) -> Sequence[Type]:
    first, second = map(_results, typed_bodies(node).values())
    return [_outside(join(a, b), node.operands) for a, b in zip(first, second, strict=False)]


@TYPE_RULES.on("Loop", "Scan")
def _loop(node: Node) -> Sequence[Type]:
    body = typed_bodies(node)["body"]
    if node.kind == "Loop":
        carried, results = body.inputs[2:], _results(body)[1:]
    else:
        carried, results = body.inputs[: -node.attribute("num_scan_inputs")], _results(body)
    finals = [_outside(value.type, node.operands) for value in carried]
    # After no trips at all, a scan output has whatever shape onnxruntime makes up for it.
    return [*finals, *(Type(type.dtype) for type in results[len(carried) :])]
