"""Shape rules. Each holds on every run in which its operator succeeds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.infer.registry import TYPE_RULES
from graphopt.ir.infer.schemas import infer_from_schema
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, dims, known
from graphopt.ir.scalar import Expr
from graphopt.ir.types import (
    MAX_RANK,
    Shape,
    Type,
    agreed,
    broadcast_shapes,
    fresh_dim,
    fresh_shape,
)
from graphopt.ir.windows import Window, windows

rule = TYPE_RULES.on


def _like(node: Node, shape: Sequence[Expr]) -> Type:
    return Type(node.operand(0).dtype, tuple(shape))


def _broadcast(values: Sequence[Value]) -> Shape | None:
    shapes = [value.shape for value in values if value.shape is not None]
    return broadcast_shapes(shapes) if shapes and len(shapes) == len(values) else None


def shape_operand(value: Value) -> Shape:
    """The elements of a tensor of sizes, with a fresh dim for each if they are not known."""
    if value.type.values is not None:
        return value.type.values
    shape = known(value.type.static_shape)
    if len(shape) != 1 or shape[0] > MAX_RANK:
        raise NotKnown
    return fresh_shape(shape[0])


@rule(*ops.UNARY, "Clip", "CumSum", "Hardmax", "LogSoftmax", "Softmax", "Trilu")
@rule("InstanceNormalization", "GroupNormalization", "LpNormalization", "LRN")
@rule("MeanVarianceNormalization", "ScatterElements", "ScatterND")
def _same(node: Node) -> Type:
    type = node.operand(0).type
    return Type(type.dtype, type.shape, is_sequence=type.is_sequence)


@rule(*ops.BROADCASTING - {"PRelu"})
def _elementwise(node: Node) -> Type:
    return Type(node.operand(0).dtype, _broadcast(node.operands))


@rule("PRelu")
def _prelu(node: Node) -> Type:
    """onnxruntime lets the slope widen the result, but loads the model as if it could not.

    Where the two differ, neither shape is safe to build on.
    """
    x, shape = node.operand(0), _broadcast(node.operands)
    if shape is None or len(shape) != x.type.rank:
        return Type(x.dtype)
    pairs = zip(dims(node), shape, strict=True)
    return Type(x.dtype, None if any(a is sc.ONE and b is not a for a, b in pairs) else shape)


@rule(*ops.COMPARISONS, "IsInf", "IsNaN")
def _predicate(node: Node) -> Type:
    return Type(dtypes.BOOL, _broadcast(node.operands))


@rule("Where")
def _where(node: Node) -> Type:
    return Type(node.operand(1).dtype, _broadcast(node.operands))


@rule("Cast")
def _cast(node: Node) -> Type:
    return Type(dtypes.from_code(node.attribute("to", 0)), node.operand(0).shape)


@rule("CastLike")
def _cast_like(node: Node) -> Type:
    return Type(node.operand(1).dtype, node.operand(0).shape)


@rule("RMSNormalization")
def _rms_normalization(node: Node) -> Type:
    return Type(node.operand(1).dtype, node.operand(0).shape)


@rule("LayerNormalization")
def _layer_normalization(node: Node) -> Sequence[Type]:
    shape, axis = dims(node), ops.axis_of(node, -1)
    stash = dtypes.from_code(node.attribute("stash_type", 1))
    statistic = Type(stash, shape[:axis] + (sc.ONE,) * (len(shape) - axis))
    return _like(node, shape), statistic, statistic


def shape_window(node: Node) -> slice:
    return slice(node.attribute("start", 0), node.attribute("end"))


@rule("Shape")
def _shape(node: Node) -> Type:
    return Type(dtypes.INT64, (sc.const(len(dims(node)[shape_window(node)])),))


@rule("Size")
def _size(node: Node) -> Type:
    return Type(dtypes.INT64, ())


@rule("Reshape")
def _reshape(node: Node) -> Type:
    source, target = node.operand(0).shape, list(shape_operand(node.operand(1)))
    if node.operand(1).type.values is None:
        return _like(node, target)
    if any(size.lo < 0 and size.static != -1 for size in target):
        return _like(node, [size if size.lo > 0 else fresh_dim() for size in target])
    total = None if source is None else sc.product(source)
    if not node.attribute("allowzero", 0):
        target = [_stated_size(source, target, axis) for axis in range(len(target))]
    rest = sc.product(size for size in target if size.static != -1)
    missing = fresh_dim() if total is None or rest is sc.ZERO else total // rest
    return _like(node, [missing if size.static == -1 else size for size in target])


def _stated_size(source: Shape | None, target: Sequence[Expr], axis: int) -> Expr:
    """A 0 in a Reshape's target copies the source's dim, and that goes for a computed 0 too."""
    size = target[axis]
    if size.lo != 0 or (source is not None and axis >= len(source)):
        return size
    if source is None:
        return fresh_dim()
    if size is sc.ZERO:
        return source[axis]
    if _vanishes_with(size, source[axis]):
        return size
    # An empty source cannot take a copied dim unless a second size is 0. That case is given up:
    # it would make the batch and length of every transformer unknown (see docs/limits.md).
    if sc.const(-1) not in target and _vanishes_with(size, sc.product(source)):
        return size
    return sc.where(sc.eq(size, 0), source[axis], size)


def _vanishes_with(size: Expr, other: Expr) -> bool:
    """Whether `other` is 0 whenever `size` is."""
    if other % size is sc.ZERO:
        return True
    if size.op in ("product", "broadcast") or (size.op == "sum" and len(sc.terms_of(size)) == 1):
        return all(part.lo > 0 or _vanishes_with(part, other) for part in size.args)
    try:
        return sc.substitute(other, {size: sc.ZERO}) is sc.ZERO
    except ZeroDivisionError:
        return False


@rule("Flatten")
def _flatten(node: Node) -> Type:
    shape, axis = dims(node), node.attribute("axis", 1)
    return _like(node, (sc.product(shape[:axis]), sc.product(shape[axis:])))


@rule("Squeeze")
def _squeeze(node: Node) -> Type:
    shape = dims(node)
    if axes := ops.int_argument(node, "axes", 1):
        gone = {ops.wrap(axis, len(shape)) for axis in axes}
        return _like(node, [size for axis, size in enumerate(shape) if axis not in gone])
    if axes is not None or any(not size.is_const and size.lo <= 1 for size in shape):
        return Type(node.operand(0).dtype)
    return _like(node, [size for size in shape if size is not sc.ONE])


@rule("Unsqueeze")
def _unsqueeze(node: Node) -> Type:
    shape, axes = list(dims(node)), known(ops.int_argument(node, "axes", 1))
    for axis in sorted([ops.wrap(axis, len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, sc.ONE)
    return _like(node, shape)


@rule("Transpose")
def _transpose(node: Node) -> Type:
    shape, order = dims(node), ops.permutation(node)
    if len(order) != len(shape):
        raise NotKnown
    return _like(node, [shape[axis] for axis in order])


@rule("Expand")
def _expand(node: Node) -> Type:
    return _like(node, broadcast_shapes([dims(node), _sizes(node.operand(1))]))


def _sizes(value: Value) -> Shape:
    return tuple(sc.maximum(size, 0) for size in shape_operand(value))


@rule("ConstantOfShape")
def _constant_of_shape(node: Node) -> Type:
    fill = node.attribute("value")
    return Type(dtypes.FLOAT32 if fill is None else fill.dtype, _sizes(node.operand(0)))


@rule("Tile")
def _tile(node: Node) -> Type:
    shape, repeats = dims(node), _sizes(node.operand(1))
    if len(shape) != len(repeats):
        raise NotKnown
    return _like(node, list(map(sc.mul, shape, repeats)))


@rule("DepthToSpace", "SpaceToDepth")
def _pixel_shuffle(node: Node) -> Type:
    block = node.attribute("blocksize", 0)
    if len(dims(node)) != 4 or block < 1:
        raise NotKnown
    batch, channels, *sizes = dims(node)
    if node.kind == "DepthToSpace":
        return _like(node, [batch, channels // block**2, *(size * block for size in sizes)])
    return _like(node, [batch, channels * block**2, *(size // block for size in sizes)])


@rule("Range")
def _range(node: Node) -> Type:
    start, limit, delta = (known(value.type.values)[0] for value in node.operands)
    step = known(delta.static)
    span = limit - start if step > 0 else start - limit
    return _like(node, [sc.ceil_div(sc.maximum(span, 0), abs(step))])


@rule("Concat")
def _concat(node: Node) -> Type:
    shapes, axis = [known(value.shape) for value in node.operands], ops.axis_of(node)
    if len(set(map(len, shapes))) > 1:
        raise NotKnown
    columns = enumerate(zip(*shapes, strict=True))
    return _like(node, [sc.add_all(sizes) if i == axis else agreed(sizes) for i, sizes in columns])


@rule("Split")
def _split(node: Node) -> Sequence[Type]:
    shape, axis = dims(node), ops.axis_of(node)
    sizes = [sc.maximum(size, 0) for size in ops.split_sizes(node)]
    return [_like(node, (*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]


@rule("Slice")
def _slice(node: Node) -> Type:
    try:
        return _like(node, [run.length for run in ops.slice_runs(node)])
    except NotKnown:
        shape = dims(node)
        axes = ops.int_argument(node, "axes", 3) or range(len(shape_operand(node.operand(1))))
        cut = {ops.wrap(axis, len(shape)) for axis in axes}
        return _like(node, [fresh_dim() if i in cut else size for i, size in enumerate(shape)])


@rule("Pad")
def _pad(node: Node) -> Type:
    pairs = zip(dims(node), ops.paddings(node), strict=True)
    return _like(node, [sc.maximum(size + before + after, 0) for size, (before, after) in pairs])


@rule("Gather")
def _gather(node: Node) -> Type:
    shape, axis = dims(node), ops.axis_of(node)
    return _like(node, (*shape[:axis], *dims(node, 1), *shape[axis + 1 :]))


@rule("GatherElements")
def _gather_elements(node: Node) -> Type:
    return _like(node, dims(node, 1))


@rule("NonZero")
def _non_zero(node: Node) -> Type:
    """For a scalar, the standard has no row of indices and onnxruntime has one."""
    rank = node.operand(0).type.rank
    return Type(dtypes.INT64, (sc.const(rank) if rank else fresh_dim(), fresh_dim()))


@rule(*ops.REDUCTIONS)
def _reduce(node: Node) -> Type:
    axes, keep = ops.reduced_axes(node), node.attribute("keepdims", 1)
    sizes = enumerate(dims(node))
    return _like(node, [sc.ONE if i in axes else d for i, d in sizes if keep or i not in axes])


@rule("MatMul", "MatMulInteger")
def _matmul(node: Node) -> Type:
    left, right = dims(node), dims(node, 1)
    batch = broadcast_shapes([left[:-2], right[:-2]])
    dtype = node.operand(0).dtype if node.kind == "MatMul" else dtypes.INT32
    return Type(dtype, (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ())))


@rule("Einsum")
def _einsum(node: Node) -> Type:
    """Operands broadcast along each label, which onnx's own inference overlooks."""
    try:
        terms, result = ops.einsum_labels(node)
    except NotKnown:
        rank = known(next(iter(infer_from_schema(node)), Type()).rank)
        return _like(node, fresh_shape(rank))
    sizes = [pair for i, term in enumerate(terms) for pair in zip(term, dims(node, i), strict=True)]
    return _like(
        node, [sc.broadcast(*(d for name, d in sizes if name == label)) for label in result]
    )


@rule("Attention")
def _attention(node: Node) -> Sequence[Type]:
    """onnx's own inference takes some dynamic sizes for 0."""

    def by_head(index: int, count: str) -> Shape:
        shape = dims(node, index)
        if len(shape) == 4:
            return shape
        heads = node.attribute(count, 0)
        if len(shape) != 3 or heads <= 0:
            raise NotKnown
        return shape[0], sc.const(heads), shape[1], shape[2] // heads

    batch, heads, queries, _ = by_head(0, "q_num_heads")
    _, shared, keys, depth = by_head(1, "kv_num_heads")
    width = by_head(2, "kv_num_heads")[3]
    if node.operand(4).present:
        past = node.operand(4).shape or ()
        keys += past[2] if len(past) == 4 else fresh_dim()
    joined = len(dims(node)) == 3
    return (
        _like(node, (batch, queries, heads * width) if joined else (batch, heads, queries, width)),
        _like(node, (batch, shared, keys, depth)),
        Type(node.operand(2).dtype, (batch, shared, keys, width)),
        _like(node, (batch, heads, queries, keys)),
    )


@rule("ConvTranspose")
def _conv_transpose(node: Node) -> Type:
    with suppress(NotKnown):
        frame, extra = windows(node), node.attribute("output_padding") or (0,) * len(dims(node)[2:])
        if "output_shape" not in node.attributes and len(extra) == len(frame):
            sizes = (
                sc.maximum((w.size - 1) * w.stride + w.span + more - w.before - w.after, 0)
                for w, more in zip(frame, extra, strict=True)
            )
            width = dims(node, 1)[1] * node.attribute("group", 1)
            return _like(node, (dims(node)[0], width, *sizes))
    # onnx's inference stops short of an axis that `output_shape` shrinks, and so loses rank.
    found = infer_from_schema(node)[0]
    return found if found.rank == node.operand(0).type.rank else Type(node.operand(0).dtype)


def _places(window: Window, node: Node) -> Expr:
    room, stride = window.room, window.stride
    if node.attribute("ceil_mode"):
        if not sc.is_nonnegative(window.span - window.after - stride):
            return fresh_dim()  # the last window may start in the padding; releases differ on that
        room += stride - 1
    if node.kind == "Conv" or window.always_fits:
        # It fails without room for one window. Saying so keeps products of quotients positive; at
        # a stride of 1 it would only hide that the size is the input's.
        return sc.maximum(room // stride + 1, int(stride > 1 and not room.is_const))
    # onnxruntime's quotient is truncated, so it still pools an image that is a little too small.
    least = 0 if node.attribute("ceil_mode") else sc.clamp(room + stride, 0, 1)
    return sc.maximum(room // stride + 1, least)


@rule("Conv", "MaxPool", "AveragePool", "LpPool")
def _window(node: Node) -> Sequence[Type]:
    shape = dims(node)
    if len(shape) < 3:
        raise NotKnown
    channels = dims(node, 1)[:1] if node.kind == "Conv" else shape[1:2]
    try:
        spatial = [_places(window, node) for window in windows(node)]
    except NotKnown:
        spatial = [fresh_dim() for _ in shape[2:]]
    result = (shape[0], *channels, *spatial)
    return _like(node, result), Type(dtypes.INT64, result)


@rule("Resize", "Upsample")
def _resize(node: Node) -> Type | Sequence[Type]:
    shape, sizes = dims(node), node.operand(3).type.values
    scales = node.operand(2 if node.op.version >= 11 else 1).tensor
    policy = node.attribute("keep_aspect_ratio_policy", b"stretch")
    if "axes" in node.attributes or policy != b"stretch":
        return infer_from_schema(node)
    if sizes and len(sizes) == len(shape):
        return _like(node, [sc.maximum(size, 0) for size in sizes])
    if scales is None or scales.shape != (len(shape),):
        raise NotKnown
    if node.attribute("coordinate_transformation_mode") == b"tf_crop_and_resize":
        raise NotKnown
    pairs = zip(shape, scales.array().tolist(), strict=True)
    return _like(node, [_scaled(size, scale) for size, scale in pairs])


def _scaled(size: Expr, scale: float) -> Expr:
    """onnxruntime multiplies in float32, where only a power of two is exact for any size."""
    if not 2**-16 <= scale <= 2**16:
        return fresh_dim()
    if math.frexp(scale)[0] == 0.5:
        return size * int(scale) if scale >= 1 else size // int(1 / scale)
    if size.is_const and int(np.float32(int(size)) * np.float32(scale)) == int(int(size) * scale):
        return sc.const(int(int(size) * scale))
    return fresh_dim()


@rule("TensorList", "SequenceEmpty")
def _tensor_list(node: Node) -> Type:
    dtype = (
        node.operands[0].dtype if node.operands else dtypes.from_code(node.attribute("dtype", 1))
    )
    return Type(dtype, is_sequence=True)
