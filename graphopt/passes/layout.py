"""Operators that only move elements: those that do nothing go, and chains become one."""

from __future__ import annotations

from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import dims, known, uniform
from graphopt.ir.quantisation import DEQUANTISE
from graphopt.ir.types import Shape, broadcast_shapes, static
from graphopt.passes.context import Pass
from graphopt.passes.reshape_targets import inferred_axis, viewed
from graphopt.passes.rewriter import Replacement, Rewriter, Rules, need

RULES = Rules()
rule = RULES.on


@rule([*ops.VIEWS, "Expand", "Tile"], "Reshape(x, shape of x) = x")
def _same_shape(node: Node, rw: Rewriter) -> Replacement:
    need(node.out.shape == dims(node))
    return node.operand(0)


@rule(ops.VIEWS, "Reshape(Reshape(x)) = Reshape(x)")
def _view_chain(node: Node, rw: Rewriter) -> Replacement:
    need(node.operand(0).kind in ops.VIEWS)
    return viewed(rw, node.operand(0).node.operand(0), known(node.out.shape), inferred_axis(node))


@rule("Reshape", "Reshape(Reshape(x), target) = Reshape(x, target), if the target copies no dim")
def _reshape_chain(node: Node, rw: Rewriter) -> Replacement:
    need(node.operand(0).kind in ops.VIEWS)
    if not node.attribute("allowzero"):
        need(all(size.lo > 0 or size.hi < 0 for size in known(node.operand(1).type.values)))
    return rw.like(node, node.operand(0).node.operand(0), node.operand(1))


def _only_prepends_ones(node: Node) -> bool:
    result = known(node.out.shape)
    return result == (sc.ONE,) * (len(result) - len(dims(node))) + dims(node)


@rule("Expand", "Expand(x) that only adds axes of size 1 = Unsqueeze(x)")
def _expand_as_view(node: Node, rw: Rewriter) -> Replacement:
    need(_only_prepends_ones(node))
    return viewed(rw, node.operand(0), known(node.out.shape))


@rule("Expand", "Expand(Expand(x), b) = Expand(Unsqueeze(x, 0), b) = Expand(x, b), if b covers it")
def _expand_chain(node: Node, rw: Rewriter) -> Replacement:
    inner = node.operand(0).node
    need(inner.kind == "Expand" or (inner.kind in ops.VIEWS and _only_prepends_ones(inner)))
    result = rw.like(node, inner.operand(0), node.operand(1))
    need(result.shape == known(node.out.shape))
    return result


@rule("Expand", "Expand(Expand(x, a), b) = Expand(x, broadcast of a and b), for constants")
def _constant_expands(node: Node, rw: Rewriter) -> Replacement:
    inner = rw.sole(node.operand(0), "Expand")
    sizes = broadcast_shapes([known(n.operand(1).type.values) for n in (inner, node)])
    return rw.like(node, inner.operand(0), rw.literal(known(static(sizes))))


def _transposed(rw: Rewriter, value: Value, order: list[int]) -> Value:
    if value.kind == "Transpose":
        first = ops.permutation(value.node)
        need(len(first) == len(order))
        value, order = value.node.operand(0), [first[axis] for axis in order]
    return value if order == sorted(order) else rw.make("Transpose", value, perm=tuple(order))


@rule("Transpose", "Transpose(Transpose(x, p), q) = Transpose(x, p[q]), or x")
def _transpose_chain(node: Node, rw: Rewriter) -> Replacement:
    order = list(ops.permutation(node))
    need(node.operand(0).kind == "Transpose" or order == sorted(order))
    return _transposed(rw, node.operand(0), order)


@rule("Transpose", "Transpose(x) that only moves axes of size 1 = Reshape(x)")
def _transpose_as_view(node: Node, rw: Rewriter) -> Replacement:
    moved = [axis for axis in ops.permutation(node) if dims(node)[axis] is not sc.ONE]
    need(moved == sorted(moved))
    return viewed(rw, node.operand(0), known(node.out.shape))


@rule("Transpose", "Transpose(f(Transpose(x), c)) = f(Transpose(Transpose(x)), c), elementwise")
def _transpose_through(node: Node, rw: Rewriter) -> Replacement:
    middle = rw.sole(node.operand(0), *ops.UNARY, *ops.BROADCASTING, "Cast", "Clip")
    order = list(ops.permutation(node))

    def moved(value: Value) -> Value:
        if not value.present or (value.item is not None and known(value.type.rank) <= len(order)):
            return value
        need(value.kind == "Transpose" and rw.uses(value) <= middle.operands.count(value))
        return _transposed(rw, value, order)

    need(any(value.kind == "Transpose" for value in middle.operands))
    return rw.like(middle, *map(moved, middle.operands))


@rule("Transpose", "Transpose(DequantizeLinear(w)) = DequantizeLinear(Transpose(w)), for a weight")
def _transposed_weight(node: Node, rw: Rewriter) -> Replacement:
    inner, order = rw.sole(node.operand(0), DEQUANTISE), list(ops.permutation(node))
    weight, *others = inner.operands
    need(weight.tensor is not None and rw.uses(weight) == 1 and not inner.attribute("block_size"))
    moved = {}
    if known(inner.operand(1).type.static_shape) not in ((), (1,)):
        moved["axis"] = order.index(inner.attribute("axis", 1) % len(order))
    return rw.like(inner, _transposed(rw, weight, order), *others, **moved)


@rule("Reshape", "Reshape(Transpose(Reshape(x))) = Transpose(x), if they only regroup leading axes")
def _batched_transpose(node: Node, rw: Rewriter) -> Replacement:
    middle = rw.sole(node.operand(0), "Transpose")
    need(middle.operand(0).kind in ops.VIEWS)
    x, order = middle.operand(0).node.operand(0), ops.permutation(middle)
    kept = next((i for i, axis in enumerate(order) if i != axis), len(order))
    shape, tail = known(x.shape), dims(middle)[kept:]
    lead = len(shape) - len(tail)
    need(lead >= 0 and shape[lead:] == tail)
    result = _transposed(rw, x, [*range(lead), *(axis - kept + lead for axis in order[kept:])])
    return viewed(rw, result, known(node.out.shape), inferred_axis(node))


@rule("Gather", "Gather(x, [0, 1, ..., n - 1]) = x; Gather(x, 0) of a size 1 = Squeeze(x)")
def _whole_gather(node: Node, rw: Rewriter) -> Replacement:
    indices = known(node.operand(1).ints)
    need(node.out.type.values is None)  # shape values have a canonical form of their own
    need(dims(node)[ops.axis_of(node)].static == len(indices))
    need(indices in (tuple(range(len(indices))), (-1,)))
    return viewed(rw, node.operand(0), known(node.out.shape))


@rule("Unsqueeze", "Unsqueeze(Gather(x, i), axis) = Gather(x, [i])")
def _gather_keeping_axis(node: Node, rw: Rewriter) -> Replacement:
    inner = rw.sole(node.operand(0), "Gather")
    need(inner.operand(1).shape == () and node.out.type.values is None)
    result = rw.like(inner, inner.operand(0), rw.literal(known(inner.operand(1).ints)))
    need(result.shape == known(node.out.shape))
    return result


def _constant_padding(node: Node) -> tuple[Shape, str]:
    """The pads, and the fill in a spelling that tells any two apart, 0.0 and -0.0 too."""
    need(node.attribute("mode", b"constant") == b"constant")
    fill = (
        known(uniform(node.operand(2))) if node.operand(2).present else node.attribute("value", 0)
    )
    before, after = zip(*ops.paddings(node), strict=True)
    return (*before, *after), repr(fill if node.out.dtype.is_integer else float(fill))


@rule("Pad", "Pad(x, 0) = x")
def _no_padding(node: Node, rw: Rewriter) -> Replacement:
    need(not any(known(ops.int_argument(node, "pads", 1))))
    return node.operand(0)


@rule("Pad", "Pad(Pad(x, a), b) = Pad(x, a + b), with one fill value and no cropping")
def _pad_chain(node: Node, rw: Rewriter) -> Replacement:
    inner = rw.sole(node.operand(0), "Pad")
    (first, fill), (second, other_fill) = _constant_padding(inner), _constant_padding(node)
    need(fill == other_fill and min(known(static(first + second))) >= 0)
    pads = known(static(map(sc.add, first, second)))
    if rw.opset < 11:
        return rw.like(node, inner.operand(0), pads=pads)
    return rw.like(node, inner.operand(0), rw.literal(pads), *node.operands[2:3])


@rule("Gemm", "Gemm(Transpose(a), b) = Gemm(a, b, transA=1)")
def _gemm_transposes(node: Node, rw: Rewriter) -> Replacement:
    for index, flag in enumerate(("transA", "transB")):
        value, operands = node.operands[index], list(node.operands)
        if value.kind == "Transpose" and ops.permutation(value.node) == (1, 0):
            operands[index] = value.node.operand(0)
            return rw.like(node, *operands, **{flag: int(not node.attribute(flag))})
    return None


PASS = Pass("layout", "drop and merge Reshape, Expand, Transpose, Gather and Pad", RULES.run)
