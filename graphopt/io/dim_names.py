"""Keeps onnxruntime from taking input dims of one name for equal.

It does not check that they are, yet it passes the name on to the values computed from them,
and lets one value reuse the buffer of another whose dims have the same names. A name that the
file declares for a value wins over the one that onnxruntime infers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import combinations, count

from graphopt.ir.model import Call, flattened
from graphopt.ir.node import Node, Value, upstream
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Shape, input_label, input_number, likely


def _dims(values: Iterable[Value]) -> list[Expr]:
    return [dim for value in values for dim in value.shape or () if not dim.is_const]


def broadcasts_dims(node: Node) -> bool:
    """Where dims of two names meet, onnxruntime is left with no name, and fuses less."""
    new = set(_dims(node.outputs)) - set(_dims(node.inputs))
    return any(dim.op == "broadcast" for dim in new)


class DimNames:
    """Names of their own for the dims that follow from inputs which share a name."""

    def __init__(self, inputs: Iterable[Value]) -> None:
        symbols = [dim for dim in _dims(inputs) if input_label(dim)]
        uses = Counter(map(input_label, symbols))
        self._ambiguous = {symbol for symbol in symbols if uses[input_label(symbol)] > 1}
        unused = (name for number in count() if (name := f"graphopt.{number}") not in uses)
        self._names = defaultdict[Expr, str](unused.__next__)
        # Of the values inside functions, by the shape that onnxruntime gives them.
        self._inner_shapes: dict[Shape, set[Shape]] = {}

    def of(self, value: Value) -> dict[Expr, str]:
        """One name stands for one formula, so that equal names are proof of equal sizes."""
        return {dim: self._names[dim] for dim in _dims([value]) if self._needs_name(dim)}

    def _needs_name(self, dim: Expr) -> bool:
        from_inputs = all(input_number(symbol) is not None for symbol in dim.free)
        return from_inputs and not self._ambiguous.isdisjoint(dim.free)

    def admit(self, call: Call, exposed: Collection[Value]) -> bool:
        """Whether a call may read these values under the model's own dim names.

        Nothing can be declared of the values inside a function. So it may not if one of those
        would then look like another whose size can differ.
        """
        symbols = {symbol for dim in _dims(exposed) for symbol in dim.free}
        if self._ambiguous.isdisjoint(symbols):
            return True
        inner = _values_inside(call)
        shapes = {value.shape for value in inner if value.shape and _is_named(value, symbols)}
        own = ((a, b) for a, b in combinations(shapes, 2) if _as_named(a) == _as_named(b))
        inner_dims = set(_dims(inner))
        if not all(_are_broadcast(a, b, inner_dims) for a, b in own):
            return False
        if any(self._inner_shapes.get(_as_named(shape), shapes) - shapes for shape in shapes):
            return False
        for shape in shapes:
            self._inner_shapes.setdefault(_as_named(shape), set()).add(shape)
        return True


def _values_inside(call: Call) -> list[Value]:
    results = flattened(call.function).apply(call.operands)
    outside = {value.node for value in call.operands}
    nodes = upstream([value.node for value in results], lambda node: node not in outside)
    return [value for node in nodes if node not in outside for value in node.outputs]


def _as_named(shape: Shape) -> Shape:
    return tuple(map(likely, shape))


def _is_named(value: Value, symbols: set[Expr]) -> bool:
    """Whether onnxruntime may know each of its dims, by number or by one of these inputs' names."""
    return all(dim.free <= symbols and likely(dim).op == "symbol" for dim in _dims([value]))


def _are_broadcast(a: Shape, b: Shape, dims: Collection[Expr]) -> bool:
    """Whether one function combines the two, just as the original's operators did."""
    differing = (x.free | y.free for x, y in zip(a, b, strict=True) if x != y)
    return all(any(both <= dim.free for dim in dims) for both in differing)
