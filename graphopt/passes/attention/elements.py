"""What can be proved of one element of a tensor, at a position that is given in symbols.

An integer or a bool is an expression, with a new symbol for whatever is not known. A float is the
span in which it lies.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import DType
from graphopt.ir.infer.registry import Table
from graphopt.ir.infer.values import ELEMENTWISE
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.scalar import Expr
from graphopt.ir.tensor import Array
from graphopt.ir.types import Shape, bounded
from graphopt.passes.rewriter import need


class Span(NamedTuple):
    low: float
    high: float

    def join(self, other: Span) -> Span:
        return Span(min(self.low, other.low), max(self.high, other.high))


ANYTHING = Span(-math.inf, math.inf)  # the one span that holds NaN too
NOUGHT = Span(0, 0)
Element = Expr | Span
Index = tuple[Expr, ...]

_MAX_DEPTH, _MAX_VISITS = 64, 2000
_MAX_SCANNED_ELEMENTS = 1 << 26
_WIDE_INTEGERS = (dtypes.INT32, dtypes.INT64)  # sizes and positions are taken to fit them
_ON_FLOATS: dict[str, Callable[..., float]] = {
    "Add": operator.add,
    "Max": max,
    "Min": min,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_RULES: Table[Callable[[Elements, Node, Index], Element]] = Table()


def span_of(element: Element) -> Span:
    if isinstance(element, Span):
        return element
    number = sc.where(element, 1, 0) if element.dtype is dtypes.BOOL else element
    return Span(number.lo, number.hi)


def _spread(function: Callable[..., float], spans: Sequence[Span]) -> Span:
    """For a function that is monotonic in each operand."""
    corners = list(itertools.starmap(function, itertools.product(*spans)))
    if ANYTHING in spans or any(map(math.isnan, corners)):
        return ANYTHING
    return Span(min(corners), max(corners))


class Elements:
    """`sizes` stand in for some of the model's dims."""

    def __init__(self, sizes: Mapping[Expr, Expr] | None = None) -> None:
        self.sized = sc.Rewrite(sizes or {})
        self._found: dict[tuple[Value, Index], Element] = {}
        self._serial, self._depth = itertools.count(), 0

    def shape(self, value: Value) -> Shape:
        return tuple(map(self.sized, known(value.shape)))

    def somewhere(self, size: Expr) -> Expr:
        return sc.position(f"p{next(self._serial)}", size)

    def anywhere(self, value: Value) -> Element:
        return self.at(value, tuple(map(self.somewhere, self.shape(value))))

    def at(self, value: Value, index: Index) -> Element:
        if (value, index) not in self._found:
            self._depth += 1
            try:
                need(self._depth < _MAX_DEPTH and len(self._found) < _MAX_VISITS)
                element = self._computed(value, index)
                need(isinstance(element, Span) or bounded(element) is element)
            except (NotKnown, ZeroDivisionError):
                element = self.within(ANYTHING, value.dtype)
            self._depth -= 1
            self._found[value, index] = element
        return self._found[value, index]

    def _computed(self, value: Value, index: Index) -> Element:
        need(value.dtype.is_plain and value.type.rank == len(index))
        if (tensor := value.tensor) is not None:
            need(0 < tensor.size <= _MAX_SCANNED_ELEMENTS)
            return self._in_table(tensor.array(), value.dtype, index)
        if value.type.values is not None and len(value.type.values) == 1:
            return self.sized(value.type.values[0])
        need(value.kind in _RULES)
        return _RULES[value.kind](self, value.node, index)

    def _in_table(self, array: Array, dtype: DType, index: Index) -> Element:
        """Tables of positions count up along an axis, and those of masks change by diagonal."""
        if dtype.is_integer and array.size in array.shape:
            first, steps = int(array.flat[0]), np.unique(np.diff(array.ravel().astype(np.int64)))
            if len(steps) == 1:
                return index[array.shape.index(array.size)] * int(steps[0]) + first
        if array.ndim > 1:
            (rows, columns), ahead = array.shape[-2:], index[-1] - index[-2]
            last, before = (max(-rows, min(k, columns)) for k in (ahead.hi, ahead.lo - 1))
            band = np.tri(rows, columns, last, bool) & ~np.tri(rows, columns, before, bool)
            array = array[..., band]
        need(array.size)
        low, high = (
            float(end) if dtype.is_float else int(end) for end in (array.min(), array.max())
        )
        return self.within(ANYTHING if math.isnan(low) else Span(low, high), dtype)

    def within(self, span: Span, dtype: DType) -> Element:
        """A number of that span, converted to the type."""
        name = f"u{next(self._serial)}"
        if dtype is dtypes.BOOL:
            is_open = span != NOUGHT and span.low <= 0 <= span.high
            return sc.symbol(name, dtype) if is_open else sc.const(span != NOUGHT, dtype)
        if dtype.is_integer:
            fits = dtype.limits[0] <= span.low and span.high <= dtype.limits[1]
            low, high = map(int, span if fits else dtype.limits)
            return sc.const(low) if low == high else sc.symbol(name, lo=low, hi=high)
        if not (dtype.is_float and dtype.is_plain):
            return ANYTHING
        # Both, since a provider may round, or may carry on in a wider type.
        return span.join(Span(*(sc.const(float(end), dtype).number for end in span)))

    def either(self, condition: Expr, a: Element, b: Element) -> Element:
        if condition.is_const:
            return a if condition.number else b
        if isinstance(a, Expr) and isinstance(b, Expr):
            return sc.where(condition, a, b)
        return span_of(a).join(span_of(b))

    def broadcast(self, node: Node, value: Value, index: Index) -> Element:
        """The element of an operand that the node takes for its own at that index."""
        own, whole = self.shape(value), self.shape(node.out)
        start = len(whole) - len(own)
        axes = zip(own, whole[start:], index[start:], strict=True)
        places = (
            i if size is full or size.lo > 1 else self.somewhere(size) for size, full, i in axes
        )
        return self.at(value, tuple(places))

    def gathered(self, element: Element, size: Expr) -> Expr:
        plain = isinstance(element, Expr) and sc.is_nonnegative(element)
        return _exact(element) if plain else self.somewhere(size)


def _exact(element: Element) -> Expr:
    if isinstance(element, Span):
        raise NotKnown
    return element


@_RULES.on(*ELEMENTWISE)
def _elementwise(of: Elements, node: Node, index: Index) -> Element:
    operands = [of.broadcast(node, value, index) for value in node.operands]
    dtype = node.operands[-1].dtype
    if node.kind == "Where":
        return of.either(_exact(operands[0]), operands[1], operands[2])
    if not dtype.is_float:
        need(dtype in _WIDE_INTEGERS or node.out.dtype is dtypes.BOOL)
        return ELEMENTWISE[node.kind](*map(_exact, operands))
    spans = list(map(span_of, operands))
    if node.kind in ops.COMPARISONS:
        sign = Span(*map(float, np.sign(_spread(operator.sub, spans))))
        return ELEMENTWISE[node.kind](of.within(sign, dtypes.INT64), sc.ZERO)
    need(len(spans) == (1 if node.kind == "Neg" else 2))
    return of.within(_spread(known(_ON_FLOATS.get(node.kind)), spans), dtype)


@_RULES.on("Cast")
def _cast(of: Elements, node: Node, index: Index) -> Element:
    element, dtype = of.at(node.operand(0), index), node.out.dtype
    if isinstance(element, Expr) and not element.is_const:
        if dtype is dtypes.BOOL:
            return sc.cast(element, dtype)
        if dtype in _WIDE_INTEGERS:
            return sc.where(element, 1, 0) if element.dtype is dtypes.BOOL else element
    return of.within(span_of(element), dtype)


@_RULES.on("Expand")
def _expand(of: Elements, node: Node, index: Index) -> Element:
    return of.broadcast(node, node.operand(0), index)


@_RULES.on(*ops.VIEWS, "Tile")
def _view(of: Elements, node: Node, index: Index) -> Element:
    """Followed exactly only if it adds and drops axes of 1."""
    source = node.operand(0)
    axes = [
        [axis for axis, size in enumerate(known(value.shape)) if size is not sc.ONE]
        for value in (source, node.out)
    ]
    before, after = of.shape(source), of.shape(node.out)
    if node.kind == "Tile" or [before[a] for a in axes[0]] != [after[a] for a in axes[1]]:
        return of.anywhere(source)
    moved = {old: index[new] for old, new in zip(*axes, strict=True)}
    return of.at(source, tuple(moved.get(axis, sc.ZERO) for axis in range(len(before))))


@_RULES.on("Transpose")
def _transpose(of: Elements, node: Node, index: Index) -> Element:
    order = ops.permutation(node)
    return of.at(node.operand(0), tuple(index[order.index(axis)] for axis in range(len(order))))


@_RULES.on("Slice")
def _slice(of: Elements, node: Node, index: Index) -> Element:
    try:
        runs = zip(ops.slice_runs(node), index, strict=True)
    except NotKnown:
        return of.anywhere(node.operand(0))
    return of.at(node.operand(0), tuple(of.sized(run.start) + i * run.step for run, i in runs))


@_RULES.on("Concat")
def _concat(of: Elements, node: Node, index: Index) -> Element:
    axis, pieces = ops.axis_of(node), list[tuple[Expr, Element]]()
    place = index[axis]
    for value in node.operands:
        if (size := of.shape(value)[axis]) is not sc.ZERO:
            pieces.append((place < size, of.at(value, (*index[:axis], place, *index[axis + 1 :]))))
        place -= size
    need(pieces)
    _, element = pieces.pop()
    for is_inside, earlier in reversed(pieces):
        element = of.either(is_inside, earlier, element)
    return element


@_RULES.on("Gather")
def _gather(of: Elements, node: Node, index: Index) -> Element:
    (table, places), axis = node.operands, ops.axis_of(node)
    end = axis + known(places.type.rank)
    place = of.gathered(of.at(places, index[axis:end]), of.shape(table)[axis])
    return of.at(table, (*index[:axis], place, *index[end:]))


@_RULES.on("GatherND")
def _gather_nd(of: Elements, node: Node, index: Index) -> Element:
    need(not node.attribute("batch_dims"))
    table, places = node.operands
    *outer, count = of.shape(places)
    found = (
        of.gathered(of.at(places, (*index[: len(outer)], sc.const(axis))), size)
        for axis, size in enumerate(of.shape(table)[: known(count.static)])
    )
    return of.at(table, (*found, *index[len(outer) :]))


@_RULES.on("GatherElements")
def _gather_elements(of: Elements, node: Node, index: Index) -> Element:
    return of.anywhere(node.operand(0))


@_RULES.on("ArgMax", "ArgMin")
def _position_of_extreme(of: Elements, node: Node, index: Index) -> Element:
    return of.somewhere(of.shape(node.operand(0))[ops.axis_of(node)])


@_RULES.on("Trilu")
def _trilu(of: Elements, node: Node, index: Index) -> Element:
    need(len(index) > 1)
    shift = _exact(of.anywhere(node.operand(1))) if node.operand(1).present else sc.ZERO
    ahead = index[-1] - index[-2] - shift
    is_kept = ahead >= 0 if node.attribute("upper", 1) else ahead <= 0
    return of.either(is_kept, of.at(node.operand(0), index), of.within(NOUGHT, node.out.dtype))


@_RULES.on("CumSum")
def _cumulative_sum(of: Elements, node: Node, index: Index) -> Element:
    """Hugging Face's masks count the jumps in the positions, to tell packed sequences apart."""
    need(span_of(of.anywhere(node.operand(0))) == NOUGHT)
    return of.within(NOUGHT, node.out.dtype)


@_RULES.on("Range")
def _range(of: Elements, node: Node, index: Index) -> Element:
    start, _, step = (_exact(of.anywhere(value)) for value in node.operands)
    return start + step * index[0]


@_RULES.on("ConstantOfShape")
def _constant_of_shape(of: Elements, node: Node, index: Index) -> Element:
    fill = node.attribute("value")
    number = 0 if fill is None else fill.array().item()
    need(not math.isnan(number))
    return of.within(Span(number, number), node.out.dtype)
