"""Nodes that keep a few rows of a tensor, and the same choice made of other tensors."""

from __future__ import annotations

import abc
from contextlib import suppress
from dataclasses import dataclass

from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import INT64
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.scalar import Expr
from graphopt.passes.attention.elements import Elements
from graphopt.passes.attention.sizes import are_equal, is_unstretched, size_along
from graphopt.passes.reshape_targets import viewed
from graphopt.passes.rewriter import Rewriter, need

_MOST_GATHERED = 16  # of an axis whose size is not known, which more rows might exceed
Axes = tuple[int, ...]  # that of the rows, and then the batch's if each sample has its own row


@dataclass(frozen=True)
class Selection(abc.ABC):
    """The `node` reads these `axes` of the `source`, which is its operand or what that views."""

    node: Node
    source: Value
    axes: Axes

    @abc.abstractmethod
    def of(self, value: Value, axes: Axes, rw: Rewriter) -> Value:
        """The same rows of another tensor. Their axis stays."""

    @property
    @abc.abstractmethod
    def suits_stretched(self) -> bool:
        """Whether `of` is right for an operand that has one row for all, as broadcasting allows."""

    def result(self, rows: Value, rw: Rewriter) -> Value:
        """What the node gives, of the source's rows."""
        return viewed(rw, rows, known(self.node.out.shape))


class _Sliced(Selection):
    def of(self, value: Value, axes: Axes, rw: Rewriter) -> Value:
        operands = self.node.operands
        return rw.make("Slice", value, *operands[1:3], rw.literal(axes), *operands[4:])

    @property
    def suits_stretched(self) -> bool:
        start, end, step = (self.node.operand(slot).ints for slot in (1, 2, 4))
        is_last = start == (-1,) and end is not None and end[0] >= 2**31 - 1
        return step in (None, (1,)) and ((start, end) == ((0,), (1,)) or is_last)

    def result(self, rows: Value, rw: Rewriter) -> Value:
        return rows


class _Gathered(Selection):
    def of(self, value: Value, axes: Axes, rw: Rewriter) -> Value:
        indices = self.node.operand(1)
        if not indices.shape:
            numbers = indices.ints
            indices = rw.literal(numbers) if numbers else rw.with_axes("Unsqueeze", indices, [0])
        return rw.make("Gather", value, indices, axis=axes[0])

    @property
    def suits_stretched(self) -> bool:
        return self.node.operand(1).ints in ((0,), (-1,))


class _BySample(Selection):
    """One row of each sample, such as its last real token."""

    def _positions(self, rw: Rewriter) -> Value:
        indices = self.node.operand(1)
        if self.node.kind == "GatherND":
            return rw.make("Gather", indices, rw.literal(1), axis=1)
        return rw.make("Mod", indices, size_along(self.source, 1, rw))

    def of(self, value: Value, axes: Axes, rw: Rewriter) -> Value:
        (row, batch), sizes = axes, list(known(value.shape))
        others = [axis for axis in range(len(sizes)) if axis != batch]
        positions = rw.with_axes("Unsqueeze", self._positions(rw), others)
        if not are_equal(sizes[batch], known(positions.shape)[batch]):
            value = rw.make("Expand", value, rw.make("Shape", positions))
        if not are_equal(sizes[row], known(self.source.shape)[1]):
            size = size_along(value, row, rw)
            last = rw.make("Sub", size, rw.literal([1]))
            positions = rw.make("Where", rw.make("Equal", last, rw.literal([0])), last, positions)
        sizes = list(known(value.shape))
        sizes[row] = sc.ONE
        spread = (
            rw.literal([size.lo]) if size.is_const else size_along(value, axis, rw)
            for axis, size in enumerate(sizes)
        )
        indices = rw.make("Expand", positions, rw.make("Concat", *spread, axis=0))
        return rw.make("GatherElements", value, indices, axis=row)

    @property
    def suits_stretched(self) -> bool:
        return True

    def result(self, rows: Value, rw: Rewriter) -> Value:
        indices = self.node.operand(1)
        if known(rows.shape)[0] is not known(indices.shape)[0]:
            rows = rw.make("Slice", rows, rw.literal([0]), size_along(indices, 0, rw))
        kept = known(self.node.out.shape)[1:]
        return viewed(rw, rows, (known(rows.shape)[0], *kept))


def selection_by(node: Node) -> Selection:
    """Raises NotKnown unless the node keeps few enough rows to be worth moving."""
    need(node.kind in ("Gather", "GatherND", "Slice") and node.out.dtype.is_float)
    source, indices = node.operands[:2]
    if node.kind == "Slice":
        (axis,) = _only_axis(node)
        need(_keeps_little(node.out, source, axis))
        return _Sliced(node, source, (axis,))
    with suppress(NotKnown):
        return _by_sample(node)
    need(node.kind == "Gather" and len(known(indices.shape)) < 2)
    count, size = known(sc.product(known(indices.shape)).static), ops.dims(node)[ops.axis_of(node)]
    need(0 < count <= (size.lo // 2 if size.is_const else _MOST_GATHERED))
    return _Gathered(node, source, (ops.axis_of(node),))


def _only_axis(node: Node) -> Axes:
    axes = ops.int_argument(node, "axes", 3) or range(known(known(node.operand(1).shape)[0].static))
    need(len(axes) == 1)
    return (ops.wrap(axes[0], len(ops.dims(node))),)


def _keeps_little(result: Value, source: Value, axis: int) -> bool:
    """A Slice whose bounds are data is taken to; one that only drops some rows does not."""
    kept, size = known(result.shape)[axis], known(source.shape)[axis]
    return kept.hi * 2 <= size.hi or (kept.free.isdisjoint(size.free) and not kept.is_const)


def _by_sample(node: Node) -> Selection:
    """x[range(batch), positions], as either of PyTorch's exporters writes it."""
    (source, indices), elements = node.operands, Elements()
    need(indices.dtype is INT64 and indices.shape)
    count, *rest = known(indices.shape)
    sample = sc.position("sample", count)
    if node.kind == "GatherND":
        need(rest == [sc.const(2)] and not node.attribute("batch_dims"))
        need(elements.at(indices, (sample, sc.ZERO)) is sample)
    else:
        need(source.kind in ops.VIEWS and not rest and ops.axis_of(node) == 0)
        flat, source = known(source.shape), source.node.operand(0)
        need(len(shape := known(source.shape)) > 2 and flat[0] is shape[0] * shape[1])
        if not isinstance(row := elements.at(indices, (sample,)), Expr):
            raise NotKnown
        position = row - sample * shape[1]
        end = position.args[0] if sc.is_position(position) else position + 1
        is_within = is_unstretched(shape[1], end) if sc.is_position(position) else False
        need(is_within or (position.lo >= 0 and sc.is_nonnegative(shape[1] - end)))
    need(is_unstretched(known(source.shape)[0], count))
    return _BySample(node, source, (1, 0))
