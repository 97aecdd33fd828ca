"""The values whose range no measurement shows, found from the graph alone.

A run on a short input does not show how large a count gets, and a run without a row of zeros does
not show that a divisor can be as small as its guard.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from graphopt.ir import operators as ops
from graphopt.ir.dtypes import BOOL, FLOAT16, FLOAT32
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, dims
from graphopt.ir.packing import stored_weight
from graphopt.ir.scalar import Expr
from graphopt.ir.tensor import Tensor
from graphopt.precision.choices import carried_count

MASK_SLOTS = {
    "Attention": 3,
    "com.microsoft::GroupQueryAttention": 10,
    "com.microsoft::MultiHeadAttention": 5,
}
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", *MASK_SLOTS})
_HIDING_MASKS = frozenset({"Clip", "Exp", "Min", "Sigmoid", "Softmax", "Tanh", *PRODUCTS})
_BOUNDED = frozenset(
    """Cos Erf GroupNormalization GRU HardSigmoid InstanceNormalization LayerNormalization
    LpNormalization LSTM MeanVarianceNormalization RMSNormalization Sigmoid Sign Sin Softmax
    Softsign Tanh""".split()
)
_COUNTING = frozenset("ArgMax ArgMin NonZero Range Shape Size".split())
_SUMS = ops.REDUCTIONS - {"ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin"}
_MOVING = ops.VIEWS | {"Cast", "Expand", "Transpose"}
_ELEMENTWISE = ops.UNARY | ops.BROADCASTING | {"Clip", "Concat", "Where"}
_GUARDING = ("Add", "Clip", "Max", "Sum", "Where")
_LARGEST_GUARD = 1e-2
_DIVISOR_DEPTH, _DIVIDEND_DEPTH = 8, 2  # nodes, within which a hand-made norm is recognised

Rule = Callable[[Node, set[Value]], bool]  # whether a node's results belong with these values


def peak(tensor: Tensor) -> float:
    sizes = np.abs(tensor.array())
    return float(sizes.max(where=sizes < np.inf, initial=0))


class Ranges:
    """`peaks` are the measured ones, of the integers that are cast to floats."""

    def __init__(self, graph: Graph, peaks: Mapping[Value, float]) -> None:
        self._peaks = peaks
        self._captured = {
            inner: outer
            for node in graph.operators()
            for body in node.bodies.values()
            for inner, outer in zip(body.captures, node.captured, strict=True)
        }
        self.masks = _spread(graph, _may_be_mask, set())
        self.unbounded = _spread(graph, self._is_unbounded, set())
        self.dividing = self._dividing(graph)

    def _is_unbounded(self, node: Node, found: set[Value]) -> bool:
        if node.is_leaf or node.out.dtype is BOOL:
            return False
        if _depends_on_size(node):
            return True
        if node.kind in _BOUNDED or _is_clipped(node):
            return False
        if is_integer_cast(node) and self._peaks.get(node.out, np.inf) > 1:
            return True  # it is no mask, and so may be a length or a count
        if node.kind in MASK_SLOTS:
            return node.operand(2) in found  # it averages the values
        if node.kind == "MatMul" and _averaged(node.operand(0)):
            return node.operand(1) in found
        if sums := self._normalising(node, found):
            return any(map(_depends_on_size, sums))
        if (divisor := _divisor(node)) and any(map(_is_guard, self._near(divisor))):
            return True
        return not found.isdisjoint(_data(node))

    def _near(self, value: Value, depth: int = _DIVISOR_DEPTH) -> set[Node]:
        """The last few nodes that compute a value, back to a product at most."""
        found, level = set[Node](), {value}
        for _ in range(depth + 1):
            nodes = {self._outermost(each).node for each in level} - found
            found |= nodes
            level = {v for node in nodes if node.kind not in PRODUCTS for v in _data(node)}
        return {node for node in found if node.tensor is None}

    def _outermost(self, value: Value) -> Value:
        while value in self._captured:
            value = self._captured[value]
        return value

    def _normalising(self, node: Node, unbounded: set[Value]) -> list[Node]:
        """If the node divides a value by a statistic of that value, the reductions for that."""
        for dividend, divisor in _quotients(node):
            if dividend in unbounded and divisor not in unbounded:
                continue
            sources = self._near(dividend, _DIVIDEND_DEPTH)
            between = self._near(divisor) - self._near(dividend)
            sums = [each for each in between if each.kind in ops.REDUCTIONS]
            if any(sources & self._near(each.operand(0), _DIVIDEND_DEPTH) for each in sums):
                return sums
        return []

    def _dividing(self, graph: Graph) -> set[Node]:
        """The nodes that have a pole at 0, and those that serve only to compute their divisors.

        In float16 a small divisor, or the squares in it, would become 0.
        """
        found, divisors = set[Node](), set[Value]()
        for node in graph.operators():
            if divisor := node.operand(0) if node.kind == "Log" else _divisor(node):
                found.add(node)
                divisors.add(self._outermost(divisor))
        for inner in graph.all_graphs():
            feeding = set[Node]()
            for node in reversed(inner.nodes):
                readers = [user for value in node.outputs for user in inner.users.get(value, ())]
                feeds_only = readers and feeding.issuperset(readers)
                if node.kind not in PRODUCTS and (feeds_only or node.out in divisors):
                    feeding.add(node)
            found |= feeding
        return found


def is_integer_cast(node: Node) -> bool:
    """From a type with more range than float16 has to spare."""
    source = node.operand(0).dtype
    is_wide = source.is_integer and source.bits > 8
    return node.kind in ("Cast", "CastLike") and is_wide and node.out.dtype is FLOAT32


def _data(node: Node) -> Sequence[Value]:
    """The operands whose magnitudes show in the results, unlike a shape's or an index's."""
    if node.kind in _ELEMENTWISE:
        return node.operands
    if node.kind == "ConstantOfShape":
        return ()
    if node.kind in ("Resize", "Upsample"):
        return node.operands[:1]
    return [*node.operands[:1], *(value for value in node.operands[1:] if value.dtype.is_float)]


def _may_be_mask(node: Node, found: set[Value]) -> bool:
    """Whether it may be as large as a huge constant, although the measured inputs hid nothing."""
    if node.out.dtype is not FLOAT32:
        return False
    if node.tensor is not None:
        return peak(node.tensor) > FLOAT16.largest
    return node.kind not in _HIDING_MASKS and not found.isdisjoint(node.operands)


def _depends_on_size(node: Node) -> bool:
    """Whether its results grow, or shrink, with a dim that the model leaves open."""
    with suppress(NotKnown):
        return node.kind in _COUNTING or any(size.static is None for size in _summed(node))
    return True


def _summed(node: Node) -> Iterator[Expr]:
    """The sizes that a node sums over."""
    if node.kind in _SUMS:
        yield from (dims(node)[axis] for axis in ops.reduced_axes(node))
    elif node.kind == "CumSum":
        yield dims(node)[ops.wrap(int(ops.known(node.operand(1).item)), len(dims(node)))]
    elif node.kind == "GlobalLpPool":
        yield from dims(node)[2:]
    elif node.kind.startswith("Scatter") and node.attribute("reduction") in (b"add", b"mul"):
        yield from dims(node, 1)
    elif node.kind == "Softmax":
        # The scores of attention are square, and so never have a row that is long enough.
        axes, rank = ops.softmax_axes(node), len(dims(node))
        if rank < 3 or axes != (rank - 1,) or dims(node)[-2].static is not None:
            yield from (dims(node)[axis] for axis in axes)
    elif node.kind in PRODUCTS and not any(value.tensor for value in node.operands[:2]):
        averaged = {size for value in node.operands for size in _averaged(value)}
        for sizes in _contracted(node):
            if averaged.isdisjoint(sizes) and all(size.static is None for size in sizes):
                yield sizes[0]


def _contracted(node: Node) -> Iterator[Sequence[Expr]]:
    """For each axis that a product sums over, its size in each operand that has it."""
    if node.kind == "Einsum":
        terms, kept = ops.einsum_labels(node)
        for label in {label for term in terms for label in term}.difference(kept):
            yield [
                dims(node, i)[term.index(label)] for i, term in enumerate(terms) if label in term
            ]
    elif node.kind == "Conv":
        yield from ([size] for size in dims(node, 1)[1:])
    elif node.kind in ("Gemm", "MatMul") and stored_weight(node.operand(1)).tensor is None:
        left, right = dims(node), dims(node, 1)
        depth = right[-1] if node.attribute("transB") else right[-2:][0]
        yield [left[0] if node.attribute("transA") else left[-1], depth]


def _unmoved(value: Value) -> Value:
    while value.kind in _MOVING:
        value = value.node.operand(0)
    return value


def _averaged(value: Value) -> list[Expr]:
    """The sizes of the axes along which it holds the weights of an average."""
    node = _unmoved(value).node
    if node.kind == "Where" and len(rest := [v for v in node.operands[1:] if v.item != 0]) == 1:
        return _averaged(rest[0])
    with suppress(NotKnown):
        if node.kind == "Softmax":
            return [dims(node)[axis] for axis in ops.softmax_axes(node)]
        total = _unmoved(node.operand(1)).node
        if (node.kind, total.kind) == ("Div", "ReduceSum") and total.operand(0) == node.operand(0):
            return list(_summed(total))
    return []


def _is_clipped(node: Node) -> bool:
    bounds = (node.attribute(name, node.operand(i).item) for i, name in ((1, "min"), (2, "max")))
    limit = FLOAT16.largest
    return node.kind == "Clip" and all(b is not None and abs(b) <= limit for b in bounds)


def _is_guard(node: Node) -> bool:
    """Whether it keeps a value from 0 by a small constant, which shows that 0 is expected."""
    if node.kind not in _GUARDING:
        return False
    sizes = [peak(v.tensor) for v in node.operands if v.tensor and v.dtype.is_float]
    return any(0 < size <= _LARGEST_GUARD for size in (*sizes, node.attribute("min", 0)))


def _divisor(node: Node) -> Value | None:
    """What the node divides by, unless that is a constant."""
    is_inverse = node.kind == "Pow" and (node.operand(1).item or 0) < 0
    if is_inverse or node.kind in ("Div", "Mod", "Reciprocal"):
        divisor = node.operand(node.kind in ("Div", "Mod"))
        return divisor if divisor.tensor is None and divisor.dtype.is_float else None
    return None


def _quotients(node: Node) -> Iterator[tuple[Value, Value]]:
    """The dividend and the divisor of `a / b`, or of `a * (1 / b)`."""
    if node.kind == "Div":
        yield node.operand(0), node.operand(1)
    elif node.kind == "Mul":
        for dividend, factor in (node.operands, node.operands[::-1]):
            inverse = _unmoved(factor).node
            is_inverse = inverse.kind != "Div" or inverse.operand(0).tensor is not None
            if is_inverse and (divisor := _divisor(inverse)):
                yield dividend, divisor


def _spread(graph: Graph, rule: Rule, found: set[Value]) -> set[Value]:
    """Adds the values that the rule picks, following them into nested graphs and out again."""
    for node in graph.nodes:
        for body in node.bodies.values():
            _spread_through(node, body, rule, found)
        if not node.bodies and rule(node, found):
            found.update(node.outputs)
    return found


def _spread_through(node: Node, body: Graph, rule: Rule, found: set[Value]) -> None:
    given = (
        *zip(body.inputs, node.inputs, strict=False),
        *zip(body.captures, node.captured, strict=True),
    )
    found.update(inner for inner, outer in given if outer in found)
    is_loop = node.kind == "Loop"
    found.update(body.inputs[:is_loop])  # the count of trips
    results = body.outputs[is_loop:]
    if count := carried_count(node):
        # A state may grow with every trip, unless the body bounds it whatever it was.
        states = body.inputs[2 * is_loop :][:count]
        trial = _spread(body, rule, found.union(states))
        found.update(old for old, new in zip(states, results, strict=False) if new in trial)
        found.update(v for v, old in zip(node.outputs, states, strict=False) if old in found)
    _spread(body, rule, found)
    found.update(v for v, inner in zip(node.outputs, results, strict=False) if inner in found)
