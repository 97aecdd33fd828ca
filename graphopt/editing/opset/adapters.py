"""For each operator whose meaning or form changed: how to say the same in another opset.

An adapter runs only if the two opsets have different versions of its operator. It makes nodes as
opset 18 spells them, and those are converted in their turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphopt.editing.opset.resizing import resize
from graphopt.editing.opset.respelling import Adapter, Inexpressible, Respeller, elements, integers
from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.infer.registry import Table
from graphopt.ir.infer.shapes import shape_window
from graphopt.ir.node import Node, Value, constant
from graphopt.ir.operators import dims, known

ADAPTERS: Table[Adapter] = Table()
adapter = ADAPTERS.on
adapter("Resize", "Upsample")(resize)


def _size(x: Value, axis: int, to: Respeller) -> Value:
    return to("Gather", to("Shape", x), integers(axis))


@adapter("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node, to: Respeller) -> Sequence[Value]:
    """Before opset 13, it ran over its axis and all later ones."""
    x, axis = node.operand(0), node.attribute("axis", 1 if node.op.version < 13 else -1)
    if not to.crosses(node, 13) or axis == -1 or axis + 1 == x.type.rank:
        return to.fit(node, axis=axis)
    if node.op.version < 13:
        rows = to(node.kind, to("Flatten", x, axis=axis), axis=-1)
        return [to("Reshape", rows, to("Shape", x))]
    swap = list(range(len(dims(node))))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    rows = to(node.kind, to("Transpose", x, perm=tuple(swap)), axis=-1)
    return [to("Transpose", rows, perm=tuple(swap))]


@adapter("GroupNormalization")
def _group_normalization(node: Node, to: Respeller) -> Sequence[Value]:
    """Before opset 21, it had a scale and a bias for each group, and not for each channel."""
    (x, *affine), groups = node.operands, node.attribute("num_groups")
    if node.op.version < 21:
        width = to("Div", _size(x, 1, to), groups)
        sizes = to("Concat", integers(groups), width, axis=0)
        affine = [to.reshape(to("Expand", to.reshape(v, -1, 1), sizes), -1) for v in affine]
    if to.version >= 21:
        return to.fit(node, [x, *affine])
    unit = (constant(np.full(groups, number, x.dtype.numpy)) for number in (1, 0))
    epsilon = node.attribute("epsilon", 1e-5)
    normal = to("InstanceNormalization", to.reshape(x, 0, groups, -1), *unit, epsilon=epsilon)
    scale, bias = (to.reshape(value, -1, *[1] * (len(dims(node)) - 2)) for value in affine)
    return [to("Add", to("Mul", to("Reshape", normal, to("Shape", x)), scale), bias)]


@adapter("LayerNormalization")
def _layer_normalization(node: Node, to: Respeller) -> Sequence[Value]:
    """The standard's definition subtracts the square of the mean, which cancels."""
    (x, scale, *bias), axis = node.operands, node.attribute("axis", -1)
    axes = range(axis, 0 if axis < 0 else len(dims(node)))
    stash = dtypes.from_code(node.attribute("stash_type", 1))
    wide = x if x.dtype.bits >= stash.bits else to.cast(x, stash)
    centred = to("Sub", wide, mean := to.mean(wide, axes))
    variance = to.mean(to("Pow", centred, 2), axes)
    deviation = to("Sqrt", to("Add", variance, node.attribute("epsilon", 1e-5)))
    y = to("Mul", to.cast(to("Div", centred, deviation), x.dtype), scale)
    statistics = (to.cast(value, stash) for value in (mean, to("Reciprocal", deviation)))
    return [to("Add", y, *bias) if bias else y, *statistics][: node.output_count]


@adapter("Clip")
def _clip(node: Node, to: Respeller) -> Sequence[Value]:
    x, low, high = map(node.operand, range(3))
    bounds = [elements(bound) for bound in (low, high) if bound.present]
    is_fixed = None not in bounds and bounds == sorted(filter(None, bounds))
    if to.takes("Clip", x.dtype) and (is_fixed or to.version >= 11):
        return to.fit(node)
    x = to("Max", x, low) if low.present else x
    return [to("Min", x, high) if high.present else x]


@adapter("Max", "Min", "Sum", "Mean")
def _variadic(node: Node, to: Respeller) -> Sequence[Value]:
    """They broadcast from opset 8, and Max and Min take integers from 12."""
    result, *others = node.operands
    if to.version < 8 and any(known(value.shape) != result.shape for value in others):
        raise Inexpressible("broadcasts")
    if to.takes(node.kind, result.dtype) or not result.dtype.is_integer or result.dtype.bits < 32:
        return to.fit(node)
    for value in others:
        wins = to("Greater" if node.kind == "Max" else "Less", value, result)
        result = to("Where", wins, value, result)
    return [result]


@adapter(*ops.REDUCTIONS)
def _reduce(node: Node, to: Respeller) -> Sequence[Value]:
    x = node.operand(0)
    if not to.crosses(node, 13 if node.kind == "ReduceSum" else 18):
        return to.fit(node)
    if ops.int_argument(node, "axes", 1):
        return to.fit(node, noop_with_empty_axes=None)
    keeps_elements = node.kind.removeprefix("Reduce") in ("Max", "Mean", "Min", "Prod", "Sum")
    if node.attribute("noop_with_empty_axes") and keeps_elements:
        return [x]
    return to.fit(node, [x], axes=None)


@adapter("Pow")
def _pow(node: Node, to: Respeller) -> Sequence[Value]:
    """Before opset 12, both operands had one type."""
    base, exponent = node.operands
    is_alike = to.version < 12 and base.dtype.is_float
    return to.fit(node, [base, to.cast(exponent, base.dtype) if is_alike else exponent])


@adapter("Mod")
def _mod(node: Node, to: Respeller) -> Sequence[Value]:
    if node.out.dtype.is_float and not node.attribute("fmod") and to.version < 28:
        raise Inexpressible("floors a quotient of floats")
    return to.fit(node)


@adapter("Gemm")
def _gemm(node: Node, to: Respeller) -> Sequence[Value]:
    if node.operand(0).type.rank not in (2, None) and to.version < 29:
        raise Inexpressible("has an operand that is not a matrix")
    if to.version >= 11 or node.operand(2).present:
        return to.fit(node)
    return to.fit(node, [*node.operands, constant(np.zeros(1, node.out.dtype.numpy))])


@adapter("Identity")
def _identity(node: Node, to: Respeller) -> Sequence[Value]:
    return node.operands if node.operand(0).type.is_sequence else to.fit(node)


@adapter("CastLike")
def _cast_like(node: Node, to: Respeller) -> Sequence[Value]:
    if to.version >= 15 or node.out.dtype is dtypes.UNKNOWN:
        return to.fit(node)
    return to.fit(node, node.operands[:1], "Cast", to=node.out.dtype.code)


@adapter("Dropout")
def _dropout(node: Node, to: Respeller) -> Sequence[Value]:
    """Outside training, its ratio does nothing."""
    if ops.is_random(node) or not to.crosses(node, 12):
        return to.fit(node)
    return to.fit(node, node.operands[:1], ratio=None, seed=None)


@adapter("Shape")
def _shape(node: Node, to: Respeller) -> Sequence[Value]:
    window = shape_window(node)
    if to.version >= 15 or window == slice(0, None):
        return to.fit(node)
    end = 2**63 - 1 if window.stop is None else window.stop
    return [to("Slice", to("Shape", node.operand(0)), integers(window.start), integers(end))]


@adapter("Reshape")
def _reshape(node: Node, to: Respeller) -> Sequence[Value]:
    """torch.export sets `allowzero` everywhere, though it matters only to an empty tensor."""
    if to.version >= 14 or sc.ZERO in (node.operand(1).type.values or ()):
        return to.fit(node)
    return to.fit(node, allowzero=None)


@adapter("Slice")
def _slice(node: Node, to: Respeller) -> Sequence[Value]:
    if to.version < 10 and node.operand(4).present and set(known(node.operand(4).ints)) != {1}:
        raise Inexpressible("has steps")
    return to.fit(node, node.operands[: 4 if to.version < 10 else 5])


@adapter("Split")
def _split(node: Node, to: Respeller) -> Sequence[Value]:
    """From opset 18 it states its number of parts, and the last may be smaller."""
    x, count, axis = node.operand(0), node.output_count, node.attribute("axis", 0)
    sizes, is_even = node.operand(1), bool(x.shape) and dims(node)[axis] % count is sc.ZERO
    if "num_outputs" in node.attributes and not is_even:
        size = _size(x, axis, to)
        each = to("Div", to("Add", size, count - 1), count)
        last = to("Sub", size, to("Mul", each, count - 1))
        sizes = to("Concat", *[each] * (count - 1), last, axis=0)
    if sizes.present and sizes.ints is None and to.version < 13:
        return _slices(x, sizes, count, axis, to)
    is_counted = to.version >= 18 and not sizes.present and "split" not in node.attributes
    return to.fit(node, [x, sizes], num_outputs=count if is_counted else None)


def _slices(x: Value, sizes: Value, count: int, axis: int, to: Respeller) -> Sequence[Value]:
    parts, start = [], integers(0)
    for index in range(count):
        end = to("Add", start, to("Gather", sizes, integers(index)))
        parts.append(to("Slice", x, start, end, integers(axis)))
        start = end
    return parts


@adapter("Pad")
def _pad(node: Node, to: Respeller) -> Sequence[Value]:
    x, pads, value, axes = map(node.operand, range(4))
    if to.version >= 18 or not axes.present:
        return to.fit(node)
    rank = len(dims(node))
    starts = [ops.wrap(axis, rank) for axis in known(axes.ints)]
    both = [*starts, *(rank + axis for axis in starts)]
    return to.fit(node, [x, to.spread(pads, both, integers(*[0] * 2 * rank)), value])


@adapter("Trilu")
def _trilu(node: Node, to: Respeller) -> Sequence[Value]:
    x, shift = node.operand(0), node.operand(1)
    zero, one = (constant(np.array(number, np.int64)) for number in (0, 1))
    rows, columns = (to("Range", zero, to.reshape(_size(x, i, to)), one) for i in (-2, -1))
    diagonal = to("Add", to.reshape(rows, -1, 1), shift if shift.present else zero)
    is_outside = to("Less" if node.attribute("upper", 1) else "Greater", columns, diagonal)
    if x.dtype is dtypes.BOOL:  # onnxruntime's Where does not take it
        return [to("And", to("Not", is_outside), x)]
    return [to("Where", is_outside, 0, x)]


@adapter("Scatter", "ScatterElements")
def _scatter(node: Node, to: Respeller) -> Sequence[Value]:
    return to.fit(node, kind="Scatter" if to.version < 11 else "ScatterElements")


@adapter("DepthToSpace")
def _depth_to_space(node: Node, to: Respeller) -> Sequence[Value]:
    """Before opset 11 it had one order, which the channels are shuffled into."""
    x, block = node.operand(0), node.attribute("blocksize")
    if to.version >= 11 or node.attribute("mode") != b"CRD":
        return to.fit(node)
    order = np.arange(known(dims(node)[1].static)).reshape(-1, block * block).T
    return to.fit(node, [to("Gather", x, integers(*order.flat), axis=1)], mode=None)


@adapter("QuantizeLinear", "DequantizeLinear")
def _quantize(node: Node, to: Respeller) -> Sequence[Value]:
    x, scale, zero = map(node.operand, range(3))
    quantises, changes = node.kind == "QuantizeLinear", dict[str, Any]()
    if quantises and node.attribute("output_dtype"):  # the zero point can give the type
        zeros = np.zeros(known(scale.type.static_shape), node.out.dtype.numpy)
        zero, changes["output_dtype"] = zero if zero.present else constant(zeros), None
    if not to.crosses(node, 13) or to.version >= 13:
        return to.fit(node, [x, scale, zero], **changes)
    if scale.type.static_shape in ((), (1,)):
        return to.fit(node, [x, scale, zero], axis=None, **changes)
    if quantises or node.attribute("block_size") or node.out.dtype is not scale.dtype:
        raise Inexpressible("has more than one scale")
    sizes = (-1, *[1] * (len(dims(node)) - 1 - ops.axis_of(node, 1)))
    steps = to.cast(x, scale.dtype)
    if zero.present:
        steps = to("Sub", steps, to.reshape(to.cast(zero, scale.dtype), *sizes))
    return [to("Mul", steps, to.reshape(scale, *sizes))]


@adapter("RoiAlign")
def _roi_align(node: Node, to: Respeller) -> Sequence[Value]:
    """Opset 16 moved the boxes by half a pixel, unless it is told not to."""
    if not to.crosses(node, 16):
        return to.fit(node)
    if to.version >= 16:
        return to.fit(node, coordinate_transformation_mode=b"output_half_pixel")
    if node.attribute("coordinate_transformation_mode") != b"output_half_pixel":
        raise Inexpressible("moves its boxes by half a pixel")
    return to.fit(node, coordinate_transformation_mode=None)


@adapter("GridSample")
def _grid_sample(node: Node, to: Respeller) -> Sequence[Value]:
    """Before opset 20 it was for images alone, and its modes were named for two axes."""
    if to.version < 20 and node.operand(0).type.rank not in (4, None):
        raise Inexpressible("samples something other than an image")
    mode = node.attribute("mode", b"linear").removeprefix(b"bi")
    return to.fit(node, mode=b"bi" * (to.version < 20 and mode != b"nearest") + mode)


@adapter("DFT")
def _dft(node: Node, to: Respeller) -> Sequence[Value]:
    """In opset 20 its axis became an operand, with another default."""
    x, length, axis = map(node.operand, range(3))
    if to.version >= 20:
        axis = constant(np.array(node.attribute("axis", 1), np.int64))
        return to.fit(node, [x, length, axis], axis=None)
    (number,) = known(axis.ints) if axis.present else (-2,)
    return to.fit(node, [x, length], axis=ops.wrap(number, len(dims(node))))


@adapter("HammingWindow")
def _hamming_window(node: Node, to: Respeller) -> Sequence[Value]:
    if to.version < 29:
        raise Inexpressible("has coefficients of its own")
    return to.fit(node, alpha=25 / 46, beta=21 / 46)


@adapter("Scan")
def _scan(node: Node, to: Respeller) -> Sequence[Value]:
    if to.crosses(node, 9):
        raise Inexpressible("has a batch axis in opset 8 alone")
    return to.fit(node)
