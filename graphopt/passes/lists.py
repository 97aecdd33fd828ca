"""List mutation becomes known lists, and operators on known lists become variadic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir.node import Node, Value, tensor_list
from graphopt.ir.operators import known
from graphopt.passes.context import Pass
from graphopt.passes.rewriter import Replacement, Rewriter, Rules, need

RULES = Rules()
rule = RULES.on
MAX_LIST_LENGTH = 1024


def sole_int(value: Value) -> int:
    elements = known(value.ints)
    need(len(elements) == 1)
    return elements[0]


def _items(value: Value) -> list[Value]:
    need(value.kind == "TensorList")
    return list(value.node.operands)


def _position(operand: Value, length: int, last: int) -> int:
    """Out of range, it is left for onnxruntime to report."""
    position = sole_int(operand) if operand.present else last
    need(-length <= position <= last and last >= 0)
    return position + length if position < 0 else position


def _list(node: Node, items: Sequence[Value]) -> Value:
    need(len(items) <= MAX_LIST_LENGTH and (items or node.out.dtype is not dtypes.UNKNOWN))
    return tensor_list(items, node.out.dtype, node.origin)


@rule("SequenceEmpty", "SequenceEmpty() = []")
def _empty(node: Node, rw: Rewriter) -> Replacement:
    return _list(node, [])


@rule("SequenceInsert", "SequenceInsert([a, c], b, 1) = [a, b, c]")
def _insert(node: Node, rw: Rewriter) -> Replacement:
    items = _items(node.operand(0))
    items.insert(_position(node.operand(2), len(items), len(items)), node.operand(1))
    return _list(node, items)


@rule("SequenceErase", "SequenceErase([a, b, c], 1) = [a, c]")
def _erase(node: Node, rw: Rewriter) -> Replacement:
    items = _items(node.operand(0))
    del items[_position(node.operand(1), len(items), len(items) - 1)]
    return _list(node, items)


@rule("SequenceAt", "SequenceAt([a, b], 1) = b")
def _at(node: Node, rw: Rewriter) -> Replacement:
    items = _items(node.operand(0))
    return items[_position(node.operand(1), len(items), len(items) - 1)]


@rule("SequenceLength", "SequenceLength([a, b]) = 2")
def _length(node: Node, rw: Rewriter) -> Replacement:
    return rw.literal(len(_items(node.operand(0))))


@rule("SplitToSequence", "SplitToSequence(x) = [*Split(x)], if the pieces can be counted")
def _split(node: Node, rw: Rewriter) -> Replacement:
    axis, split = ops.axis_of(node), node.operand(1)
    if split.present and known(split.type.rank) == 1:
        sizes = list(known(split.ints))
    else:
        size = known(ops.dims(node)[axis].static)
        step = sole_int(split) if split.present else 1
        need(step > 0 and size <= step * MAX_LIST_LENGTH)
        sizes = [min(step, size - start) for start in range(0, size, step)]
    need(sizes)
    pieces = rw.split(node.operand(0), axis, sizes)
    if not node.attribute("keepdims", 1):
        need(
            not split.present
        )  # with `split`, the standard ignores keepdims and onnxruntime may not
        pieces = [rw.with_axes("Squeeze", piece, [axis]) for piece in pieces]
    return _list(node, pieces)


@dataclass(frozen=True)
class Variadic:
    """`build` gets the operands with each list spread out, and each list's length by position."""

    identity: str
    is_list: Callable[[int, Value], bool]
    build: Callable[[Node, Sequence[Value], dict[int, int], Rewriter], Replacement]


def _concat(node: Node, flat: Sequence[Value], lengths: dict[int, int], rw: Rewriter) -> Value:
    need(flat)
    axis = node.attribute("axis")
    return (
        rw.stack(flat, axis) if node.attribute("new_axis") else rw.make("Concat", *flat, axis=axis)
    )


def _map(node: Node, flat: Sequence[Value], lengths: dict[int, int], rw: Rewriter) -> Replacement:
    need(len(set(lengths.values())) == 1 and lengths[0] and ops.is_pure(node))
    need(rw.context.unrolling.covers(node, lengths[0]))
    rw.context.unrolling.spend(node, lengths[0])
    spread = iter(flat)
    columns = [
        [next(spread) for _ in range(lengths[0])]
        if index in lengths
        else [next(spread)] * lengths[0]
        for index in range(len(node.inputs))
    ]
    rows = [node.bodies["body"].apply(row, node.captured) for row in zip(*columns, strict=True)]
    return [tensor_list(items, items[0].dtype) for items in zip(*rows, strict=True)]


VARIADIC = {
    "ConcatFromSequence": Variadic(
        "ConcatFromSequence([a, b]) = Concat(a, b), or their stack", lambda i, _: i == 0, _concat
    ),
    "SequenceMap": Variadic(
        "SequenceMap(f, [a, b], [c, d]) = [f(a, c), f(b, d)]",
        lambda i, value: i == 0 or value.type.is_sequence or value.dtype is dtypes.UNKNOWN,
        _map,
    ),
}


def _spread(node: Node, rw: Rewriter) -> Replacement:
    form, flat, lengths = VARIADIC[node.kind], list[Value](), {}
    for index, operand in enumerate(node.inputs):
        if form.is_list(index, operand):
            lengths[index] = len(_items(operand))
        flat += _items(operand) if index in lengths else [operand]
    return form.build(node, flat, lengths, rw)


for _kind, _form in VARIADIC.items():
    rule(_kind, _form.identity)(_spread)

PASS = Pass("lists", "remove list mutation; make operators on known lists variadic", RULES.run)
