"""The elements of small integer tensors, as expressions of dims: shape arithmetic, evaluated."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.infer.registry import Table
from graphopt.ir.infer.shapes import shape_window
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, dims, known
from graphopt.ir.scalar import Expr
from graphopt.ir.tensor import Array
from graphopt.ir.types import MAX_TRACKED_ELEMENTS, Type, bounded, static

Sizes = tuple[int, ...]
_RULES: Table[Callable[[Node, Sizes], Array]] = Table()
_TRACKED = (dtypes.INT64, dtypes.INT32, dtypes.BOOL)


def with_values(node: Node, types: Sequence[Type]) -> tuple[Type, ...]:
    if types[0].dtype not in _TRACKED or (shape := types[0].static_shape) is None:
        return tuple(types)
    try:
        if node.kind == "Split":
            ends = np.cumsum(known(static(ops.split_sizes(node))))[:-1]
            arrays = np.split(_array(node.operand(0)), ends, ops.axis_of(node))
        elif node.kind in _RULES and math.prod(shape) <= MAX_TRACKED_ELEMENTS:
            arrays = [np.broadcast_to(_RULES[node.kind](node, shape), shape)]
        else:
            return tuple(types)
        return tuple(_holding(type, array) for type, array in zip(types, arrays, strict=True))
    except (NotKnown, ZeroDivisionError, ValueError, IndexError):  # numpy's: the node is invalid
        return tuple(types)


def _holding(type: Type, array: Array) -> Type:
    values: tuple[Expr, ...] = tuple(array.flat)
    if array.shape != type.static_shape or any(bounded(value) is not value for value in values):
        raise NotKnown
    lowest, highest = type.dtype.limits
    for value in values if type.dtype.is_integer else ():
        # Sizes are taken to fit their type; a constant that does not fit wraps at run time.
        terms = sc.terms_of(value)
        huge = any(abs(c) > (math.isqrt(highest) if m else highest // 2) for m, c in terms.items())
        if not lowest <= terms.get((), 0) <= highest or (value.free and huge):
            raise NotKnown
    return replace(type, values=values)


def _of(items: Sequence[Expr]) -> Array:
    array = np.empty(len(items), object)
    array[:] = items
    return array


def _array(value: Value) -> Array:
    return _of(known(value.type.values)).reshape(known(value.type.static_shape))


def _each(function: Callable[..., Expr], *arrays: Array) -> Array:
    spread = np.broadcast_arrays(*arrays)
    return _of(list(map(function, *(array.flat for array in spread)))).reshape(spread[0].shape)


def _truncating_div(a: Expr, b: Expr) -> Expr:
    if a.is_const and b.is_const:
        return sc.const(abs(a.lo) // abs(b.lo) * (1 if (a.lo < 0) == (b.lo < 0) else -1))
    if b.lo < 0:
        raise NotKnown
    return sc.maximum(a, 0) // b - sc.maximum(-a, 0) // b


ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    "Abs": lambda a: sc.maximum(a, -a),
    "Add": sc.add,
    "And": sc.and_,
    "Div": _truncating_div,
    "Equal": sc.eq,
    "Greater": Expr.__gt__,
    "GreaterOrEqual": Expr.__ge__,
    "Less": Expr.__lt__,
    "LessOrEqual": Expr.__le__,
    "Max": lambda *items: reduce(sc.maximum, items),
    "Min": lambda *items: reduce(sc.minimum, items),
    "Mul": sc.mul,
    "Neg": Expr.__neg__,
    "Not": Expr.__invert__,
    "Or": sc.or_,
    "Relu": lambda a: sc.maximum(a, 0),
    "Sub": Expr.__sub__,
    "Where": sc.where,
    "Xor": lambda a, b: ~sc.eq(a, b),
}
_FOLDS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "ReduceMax": sc.maximum,
    "ReduceMin": sc.minimum,
    "ReduceProd": sc.mul,
    "ReduceSum": sc.add,
}


@_RULES.on(*ELEMENTWISE)
def _elementwise(node: Node, shape: Sizes) -> Array:
    return _each(ELEMENTWISE[node.kind], *map(_array, node.operands))


@_RULES.on("Mod")
def _mod(node: Node, shape: Sizes) -> Array:
    def remainder(a: Expr, b: Expr) -> Expr:
        return a - b * _truncating_div(a, b) if node.attribute("fmod") else a % b

    return _each(remainder, *map(_array, node.operands))


@_RULES.on("Cast")
def _cast(node: Node, shape: Sizes) -> Array:
    def convert(item: Expr) -> Expr:
        if node.attribute("to") == dtypes.BOOL.code:
            return sc.cast(item, dtypes.BOOL)
        return sc.where(item, 1, 0) if item.dtype is dtypes.BOOL else item

    return _each(convert, _array(node.operand(0)))


@_RULES.on("Shape")
def _shape(node: Node, shape: Sizes) -> Array:
    return _of(dims(node)[shape_window(node)])


@_RULES.on("Size")
def _size(node: Node, shape: Sizes) -> Array:
    return _of([sc.product(dims(node))]).reshape(())


@_RULES.on(*ops.VIEWS)
def _view(node: Node, shape: Sizes) -> Array:
    return _array(node.operand(0)).reshape(shape)


@_RULES.on("Expand")
def _expand(node: Node, shape: Sizes) -> Array:
    return _array(node.operand(0))


@_RULES.on("Transpose")
def _transpose(node: Node, shape: Sizes) -> Array:
    return _array(node.operand(0)).transpose(ops.permutation(node))


@_RULES.on("Concat")
def _concat(node: Node, shape: Sizes) -> Array:
    return np.concatenate(list(map(_array, node.operands)), ops.axis_of(node))


@_RULES.on("Gather")
def _gather(node: Node, shape: Sizes) -> Array:
    indices = np.array(known(node.operand(1).ints), np.int64).reshape(-1)
    return np.take(_array(node.operand(0)), indices, ops.axis_of(node)).reshape(shape)


@_RULES.on("Slice")
def _slice(node: Node, shape: Sizes) -> Array:
    array = _array(node.operand(0))
    for axis, run in enumerate(ops.slice_runs(node)):
        array = np.take(array, known(run.start.static) + run.step * np.arange(shape[axis]), axis)
    return array


@_RULES.on("ConstantOfShape")
def _constant_of_shape(node: Node, shape: Sizes) -> Array:
    fill = node.attribute("value")
    dtype = dtypes.BOOL if fill.dtype is dtypes.BOOL else dtypes.INDEX
    return _of([sc.const(fill.array().item(), dtype)]).reshape(())


@_RULES.on("Range")
def _range(node: Node, shape: Sizes) -> Array:
    start, _, delta = (known(value.type.values)[0] for value in node.operands)
    return _of([start + delta * step for step in range(shape[0])])


@_RULES.on(*_FOLDS)
def _reduce(node: Node, shape: Sizes) -> Array:
    items = known(node.operand(0).type.values)
    if not items or math.prod(shape) != 1:
        raise NotKnown
    return _of([reduce(_FOLDS[node.kind], items)]).reshape(())
