"""A move for each operator: it adds that operator to a draft, with operands that suit it."""

import numpy as np
from onnx import AttributeProto, numpy_helper

from graphopt.ir import operators as ops
from tests.fuzz.draft import FLOATS, need

MOVES = {}
_WORDS = {"approximate": ["none", "tanh"], "direction": ["LEFT", "RIGHT"]}
_FAR = [2**31 - 1, 2**63 - 1, 1000000]


def move(*names):
    def register(function):
        for name in " ".join(names).split():
            MOVES[name] = lambda g, x=None, name=name: function(g, name, x)
        return function

    return register


def _attributes(g, op):
    """Random values for the attributes of an elementwise operator."""
    chosen = {}
    for name, attribute in sorted(g.schema(op).attributes.items()):
        if attribute.required or g.odds(0.6):
            floats = attribute.type == AttributeProto.FLOAT
            chosen[name] = g.choice(_WORDS.get(name, [0.125, 0.3, 1.0, 2.0] if floats else [0, 1]))
    return chosen


@move(*sorted(ops.UNARY), "IsInf IsNaN")
def _unary(g, op, x):
    return g.add(op, x or g.take(op), **_attributes(g, op))


@move(*sorted(ops.BROADCASTING | ops.COMPARISONS))
def _binary(g, op, x):
    x = x or g.take(op)
    if op == "Pow" and g.odds(0.7):
        type = g.choice([x.type, g.choice(g.types(op, 1))])
        exponents = [0, 1, 2, 3, 4, 5, *([-1, -0.5, 0.5, 1.5] if type in FLOATS else [])]
        others = [g.constant(g.choice(exponents), type)]
    elif op in ("BitShift", "Div", "Mod", "Pow") and x.type not in FLOATS:
        others = [g.partner(x, within=(-7, -1) if x.type[0] == "i" and g.odds(0.3) else (1, 7))]
    elif op in ("GeGLU", "SwiGLU"):
        others = [g.leaf(x.dims, x.type)]
    else:
        count = g.randint(0, 3) if op in ("Max", "Mean", "Min", "Sum") else 1
        others = [g.partner(x) for _ in range(count)]
    swapped = op != "PRelu" and all(y.type == x.type for y in others) and g.odds(0.3)
    return g.add(op, *[x, *others][:: -1 if swapped else 1], **_attributes(g, op))


@move("Where")
def _where(g, op, x):
    x = x or g.take(op, types=g.types(op, 1))
    test = g.add("Less", x, g.partner(x)) if g.odds(0.5) else g.partner(x, "bool")
    return g.add(op, test, *g.sample([x, g.partner(x)], 2))


@move("Cast CastLike")
def _cast(g, op, x):
    x, type = x or g.take(), g.choice(g.types(op))
    return g.cast(x, type) if op == "Cast" else g.add(op, x, g.leaf([], type))


@move("Clip")
def _clip(g, op, x):
    x = x or g.take(op)
    bounds = [g.maybe(float(g.choice(each)), 0.7) for each in ([0, 0, 1, 2], [0, 1, 1, 6])]
    if g.opset >= 11 and g.odds(0.3):
        bounds[g.randrange(2)] = g.leaf([], x.type, (-2, 2))
    return g.add(op, x, min=bounds[0], max=bounds[1])


@move("Dropout")
def _dropout(g, op, x):
    return g.add(op, x or g.take(op), outputs=g.randint(1, 2))[0]


def length(g, x, axis, scalar=False):
    """An axis's size as the graph computes it, in one of the ways that exporters do."""
    axis %= x.rank
    if scalar or g.odds(0.4):
        size = g.add("Gather", g.add("Shape", x), g.constant(g.spelled(axis, x.rank)))
        return size if scalar else g.add("Unsqueeze", size, axes=[0])
    if g.opset >= 15 and g.odds(0.5):
        return g.add("Shape", x, start=axis, end=axis + 1)
    return g.add("Slice", g.add("Shape", x), starts=[axis], ends=[axis + 1])


def vector(g, items):
    """Numbers and computed sizes, as one tensor or a plain list."""
    if all(isinstance(item, int) for item in items):
        return items
    parts = [g.constant([item]) if isinstance(item, int) else item for item in items]
    return g.add("Concat", *parts, axis=0)


def size_of(g, x, axis):
    is_fixed = len(set(x.dims[axis])) == 1
    return x.size(axis) if is_fixed and g.odds(0.8) else length(g, x, axis)


@move("Reshape")
def _reshape(g, op, x):
    x = x or g.take(op)
    cut = g.randint(0, x.rank)
    rest = list(range(cut, x.rank))
    target = [0 if g.odds(0.4) else size_of(g, x, axis) for axis in range(cut)]
    if len(rest) > 1 and g.odds(0.5):
        both = (length(g, x, rest.pop(0)) for _ in range(2))
        target.append(-1 if g.odds(0.6) else g.add("Mul", *both))
    elif rest:
        sizes = x.dims[rest.pop(0)]
        factor = g.choice([f for f in (1, 2, 3, 4, 8) if not any(size % f for size in sizes)])
        target += g.sample([factor, -1], 2)
    if g.odds(0.2):
        g.shuffle(rest)
    target += [size_of(g, x, axis) for axis in rest] or [1] * g.odds(0.3)
    allowzero = g.maybe(1, 0.3) if g.opset >= 14 and 0 not in target else None
    return g.add(op, x, shape=vector(g, target), allowzero=allowzero)


@move("Flatten")
def _flatten(g, op, x):
    x = x or g.take(op, range(1, 7))
    return g.add(op, x, axis=x.rank if g.odds(0.15) else g.axis(x.rank))


@move("Unsqueeze")
def _unsqueeze(g, op, x):
    x, count = x or g.take(op), g.randint(1, 2)
    chosen = g.sample(range(x.rank + count), count)
    return g.add(op, x, axes=[g.spelled(axis, x.rank + count) for axis in chosen])


@move("Squeeze")
def _squeeze(g, op, x):
    x = x or g.take(op)
    if g.fixed(1) not in x.dims:
        x = MOVES[g.choice(["Unsqueeze", "ReduceSum"])](g, x)
    ones = [g.spelled(axis, x.rank) for axis, dim in enumerate(x.dims) if dim == g.fixed(1)]
    need(ones)
    return g.add(op, x, axes=g.maybe(g.sample(ones, g.randint(1, len(ones))), 0.85))


@move("Expand")
def _expand(g, op, x):
    x = x or g.take(op)
    if g.odds(0.4):
        return g.add(op, x, g.add("Shape", g.partner(x)))
    target = [
        g.randint(1, 5) if dim == g.fixed(1) else 1 if g.odds(0.5) else size_of(g, x, axis)
        for axis, dim in enumerate(x.dims)
    ]
    return g.add(op, x, shape=vector(g, [g.randint(1, 3)] * g.odds(0.5) + target))


@move("Tile")
def _tile(g, op, x):
    x = x or g.take(op, range(1, 7))
    return g.add(op, x, repeats=g.choices([0, 1, 2, 3], [1, 20, 6, 3], k=x.rank))


@move("DepthToSpace SpaceToDepth")
def _pixel_shuffle(g, op, x):
    """The image is tiled, so that it has whole blocks at any size."""
    x, block = x or g.take(op, [4], ["float32", "float64"]), g.randint(1, 3)
    need(x.rank == 4)
    repeats = [1, block**2, 1, 1] if op == "DepthToSpace" else [1, 1, block, block]
    tiled = g.add("Tile", x, repeats=repeats)
    mode = g.choice(["CRD", "DCR"]) if op == "DepthToSpace" and g.opset >= 11 else None
    return g.add(op, g.add("Add", tiled, g.partner(tiled)), blocksize=block, mode=mode)


@move("Transpose")
def _transpose(g, op, x):
    x = x or g.take(op, range(2, 7))
    return g.add(op, x, perm=g.maybe(g.sample(range(x.rank), x.rank), 0.85))


@move("Slice")
def _slice(g, op, x):
    x = x or g.take(op, range(1, 7))
    axes, starts, ends, strides = g.axes(x.rank, 2), [], [], []
    for axis in axes:
        size = max(x.dims[axis])
        stride = g.choice([1, 1, 1, 1, 2, 3, -1, -1, -2]) if g.opset >= 10 else 1
        low = g.choice([0, 0, 1, 2, size // 2, -size, -size - 2, -2, -(2**63)])
        high = g.choice([size, size - 1, size + 3, size // 2 + 1, -1, *_FAR])
        if g.opset >= 10 and g.odds(0.2):
            other = g.choice([x, *(y for y in g.pool if y.rank)])
            high = g.add("Sub", length(g, other, g.axis(other.rank)), g.constant([g.randint(0, 2)]))
        starts.append(low if stride > 0 else high)
        ends.append(high if stride > 0 else low)
        strides.append(stride)
    strides = g.maybe(strides, 0.3 * (g.opset >= 10)) if set(strides) == {1} else strides
    return g.add(op, x, starts=vector(g, starts), ends=vector(g, ends), axes=axes, steps=strides)


def pieces(g, size):
    cuts = sorted(g.randint(0, size) for _ in range(g.randint(0, 3)))
    return [end - start for start, end in zip([0, *cuts], [*cuts, size], strict=True)]


@move("Split")
def _split(g, op, x):
    x = x or g.take(op, range(1, 7))
    axis, count = g.axis(x.rank), g.randint(1, 3)
    if g.odds(0.4):
        return g.add(op, x, axis=axis, outputs=count, num_outputs=g.maybe(count, g.opset >= 18))
    if len(set(x.dims[axis])) > 1:
        rest = g.add("Sub", length(g, x, axis), g.constant([1]))
        return g.add(op, x, axis=axis, outputs=2, split=vector(g, [1, rest]))
    sizes = pieces(g, x.size(axis))
    return g.add(op, x, axis=axis, outputs=len(sizes), split=sizes)


def beside(g, x, axis):
    """A tensor that can be joined to `x` along an axis."""
    dims = x.dims
    dims[axis] = g.dim([0, 1, 2, 3, 8, 17])
    return g.choice([x, g.leaf(dims, x.type), g.input(dims, x.type)])


@move("Concat")
def _concat(g, op, x):
    x = x or g.take(op, range(1, 7))
    axis = g.axis(x.rank)
    parts = [x, *(beside(g, x, axis) for _ in range(g.choice([0, 1, 1, 1, 2, 3])))]
    return g.add(op, *g.sample(parts, len(parts)), axis=axis)


@move("Pad")
def _pad(g, op, x):
    x = x or g.take(op, range(1, 7))
    mode = g.choice([None, None, "constant", "edge", "reflect", *["wrap"] * (g.opset >= 19)])
    axes = g.axes(x.rank) if g.opset >= 18 and g.odds(0.4) else None
    amounts = [0, 0, 0, 1, 2, 3, *[-1] * g.odds(0.3)]
    pads = g.choices(amounts, k=2 * len(axes or x.dims))
    fill = {"value" if g.opset < 11 else "constant_value": g.maybe(g.choice([0.0, -0.0, 2.0]))}
    return g.add(op, x, pads=pads, mode=mode, axes=axes, **fill)


@move("Gather GatherElements")
def _gather(g, op, x):
    x = x or g.take(op, range(1, 5))
    axis, type = g.axis(x.rank), g.choice(["int64", "int32"])
    size = min(x.dims[axis])
    need(size)
    if op == "Gather":
        dims = [g.dim([1, 2, 3, 17]) for _ in range(g.randint(0, 2))]
    else:
        dims = [g.fixed(min(*dim, 2)) if g.odds(0.2) else dim for dim in x.dims]
        dims[axis] = g.dim([1, 2, 3, 17])
    return g.add(op, x, g.leaf(dims, type, (-size * (g.opset >= 11), size - 1)), axis=axis)


@move("Trilu")
def _trilu(g, op, x):
    x = x or g.take(op, range(2, 7))
    return g.add(op, x, g.maybe(g.leaf([], "int64", (-3, 3))), upper=g.maybe(g.randint(0, 1)))


@move("Range")
def _range(g, op, x):
    x = x or g.take("Abs", range(1, 7))
    need(x.rank)
    size, stride = length(g, x, -1, scalar=True), g.choice([1, 1, 1, 2, -1, -3])
    start = g.choice([g.constant(0), g.constant(0), g.constant(-2), size])
    limit = g.add("Add", start, g.add("Mul", size, g.constant(stride)))
    return g.add("Add", x, g.cast(g.add(op, start, limit, g.constant(stride)), x.type))


@move("ConstantOfShape")
def _constant_of_shape(g, op, x):
    x = x or g.take("Add")
    fill = numpy_helper.from_array(np.array([g.choice([0, 1, 3])], x.arrays[0].dtype))
    made = g.add(op, g.add("Shape", g.choice([x, g.partner(x)])), value=fill)
    return g.add("Concat", x, made, axis=0) if g.odds(0.3) else g.add("Mul", made, x)


@move(*sorted(ops.REDUCTIONS))
def _reduce(g, op, x):
    x = x or g.take(op, range(1, 7))
    axes = g.maybe(g.axes(x.rank), 0.85)
    can_skip = "noop_with_empty_axes" in g.schema(op).attributes
    idle = g.maybe(1, 0.4 * can_skip)
    return g.add(op, x, axes=axes, keepdims=g.choice([None, 0, 1]), noop_with_empty_axes=idle)


@move("GlobalAveragePool GlobalMaxPool")
def _pool(g, op, x):
    return g.add(op, x or g.take(op, range(3, 6)))


@move("Softmax LogSoftmax LpNormalization")
def _along_an_axis(g, op, x):
    x = x or g.take(op, range(1, 7))
    return g.add(op, x, axis=g.maybe(g.axis(x.rank), 0.7), p=g.maybe(1, 0.5 * (op[1] == "p")))


@move("MeanVarianceNormalization")
def _mean_variance(g, op, x):
    x = x or g.take(op, range(2, 6))
    return g.add(op, x, axes=g.maybe(g.axes(x.rank), 0.5 if x.rank == 4 else 1))


@move("LayerNormalization RMSNormalization")
def _layer_norm(g, op, x):
    x = x or g.take(op, range(1, 6))
    axis, is_layer = g.axis(x.rank) if g.odds(0.4) else -1, op[0] == "L"
    weights = [g.leaf(x.dims[axis:], x.type) for _ in range(1 + (is_layer and g.odds(0.6)))]
    count = g.choice([1, 1, 3]) if is_layer else 1
    results = g.add(op, x, *weights, axis=axis, epsilon=g.maybe(0.01), outputs=count)
    return results[: g.choice([1, 3])]


@move("InstanceNormalization GroupNormalization BatchNormalization")
def _channel_norm(g, op, x):
    x = x or g.take(op, range(2 if op[0] == "B" else 3, 6))
    need(x.rank > 1)
    weights, groups = [g.leaf(x.dims[1:2], x.type) for _ in range(2)], None
    if op[0] == "B":
        weights += [g.leaf(x.dims[1:2], x.type, each) for each in (None, (0.1, 2))]
    if op[0] == "G":
        groups = g.choice([count for count in (1, 2, 3, 4) if x.size(1) % count == 0])
    return g.add(op, x, *weights, epsilon=g.maybe(0.01), num_groups=groups)


@move("MatMul")
def _matmul(g, op, x):
    x = x or g.take(op, range(2, 5), ["float32", "float32", "float16", "float64"])
    need(x.rank)
    return g.add(op, x, g.weight([x.size(-1), g.randint(1, 9)], x.type, (-1, 1)))


@move("Gemm")
def _gemm(g, op, x):
    x = x or g.take(op, [2], ["float32", "float32", "float16", "float64"])
    need(x.rank == 2)
    plain, width = g.odds(0.5), g.randint(1, 9)
    flip_a, flip_b = (0 if plain else g.randint(0, 1) for _ in range(2))
    weight = g.weight([x.size(1 - flip_a), width][:: -1 if flip_b else 1], x.type, (-1, 1))
    bias = g.weight(g.choice([[width], [width], [1, width], [], [1]]), x.type, (-1, 1))
    scales = {name: g.maybe(0.5, 0.5 * (not plain)) for name in ("alpha", "beta")}
    bias = g.maybe(bias, 1 if g.opset < 11 else 0.7)
    return g.add(op, x, weight, bias, transA=flip_a, transB=flip_b, **scales)


@move("Conv ConvTranspose")
def _conv(g, op, x):
    x = x or g.take(op, [3, 4], ["float32"])
    need(x.rank > 2 and all(array.size for array in x.arrays))
    groups = g.choice([count for count in (1, 1, 2, 3) if x.size(1) % count == 0])
    each, window = g.randint(1, 3), g.choices([1, 2, 3], k=x.rank - 2)
    shape = [each * groups, x.size(1) // groups] if op == "Conv" else [x.size(1), each]
    weight = g.weight([*shape, *window], x.type, (-1, 1))
    bias = g.maybe(g.weight([each * groups], x.type, (-1, 1)))
    pads = g.maybe(g.choices([0, 1], k=2 * len(window)))
    strides = g.maybe(g.choices([1, 2], k=len(window)))
    return g.add(op, x, weight, bias, group=groups, pads=pads, strides=strides)
