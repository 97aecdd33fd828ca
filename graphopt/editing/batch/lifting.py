"""Nodes on tensors that the fixed model holds without a batch, as after `x.squeeze()` or `x[0]`.

Such a tensor gets an axis in front, and each rule makes its operator pass over that axis.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import Any

from graphopt.editing.batch.places import ADDED, BatchMaker, Followed
from graphopt.editing.opset.respelling import integers
from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir.attributes import from_attribute
from graphopt.ir.infer.registry import Table
from graphopt.ir.infer.shapes import shape_window
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, dims, known


class Lifting:
    """A node of the fixed model, and its operands. Those with the batch have it in front."""

    def __init__(self, node: Node, given: Sequence[Followed], to: BatchMaker) -> None:
        self.node, self.to = node, to
        self.has_batch = [each.place is not None for each in given]
        self.operands = [to.lifted(each) if each.place else each.value for each in given]
        self.like = Followed(self.operands[self.has_batch.index(True)], ADDED)

    @property
    def data(self) -> Value:
        """The first operand, of a node whose others must be the same for every sample."""
        if any(self.has_batch[1:]):
            raise NotKnown
        return self.operands[0]

    def argument(self, index: int) -> Value:
        """Sizes as the fixed model has them: those of the freed one may count the batch."""
        fixed = self.node.operand(index).ints
        return self.operands[index] if fixed is None else integers(*fixed)

    def axis(self) -> int:
        default = known(ops.schema(self.node.kind, "", self.node.op.version)).attributes["axis"]
        axis: int = self.node.attribute("axis", from_attribute(default.default_value))
        return axis + (axis >= 0)

    def aligned(self, value: Value, index: int, rank: int) -> Value:
        """An operand, ready to broadcast with others of this rank."""
        missing = rank + 1 - known(value.type.rank) if self.has_batch[index] else 0
        return self.to("Unsqueeze", value, integers(*range(1, missing + 1))) if missing else value

    def for_each_sample(self) -> list[Value]:
        def repeated(value: Value) -> Value:
            return self.to.repeated(
                self.to("Unsqueeze", value, integers(0)), ADDED, self.like
            ).value

        pairs = zip(self.operands, self.has_batch, strict=True)
        return [value if has_batch else repeated(value) for value, has_batch in pairs]

    def again(self, operands: Sequence[Value], **changes: Any) -> Sequence[Value]:
        node = self.node.with_operands(operands)
        node.attributes, node.memo = {**node.attributes, **changes}, {}
        return node.outputs


LIFTINGS: Table[Callable[[Lifting], Sequence[Value]]] = Table()
rule = LIFTINGS.on


@rule(*ops.UNARY, *ops.BROADCASTING, *ops.COMPARISONS)
@rule("Cast", "CastLike", "Clip", "Dropout", "IsInf", "IsNaN", "Trilu", "Where")
def _elementwise(lift: Lifting) -> Sequence[Value]:
    rank = max(known(value.type.rank) for value in lift.node.operands if value.present)
    return lift.again([lift.aligned(value, i, rank) for i, value in enumerate(lift.operands)])


@rule("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "Softmax", "Split", "TopK")
@rule("LayerNormalization", "LpNormalization", "RMSNormalization")
def _along_axis(lift: Lifting) -> Sequence[Value]:
    return lift.again([lift.data, *lift.operands[1:]], axis=lift.axis())


@rule("Concat", "GatherElements", "ScatterElements")
def _alike(lift: Lifting) -> Sequence[Value]:
    return lift.again(lift.for_each_sample(), axis=lift.axis())


@rule("CumSum")
def _cumulative_sum(lift: Lifting) -> Sequence[Value]:
    (axis,) = known(lift.node.operand(1).ints)
    return lift.again([lift.data, lift.to.reshape(integers(axis + (axis >= 0)))])


@rule(*ops.REDUCTIONS)
def _reduce(lift: Lifting) -> Sequence[Value]:
    node, axes = lift.node, _shifted(ops.reduced_axes(lift.node))
    keeping = {"keepdims": node.attribute("keepdims", 1), "noop_with_empty_axes": 1}
    return [lift.to(node.kind, lift.data, axes, **keeping)]


@rule("Gather")
def _gather(lift: Lifting) -> Sequence[Value]:
    (data, indices), to = lift.operands, lift.to
    if not lift.has_batch[1]:
        return lift.again(lift.operands, axis=lift.axis())
    if ops.axis_of(lift.node):
        raise NotKnown
    if not lift.has_batch[0]:
        return lift.again(lift.operands)
    rows = to("Unsqueeze", to.cast(indices, dtypes.INT64), integers(-1))
    return [to("GatherND", data, rows, batch_dims=1)]


def _product(lift: Lifting, left: Value, right: Value) -> Value:
    to, pairs = lift.to, zip((left, right), lift.has_batch, strict=False)
    ranks = [known(value.type.rank) - has_batch for value, has_batch in pairs]
    if not lift.has_batch[1] and ranks[1] <= 2:
        return to("MatMul", left, right)
    left = to("Unsqueeze", left, integers(-2)) if ranks[0] == 1 else left
    right = to("Unsqueeze", right, integers(-1)) if ranks[1] == 1 else right
    matrices = (lift.aligned(value, i, max(2, *ranks)) for i, value in enumerate((left, right)))
    result, vectors = to("MatMul", *matrices), [i - 2 for i in (0, 1) if ranks[i] == 1]
    return to("Squeeze", result, integers(*vectors)) if vectors else result


@rule("MatMul")
def _matmul(lift: Lifting) -> Sequence[Value]:
    return [_product(lift, *lift.operands)]


@rule("Gemm")
def _gemm(lift: Lifting) -> Sequence[Value]:
    node, to, factors = lift.node, lift.to, lift.operands[:2]
    if not any(lift.has_batch[:2]):
        raise NotKnown
    for index, name in enumerate(("transA", "transB")):
        if node.attribute(name):
            order = (0, 2, 1) if lift.has_batch[index] else (1, 0)
            factors[index] = to("Transpose", factors[index], perm=order)
    result = to("Mul", _product(lift, *factors), node.attribute("alpha", 1))
    if not node.operand(2).present:
        return [result]
    bias = to("Mul", lift.aligned(lift.operands[2], 2, 2), node.attribute("beta", 1))
    return [to("Add", result, bias)]


@rule("Einsum")
def _einsum(lift: Lifting) -> Sequence[Value]:
    given, arrow, result = lift.node.attribute("equation").decode().partition("->")
    label = known(next((each for each in string.ascii_letters if each not in given), None))
    terms = (label * has + term for has, term in zip(lift.has_batch, given.split(","), strict=True))
    result = result if arrow else "".join(ops.einsum_labels(lift.node)[1])
    return lift.again(lift.operands, equation=f"{','.join(terms)}->{label}{result}".encode())


@rule("Transpose")
def _transpose(lift: Lifting) -> Sequence[Value]:
    return lift.again([lift.data], perm=(0, *(axis + 1 for axis in ops.permutation(lift.node))))


def squeezed_axes(node: Node) -> list[int]:
    if axes := ops.int_argument(node, "axes", 1):
        return [ops.wrap(axis, len(dims(node))) for axis in axes]
    known(node.out.shape)  # no size that is free could be 1
    return [axis for axis, size in enumerate(dims(node)) if size.static == 1]


@rule("Squeeze")
def _squeeze(lift: Lifting) -> Sequence[Value]:
    axes = squeezed_axes(lift.node)
    return [lift.to("Squeeze", lift.data, _shifted(axes)) if axes else lift.data]


@rule("Unsqueeze")
def _unsqueeze(lift: Lifting) -> Sequence[Value]:
    return [
        lift.to("Unsqueeze", lift.data, _shifted(known(ops.int_argument(lift.node, "axes", 1))))
    ]


@rule("Reshape", "Flatten")
def _reshape(lift: Lifting) -> Sequence[Value]:
    node, fixed = lift.node, lift.node.out.type.static_shape
    if fixed is None and node.kind == "Flatten":
        raise NotKnown
    sizes = lift.argument(1) if fixed is None else integers(*fixed)
    return [lift.to("Reshape", lift.data, lift.to("Concat", integers(0), sizes, axis=0))]


@rule("Expand")
def _expand(lift: Lifting) -> Sequence[Value]:
    return lift.again(
        [lift.aligned(lift.data, 0, known(lift.node.out.type.rank)), lift.argument(1)]
    )


@rule("Tile")
def _tile(lift: Lifting) -> Sequence[Value]:
    return lift.again([lift.data, lift.to("Concat", integers(1), lift.argument(1), axis=0)])


@rule("Slice")
def _slice(lift: Lifting) -> Sequence[Value]:
    bounds = ops.slice_bounds(lift.node)
    starts, ends = (
        integers(*lift.node.attribute(name)) if name in lift.node.attributes else lift.argument(i)
        for i, name in enumerate(("starts", "ends"), 1)
    )
    steps = integers(*(step for _, _, step in bounds.values()))
    return [lift.to("Slice", lift.data, starts, ends, _shifted([*bounds]), steps)]


@rule("Pad")
def _pad(lift: Lifting) -> Sequence[Value]:
    sides = zip(*ops.paddings(lift.node), strict=True)
    pads = tuple(n for side in sides for n in (0, *(known(each.static) for each in side)))
    if "pads" in lift.node.attributes:
        return lift.again([lift.data], pads=pads)
    return lift.again([lift.data, integers(*pads), *lift.operands[2:3]])


@rule("Shape", "Size")
def _shape(lift: Lifting) -> Sequence[Value]:
    axes = range(len(dims(lift.node)))[shape_window(lift.node)]
    sizes = lift.to("Gather", lift.to("Shape", lift.data), _shifted(axes))
    return [sizes if lift.node.kind == "Shape" else lift.to("ReduceProd", sizes, keepdims=0)]


def _shifted(axes: Sequence[int]) -> Value:
    return integers(*(axis + (axis >= 0) for axis in axes))
