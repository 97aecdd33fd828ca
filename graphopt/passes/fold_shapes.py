"""Shape arithmetic: constants where it is known, and otherwise each value computed once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property, reduce
from itertools import groupby
from typing import Any

import numpy as np

from graphopt.ir import dtypes
from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.hashing import cse_key
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, dims, known
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Shape, Type
from graphopt.passes.context import Context, Pass
from graphopt.passes.lengths import counted_from_least
from graphopt.passes.reshape_targets import constant_target, inferred_axis, viewed
from graphopt.passes.rewriter import Replacement, Rewriter, need

_ARITHMETIC = frozenset({"Add", "Div", "Max", "Min", "Mod", "Mul", "Neg", "ReduceProd", "Sub"})
# Their operands and results are in memory whatever is fused, so asking for a shape is free.
_MATERIALISED = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger"})
_GIVEN, _STORED, _IN_A_FUSION = range(3)  # what it costs to ask a tensor for its shape


class _ShapeValues:
    """The shape values and the dims that the graph has so far, and the cheapest way to more."""

    def __init__(self, rw: Rewriter) -> None:
        self.rw = rw
        self.by_content: dict[Type, Value] = {}
        self._nodes: dict[Hashable, Node] = {}
        self._costs: dict[Value, int] = {}
        self._sources: dict[Expr, tuple[int, Value, int]] = {}  # (cost, tensor, axis) by dim
        for value in (*rw.graph.inputs, *rw.graph.captures):
            self.offer_dims(value, _GIVEN)

    def offer_dims(self, value: Value, cost: int) -> None:
        self._costs.setdefault(value, cost)
        for axis, size in enumerate(value.shape or ()):
            if not size.is_const and (size not in self._sources or cost < self._sources[size][0]):
                self._sources[size] = (cost, value, axis)

    def offer(self, node: Node) -> Node:
        """The first node like this one, so that rebuilding what is there changes nothing."""
        return self._nodes.setdefault(cse_key(node), node)

    def _make(self, op: str, *operands: Value, **attributes: Any) -> Value:
        made = self.offer(self.rw.node(op, *operands, **attributes)).out
        return self.by_content.get(made.type, made)

    def _known(self, items: Shape, rank: int) -> Value | None:
        return self.by_content.get(Type(dtypes.INT64, (sc.const(len(items)),)[:rank], items))

    def scalar(self, item: Expr) -> Value:
        _, tensor, axis = known(self._sources.get(item))
        return self._make("Gather", self._make("Shape", tensor), self.rw.literal(axis))

    def vector(self, items: Shape) -> Value:
        if (found := self._known(items, 1)) is not None:
            return found
        for home in map(self._home, items):
            if isinstance(home, Value) and home.shape == items:
                return self._make("Shape", home)
        pieces = []
        for tensor, run in groupby(items, self._home):
            pieces += self._pieces(tensor, tuple(run))
        made = pieces[0] if len(pieces) == 1 else self._make("Concat", *pieces, axis=0)
        return self.by_content.setdefault(made.type, made) if made.type.values == items else made

    def _home(self, item: Expr) -> Value | bool:
        """The tensor to read a dim from; otherwise whether it is a constant."""
        cost, tensor, _ = self._sources.get(item, (None, None, None))
        computed = cost != _GIVEN and self._known((item,), 1) is not None
        return item.is_const if tensor is None or computed else tensor

    def _pieces(self, home: Value | bool, run: Shape) -> list[Value]:
        if isinstance(home, Value):
            return [self._known(run, 1) or self._dims(home, [self._sources[d][2] for d in run])]
        if home:
            return [self.rw.literal([item.lo for item in run])]
        return [self._known((item,), 1) or self._raised(item) for item in run]

    def _raised(self, item: Expr) -> Value:
        return self.offer(
            self.rw.with_axes("Unsqueeze", known(self._known((item,), 0)), [0]).node
        ).out

    def _dims(self, tensor: Value, axes: Sequence[int]) -> Value:
        if list(axes) == list(range(known(tensor.type.rank))):
            return self._make("Shape", tensor)
        if self.rw.opset >= 15 and list(axes) == list(range(axes[0], axes[-1] + 1)):
            return self._make("Shape", tensor, start=axes[0], end=axes[-1] + 1)
        return self._make("Gather", self._make("Shape", tensor), self.rw.literal(axes))

    @cached_property
    def _counted(self) -> sc.Rewrite:
        return counted_from_least(self.rw.graph)

    def _as_a_dim(self, item: Expr) -> Expr:
        """The dim of some tensor that a quotient is sure to equal, or else the item as it is."""
        if item in self._sources or all(part.op != "floordiv" for part in sc.walk([item])):
            return item
        alike = (size for size in self._sources if size.free == item.free)
        return next((size for size in alike if self._counted(size) is self._counted(item)), item)

    def _is_sum_of_given(self, item: Expr) -> bool:
        """As the length of a cache is, whose Concat a kernel would rather not finish first."""
        if item.op != "sum" or sc.add_all(item.args) is not item:
            return False
        return all(part in self._sources and self._sources[part][0] == _GIVEN for part in item.args)

    def _summed(self, item: Expr, rank: int) -> Value:
        parts = (self.vector((part,)) if rank else self.scalar(part) for part in item.args)
        return reduce(lambda a, b: self.offer(self.rw.node("Add", a, b)).out, parts)

    def recomputed(self, node: Node) -> Value:
        type = node.out.type
        need(type.dtype is dtypes.INT64 and known(type.rank) <= 1)
        items = tuple(map(self._as_a_dim, known(type.values)))
        if items != type.values:
            return self.vector(items) if type.rank else self.scalar(items[0])
        if node.kind not in _ARITHMETIC and len(items) == 1 and self._is_sum_of_given(items[0]):
            return self._summed(items[0], known(type.rank))
        need(
            node.kind not in _ARITHMETIC
            or all(item.op == "symbol" or item.is_const for item in items)
        )
        if node.kind == "Shape":
            costs = [known(self._sources.get(item))[0] for item in items if not item.is_const]
            need(max(costs) < self._costs.get(node.operand(0), _IN_A_FUSION))
        return self.vector(items) if type.rank else self.scalar(items[0])


def _as_constant(value: Value, rw: Rewriter) -> Value:
    return rw.literal(np.reshape(known(value.ints), known(value.type.static_shape)), value.dtype)


def _simpler_reshape(node: Node, rw: Rewriter) -> Value:
    source, result = dims(node), known(node.out.shape)
    target = constant_target(source, result, inferred_axis(node))
    if target is None:
        return viewed(rw, node.operand(0), result)
    return rw.make("Reshape", node.operand(0), rw.literal(target))


def _simpler_expand(node: Node, shapes: _ShapeValues) -> Value:
    """A 1 stands for each size that the operand has already."""
    source, sizes = dims(node), known(node.operand(1).type.values)
    own = ((sc.ONE,) * len(sizes) + source)[len(source) :]
    needed = tuple(
        sc.ONE if sc.broadcast(a, b) is a else b for a, b in zip(own, sizes, strict=True)
    )
    need(all(size.is_const for size in needed))
    return shapes.rw.like(node, node.operand(0), shapes.vector(needed))


def _fold(graph: Graph, context: Context) -> Graph:
    rw = Rewriter(graph, context)
    shapes = _ShapeValues(rw)

    def simplified(node: Node) -> tuple[str, Replacement] | None:
        type = node.out.type
        if type.values is None:
            if node.kind not in ("Reshape", "Expand") or node.operand(1).tensor is not None:
                return None
            if node.kind == "Reshape":
                return "a computed target is a constant with 0 and -1", _simpler_reshape(node, rw)
            return "Expand(x, sizes that x has) = Expand(x, 1)", _simpler_expand(node, shapes)
        if all(value.ints is not None for value in node.outputs):
            return "a static size is a constant", [_as_constant(v, rw) for v in node.outputs]
        if node.output_count > 1:
            return None
        if type in shapes.by_content:
            return "a shape value is computed once", shapes.by_content[type]
        shapes.offer(node)
        return "a dim is read where it is cheapest", shapes.recomputed(node)

    def visit(old: Node, node: Node) -> tuple[str, Replacement] | None:
        try:
            found = simplified(node)
        except NotKnown:
            found = None
        results = node.outputs if found is None or not isinstance(found[1], Value) else [found[1]]
        for value in results:
            if value.type.values is not None and value.ints is None:
                shapes.by_content.setdefault(value.type, value)
            readers = graph.users.get(old.out, ())
            stored = node.kind in _MATERIALISED or any(n.kind in _MATERIALISED for n in readers)
            shapes.offer_dims(value, _STORED if stored else _IN_A_FUSION)
        return found

    return rw.run(visit)


PASS = Pass("fold-shapes", "evaluate shape arithmetic; compute what is left of it once", _fold)
