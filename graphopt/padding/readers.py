"""The nodes that spare some rows of an operand: they take a few, or weigh the rest by zero."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import BOOL, FLOAT32, INT64
from graphopt.ir.making import Maker
from graphopt.ir.node import Node, Value, upstream
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.rows import PRODUCTS, Place
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Shape
from graphopt.passes.attention.sizes import likely_shape
from graphopt.passes.rewriter import need


class Tokens(NamedTuple):
    """The likely sizes of a batch of sequences. All tensors of those share one set of live rows."""

    batch: Expr
    length: Expr

    def __str__(self) -> str:
        return f"[{self.batch}, {self.length}]"


@dataclass(frozen=True)
class Rows:
    """Only the live rows of a tensor are needed. A batch of one has no place."""

    batch: Place | None
    token: Place

    @staticmethod
    def along(shape: Shape, axis: int) -> Rows:
        """The batch is the first other axis, unless that is the last of all."""
        other = int(axis == 0)
        has_batch = other < len(shape) - 1 and shape[other] is not sc.ONE
        need(shape[axis] is not sc.ONE and sc.ZERO not in shape)
        return Rows(Place(other, shape[other]) if has_batch else None, Place(axis, shape[axis]))

    @property
    def tokens(self) -> Tokens:
        return Tokens(self.batch.size if self.batch else sc.ONE, self.token.size)

    @property
    def places(self) -> list[Place]:
        return list(filter(None, (self.batch, self.token)))

    def fit(self, shape: Shape) -> bool:
        return all(shape[each.axis] % (each.step * each.size) is sc.ZERO for each in self.places)


class Grid(NamedTuple):
    """What a reader makes its marks of: the numbers of the samples and tokens, as vectors."""

    make: Maker
    samples: Value
    positions: Value


@dataclass(frozen=True)
class Reader:
    """`marks` gives [batch, length] or less, which is above zero at each row that it needs."""

    rows: Rows
    marks: Callable[[Grid], Value]
    operands: tuple[Value, ...]


def sparing_readers(node: Node) -> Iterator[tuple[int, Reader]]:
    """Each with the slot of the operand that it spares."""
    rule = _RULES.get(node.kind)
    for slot, operand in enumerate(node.operands if rule else ()):
        with suppress(NotKnown):
            need(operand.dtype.is_float and not operand.node.is_leaf)
            yield slot, known(rule)(node, slot)


def _by_row(make: Maker, marked: Value, rows: Rows, rank: int) -> Value:
    """Where any element of a row is true, of a tensor that broadcasts to that rank."""
    marks = make.cast(marked, FLOAT32)
    marks = make.unsqueezed(marks, range(rank - known(marks.type.rank)))
    axes = [place.axis for place in rows.places]
    marks = make.highest(marks, [axis for axis in range(rank) if axis not in axes], keepdims=0)
    return marks if axes == sorted(axes) else make("Transpose", marks, perm=(1, 0))


def is_mask(value: Value) -> bool:
    """A gate that a product computes is seldom zero, and a table of sizes never differs."""
    cone = list(upstream([value.node], lambda node: node.out.type.values is None))
    is_fed = any(node.is_leaf and node.tensor is None for node in cone)
    return is_fed and all(node.kind not in PRODUCTS for node in cone)


def _weighed(operand: Value, weights: Value, axis: int, kept: bool = True) -> Reader:
    """The weights line up with the operand, whose tokens lie along that axis."""
    shape = likely_shape(operand)
    rows = Rows.along(shape, axis)
    # Whatever is not zero after one of these was not zero before it.
    while weights.kind == "Expand" or (weights.kind == "Cast" and kept):
        weights = weights.node.operand(0)
    own = (sc.ONE,) * len(shape) + likely_shape(weights)
    need(
        len(own) <= 2 * len(shape) and all(own[p.axis - len(shape)] is p.size for p in rows.places)
    )
    need(is_mask(weights))

    def marks(grid: Grid) -> Value:
        marked = grid.make.cast(weights, BOOL)
        return _by_row(grid.make, marked if kept else grid.make("Not", marked), rows, len(shape))

    return Reader(rows, marks, (weights,))


def _token_axis(operand: Value, weights: Value) -> int:
    """Two axes are a batch of numbers, or else the states of one sequence."""
    rank = len(likely_shape(operand))
    need(rank > 1)
    return 0 if rank == 2 and likely_shape(weights)[-1:] == (sc.ONE,) else 1


def _multiplied(node: Node, slot: int) -> Reader:
    operand = node.operands[slot]
    need(likely_shape(operand) == likely_shape(node.out))
    is_mul = node.kind == "Mul"
    weights = node.operands[1 - slot if is_mul else 0]
    return _weighed(operand, weights, _token_axis(operand, weights), kept=is_mul or slot == 1)


def _pooled(node: Node, slot: int) -> Reader:
    """weights @ x, or x' @ weights, with one weight for each token."""
    operand, weights = node.operands[slot], node.operands[1 - slot]
    shape, own = likely_shape(operand), likely_shape(weights)
    need(len(shape) == len(own) == 3 and own[0] is shape[0] and own[2 - slot] is sc.ONE)
    rows, by_weight = Rows.along(shape, 2 - slot), Rows.along(own, 1 + slot)
    need(rows.tokens == by_weight.tokens and is_mask(weights))

    def marks(grid: Grid) -> Value:
        return _by_row(grid.make, grid.make.cast(weights, BOOL), by_weight, 3)

    return Reader(rows, marks, (weights,))


def _wrapped(make: Maker, indices: Value, numbers: Value) -> Value:
    """As int64, with those that count from the end of the `numbers` counted from their start."""
    indices = make.cast(indices, INT64)
    return make(
        "Where", make("Less", indices, 0), make("Add", indices, make("Size", numbers)), indices
    )


def _among(make: Maker, numbers: Value, chosen: Value) -> Value:
    rank = known(numbers.type.rank)
    matches = make("Equal", make.unsqueezed(numbers, [rank]), make.reshape(chosen, -1))
    return make.highest(make.cast(matches, FLOAT32), [rank], keepdims=0)


def _row_numbers(grid: Grid, samples: Value, positions: Value) -> Value:
    return grid.make("Add", grid.make("Mul", samples, grid.make("Size", grid.positions)), positions)


def _gathered(node: Node, slot: int) -> Reader:
    """The same positions of each sample; or any rows, of a view that has them on one axis."""
    (operand, indices), axis = node.operands, ops.axis_of(node)
    shape = likely_shape(operand)
    need(slot == 0 and axis < len(shape) - 1 and sc.ZERO not in shape)
    viewed = likely_shape(operand.node.operand(0)) if operand.kind in ops.VIEWS else ()
    if axis or len(viewed) < 3 or viewed[0] is sc.ONE or shape[0] is not viewed[0] * viewed[1]:

        def by_position(grid: Grid) -> Value:
            return _among(grid.make, grid.positions, _wrapped(grid.make, indices, grid.positions))

        return Reader(Rows.along(shape, axis), by_position, (indices,))

    def by_row(grid: Grid) -> Value:
        rows = _row_numbers(grid, grid.make.unsqueezed(grid.samples, [1]), grid.positions)
        return _among(grid.make, rows, _wrapped(grid.make, indices, rows))

    return Reader(Rows(Place(0, viewed[0], viewed[1]), Place(0, viewed[1])), by_row, (indices,))


def _gathered_by_pairs(node: Node, slot: int) -> Reader:
    operand, pairs = node.operands
    shape = likely_shape(operand)
    need(slot == 0 and len(shape) > 2 and not node.attribute("batch_dims"))
    need(likely_shape(pairs)[-1] is sc.const(2))

    def marks(grid: Grid) -> Value:
        make = grid.make
        chosen = (
            _wrapped(make, make("Gather", pairs, part, axis=-1), numbers)
            for part, numbers in enumerate((grid.samples, grid.positions))
        )
        rows = _row_numbers(grid, make.unsqueezed(grid.samples, [1]), grid.positions)
        return _among(make, rows, _row_numbers(grid, *chosen))

    return Reader(Rows.along(shape, 1), marks, (pairs,))


def _gathered_by_sample(node: Node, slot: int) -> Reader:
    (operand, indices), axis = node.operands, ops.axis_of(node)
    shape, rank = likely_shape(operand), len(likely_shape(operand))
    rows, own = Rows.along(shape, axis), likely_shape(indices)
    need(slot == 0 and axis < rank - 1 and own[axis] is sc.ONE)
    need(rows.batch is None or own[rows.batch.axis] is rows.batch.size)
    while indices.kind == "Expand":
        indices = indices.node.operand(0)

    def marks(grid: Grid) -> Value:
        make = grid.make
        positions = make.unsqueezed(grid.positions, [a for a in range(rank) if a != axis])
        matches = make("Equal", positions, _wrapped(make, indices, grid.positions))
        return _by_row(make, matches, rows, rank)

    return Reader(rows, marks, (indices,))


def _sliced(node: Node, slot: int) -> Reader:
    shape, bounds = likely_shape(node.operand(0)), ops.slice_bounds(node)
    need(slot == 0 and len(bounds) == 1 and len(node.operands) > 1)
    (axis,) = bounds
    need(axis < len(shape) - 1 and likely_shape(node.out)[axis].hi * 2 <= shape[axis].hi)
    need(all(each.tensor is not None or not each.present for each in node.operands[1:]))

    def marks(grid: Grid) -> Value:
        make, first = grid.make, grid.make.integers([0])
        chosen = make("Slice", grid.positions, *node.operands[1:3], first, *node.operands[4:])
        return _among(make, grid.positions, chosen)

    return Reader(Rows.along(shape, axis), marks, ())


_RULES: dict[str, Callable[[Node, int], Reader]] = {
    "Gather": _gathered,
    "GatherElements": _gathered_by_sample,
    "GatherND": _gathered_by_pairs,
    "MatMul": _pooled,
    "Mul": _multiplied,
    "Slice": _sliced,
    "Where": _multiplied,
}
