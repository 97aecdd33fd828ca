"""Moves that add what the passes and the planner look for, and near misses of it."""

import math
from itertools import pairwise

import numpy as np
import onnx.parser
from onnx import helper

from graphopt.ir.dtypes import BFLOAT16
from tests.fuzz import steps
from tests.fuzz.draft import need
from tests.fuzz.operators import MOVES, beside, length, pieces, size_of, vector

PATTERNS = {}
_VIEW = "Reshape|Reshape|Flatten|Squeeze|Unsqueeze"
# Each word is a choice of moves, and each move builds on the one before.
_CHAINS = f"""
    {_VIEW} {_VIEW}
    {_VIEW} {_VIEW} {_VIEW}
    Expand|Unsqueeze Expand
    Expand Add|Mul|Max|Less|Where|Div|Sum|And
    Transpose Transpose
    Transpose Relu|Cast|Clip|Mul|Tanh Transpose
    Transpose Add|Mul|ReduceSum|Softmax
    Reshape|Flatten Transpose Reshape
    Slice Slice
    Concat Slice|Split|Concat
    Gather Unsqueeze
    Pad Pad
    Concat Concat
    Expand Expand
    Cast Cast
    Cast Cast Cast
    Clip|Relu Clip|Relu
    ReduceSum|ReduceMax|ReduceMean|ReduceL2 Squeeze
    ReduceSum|ReduceMax|ReduceMean Add|Sqrt|Expand ReduceSum|ReduceMin|Softmax
"""


def pattern(function):
    PATTERNS[function.__name__.strip("_")] = function
    return function


def _chain(words):
    def chain(g):
        x = None
        for word in words:
            x = MOVES[g.choice(word.split("|"))](g, x)
            x = g.choice(x) if isinstance(x, list) else x
            if g.odds(0.1):
                g.pool.append(x)  # a second reader keeps a rule from applying
        return x

    return chain


PATTERNS |= {line.strip(): _chain(line.split()) for line in _CHAINS.strip().splitlines()}


def _filled(g, x, number):
    """A constant of one number, in a shape that may or may not stretch `x`."""
    filled = g.constant(number, x.type)
    if g.odds(0.3):
        return g.add("Expand", filled, g.add("Shape", g.choice([x, g.partner(x)])))
    return g.constant([[number] * g.randint(1, 2)], x.type) if g.odds(0.3) else filled


@pattern
def _neutral_operand(g):
    op = g.choice("Add Add Sub Sub Mul Div Pow And Or Xor".split())
    x = g.take(op)
    number = g.choice([0.0, -0.0] if op in ("Add", "Sub") else [0, 1, 1])
    return g.add(op, *[x, _filled(g, x, number)][:: g.choice([1, 1, -1])])


@pattern
def _twice(g):
    op = g.choice("Neg Not BitwiseNot Abs Ceil Floor Relu Round Sign".split())
    x = g.take(op)
    return g.add(op, g.add(op, x)) if g.odds(0.7) else g.add("Max", g.add(op, x), g.add(op, x))


@pattern
def _two_constants(g):
    x, op = g.take(types=["int32", "int64", "uint8", "float32"]), g.choice(["Add", "Mul"])
    return g.add(op, g.add(op, x, g.weight([], x.type)), g.weight(g.choice([[], [1]]), x.type))


@pattern
def _negated_operand(g):
    x = g.take("Neg")
    return g.add(g.choice(["Add", "Sub"]), g.partner(x), g.add("Neg", x))


@pattern
def _decided_where(g):
    x = g.take("Add")
    test = g.partner(x, "bool")
    test = g.add("Not", test) if g.odds(0.5) else _filled(g, test, g.odds(0.5))
    return g.add("Where", test, x, g.choice([x, g.partner(x), g.partner(x)]))


@pattern
def _constant_operands(g):
    x = g.take("Add")
    made = MOVES[g.choice("Add Cast Mul Neg Sqrt Tile Transpose Expand".split())](
        g, g.weight([1, 1], x.type)
    )
    return g.add("Add", x, g.cast(made, x.type))


@pattern
def _split_and_join(g):
    x = g.take(ranks=range(1, 7))
    axis = g.axis(x.rank)
    sizes = pieces(g, x.size(axis))
    if g.odds(0.5):
        parts = g.add("Split", x, axis=axis, split=sizes, outputs=len(sizes))
    else:
        ends = [sum(sizes[:count]) for count in range(len(sizes) + 1)]
        cuts = pairwise(ends)
        parts = [g.add("Slice", x, starts=[a], ends=[b], axes=[axis]) for a, b in cuts]
    parts = g.choice([parts, parts, parts[::-1], [beside(g, x, axis), *parts]])
    return g.add("Concat", *parts, axis=g.spelled(axis % x.rank, x.rank))


@pattern
def _join_and_cut(g):
    x = g.take(ranks=range(1, 7))
    axis = g.axis(x.rank)
    parts = [x, beside(g, x, axis)]
    joined = g.add("Concat", *parts, axis=axis)
    sizes = [size_of(g, part, axis) for part in parts[:: g.choice([1, 1, -1])]]
    if g.odds(0.5):
        return g.add("Split", joined, axis=axis, split=vector(g, sizes), outputs=2)
    start, end = g.choice([([0], sizes[:1]), (sizes[:1], [2**63 - 1])])
    return g.add("Slice", joined, starts=vector(g, start), ends=vector(g, end), axes=[axis])


@pattern
def _nested_concat(g):
    x = g.take(ranks=range(1, 7))
    axis = g.randrange(x.rank)
    for _ in range(2):
        x = g.add("Concat", *g.sample([x, beside(g, x, axis)], 2), axis=g.spelled(axis, x.rank))
    return x


@pattern
def _padded_twice(g):
    x, fills = g.take("Pad", range(1, 5)), g.sample([None, 0.0, -0.0, 2.0], 2)
    for fill in g.choice([fills, fills[:1] * 2]):
        pads = g.choices([-1, 0, 1, 2], [1, 8, 6, 3], k=2 * x.rank)
        x = g.add("Pad", x, pads=pads, **{"value" if g.opset < 11 else "constant_value": fill})
    return x


@pattern
def _product_and_bias(g):
    y = MOVES["MatMul"](g, g.take(ranks=[2], types=["float32", "float16", "float64"]))
    return g.add("Add", *g.sample([y, g.partner(y)], 2))


@pattern
def _whole_gather(g):
    x = g.take(ranks=range(1, 5))
    axis = g.axis(x.rank)
    need(0 < x.size(axis) < 100)
    indices = g.choice([list(range(x.size(axis))), [-1], 0, -1])
    y = g.add("Gather", x, g.constant(indices), axis=axis)
    return g.add("Unsqueeze", y, axes=[axis]) if y.rank < x.rank and g.odds(0.6) else y


@pattern
def _batched_transpose(g):
    x = g.take(ranks=[4])
    tail = [size_of(g, x, axis) for axis in (2, 3)]
    turned = g.add("Transpose", g.add("Reshape", x, shape=vector(g, [-1, *tail])), perm=[0, 2, 1])
    lead = [size_of(g, x, axis) for axis in g.sample([0, 1], 2)]
    return g.add("Reshape", turned, shape=vector(g, lead + tail[::-1]))


@pattern
def _batched_gemm(g):
    x = g.take(ranks=[3, 4], types=["float32", "float16"])
    y = MOVES["Gemm"](g, g.add("Reshape", x, shape=[-1, x.size(-1)]))
    lead = [size_of(g, x, axis) for axis in range(x.rank - 1)]
    return g.add("Reshape", y, shape=vector(g, [*lead, y.size(1)]))


@pattern
def _scaled_product(g):
    y = MOVES["MatMul"](g)
    if g.odds(0.6):
        y = g.add("Add", *g.sample([y, g.weight([y.size(-1)], y.type, (-1, 1))], 2))
    if g.odds(0.5):
        y = MOVES[g.choice(["Transpose", "Reshape"])](g, y)
    return g.add(g.choice(["Mul", "Div"]), *g.sample([y, g.weight([], y.type, (0.1, 3))], 2))


@pattern
def _transposed_factor(g):
    return MOVES["Gemm"](g, g.add("Transpose", g.take(ranks=[2], types=["float32"])))


@pattern
def _sibling_products(g):
    x = g.take(ranks=range(1, 5), types=["float32", "float16"])
    products = [MOVES["MatMul"](g, x) for _ in range(g.randint(2, 3))]
    return [g.add("Add", y, g.weight([y.size(-1)], y.type)) if g.odds(0.5) else y for y in products]


@pattern
def _linear_layer(g):
    """Wide and deep enough for several panels and slices, with each kind of epilogue."""
    type, heads = g.choice(["float32"] * 4 + ["float16"]), g.choice([1, 2, 3])
    depth, size = g.choice([2, 7, 16, 33, 257, 530]), g.choice([1, 5, 16, 16, 32, 48])
    pieces, width = g.choice([1, 1, 2, 3]), heads * size
    x = g.input([g.dim([1, 2, 3]), g.dim([1, 2, 5, 6, 7, 13, 30, 150]), g.fixed(depth)], type)
    numbers = g.array([depth, pieces * width], type) / np.asarray(depth**0.5, type)
    if type == "float32":
        numbers = numbers.astype(g.choice([np.float32, np.float16, BFLOAT16.numpy]))
    if g.odds(0.3):
        weight = g.add("Transpose", g.constant(numbers.T, type))
    else:
        weight = g.constant(numbers, type)
    y = g.add("MatMul", x, weight)
    y = g.add("Add", y, g.weight([pieces * width], type)) if g.odds(0.6) else y
    parts = [
        g.add("Slice", y, starts=[start], ends=[start + width], axes=[2])
        for start in range(0, pieces * width, width)
    ]
    if g.odds(0.4):
        return g.add("Mul", g.add("Sigmoid", parts[0]), parts[-1] if pieces > 1 else g.partner(y))
    by_head = (g.add("Reshape", part, shape=[0, 0, heads, size]) for part in parts)
    orders = ([0, 1, 2, 3], [0, 2, 1, 3], [0, 2, 1, 3], [0, 2, 3, 1])
    return [g.add("Transpose", part, perm=g.choice(orders)) for part in by_head]


def _convolved(g, x):
    count, depth = x.rank - 2, x.size(1)
    taps = g.choices([1, 1, 2, 3, 3, 3, 5], k=count)
    strides, dilations = (g.choices([1, 1, 1, 2, 3], k=count) for _ in range(2))
    pads = [g.randint(0, size - 1) for size in taps] * 2
    width, group = g.choice([1, 3, 5, 16, 16, 20, 32]), g.choice([1, 1, 1, 2, depth])
    width = depth if group == depth else width
    if g.odds(0.2):
        taps = [size * stride for size, stride in zip(taps, strides, strict=True)]
        op, shape, form = "ConvTranspose", [depth, width, *taps], {}
    else:
        need(depth % group == width % group == 0)
        op, shape = "Conv", [width, depth // group, *taps]
        form = {"group": group, "dilations": dilations}
    weight, bias = g.weight(shape, x.type, (-0.3, 0.3)), g.maybe(g.weight([width], x.type, (-1, 1)))
    return g.add(op, x, weight, bias, strides=strides, pads=pads, **form)


@pattern
def _plain_convolution(g):
    """Wide enough for Winograd's transforms."""
    taps = [*g.choices([1, 3], k=g.randint(0, 1)), g.choice([3, 5])]
    sides = [*[g.dim([3, 4])] * (len(taps) - 1), g.dim([16, 17, 18, 19])]
    depth, width = g.choice([16, 17, 32]), g.choice([16, 20])
    x = g.marked(g.input([g.dim([1, 2]), g.fixed(depth), *sides], "float32", (-2, 2)), 1)
    pads = [g.randint(0, size - 1) for size in taps * 2]
    y = g.add("Conv", x, g.weight([width, depth, *taps], x.type, (-0.3, 0.3)), pads=pads)
    return g.add("Tanh", y) if g.odds(0.5) else y


@pattern
def _two_towers(g):
    """Each has a batch of its own, whatever their names say."""

    def tower():
        x = g.input([g.dim([2, 3, 9]), g.fixed(16)], "float32")
        for _ in range(g.randint(1, 3)):
            x = g.add("MatMul", x, g.weight([16, 16], x.type, (-0.3, 0.3)))
            x = g.add("Mul", x, g.add("Tanh", x))
        return x

    return g.add("MatMul", tower(), g.add("Transpose", tower()))


@pattern
def _images(g):
    """Convolutions, and what keeps their layout."""
    sides = [g.dim([1, 2, 3, 7, 12, 13]) for _ in range(g.randint(1, 2))]
    dims = [g.dim([1, 2]), g.fixed(g.choice([1, 3, 8, 16, 17, 32])), *sides]
    x = g.input(dims, g.choice(["float32"] * 5 + ["float16"]), (-2, 2))
    x = _convolved(g, g.marked(x, 1))
    for step in g.choices("gate residual split pool resize mean again".split(), k=g.randint(0, 3)):
        if step == "gate":
            x = g.add("Mul", x, g.add("Sigmoid", x))
        elif step == "residual":
            x = g.add("Relu", g.add("Add", x, g.input(x.dims, x.type, (-2, 2))))
        elif step == "split":
            ends = ({"starts": [1], "ends": [99]}, {"starts": [0], "ends": [x.size(1) // 2 + 1]})
            x = g.add("Concat", *(g.add("Slice", x, axes=[1], **each) for each in ends), axis=1)
        elif step == "pool":
            taps = g.choices([2, 3], k=len(sides))
            form = {
                "pads": [g.randint(0, 1)] * 2 * len(sides),
                "strides": [g.randint(1, 2)] * len(sides),
                "ceil_mode": g.maybe(1, 0.3),
            }
            x = g.add(g.choice(["MaxPool", "AveragePool"]), x, kernel_shape=taps, **form)
        elif step == "resize":
            scales = g.constant([1, 1, *g.choices([1, 2, 0.5, 1.5], k=len(sides))], "float32")
            x = g.add("Resize", x, scales=scales, mode=g.choice(["nearest", "linear"]))
        elif step == "mean":
            x = g.add("Mul", x, g.add("GlobalAveragePool", x))
        else:
            x = _convolved(g, x)
    return x


@pattern
def _products_of_bytes(g):
    depth, width = g.choice([32, 64, 416]), g.choice([1, 7, 16, 33])
    x = g.input([g.dim([1, 2, 5, 13]), g.fixed(depth)], "uint8", (0, 255))
    weight = g.weight([depth, width], "uint8", (0, 255))
    zeros = g.weight(g.choice([[], [width]]), "uint8", (0, 255))
    y = g.add("MatMulInteger", x, weight, g.input([], "uint8", (0, 255)), g.maybe(zeros))
    return g.cast(y, "float32") if g.odds(0.5) else y


def _triangle(g, query, key):
    """A causal mask, or one that is a step off, or aligned with the other corner."""
    queries, keys = (length(g, x, 2, scalar=True) for x in (query, g.choice([query, key, key])))
    first = g.choice([g.constant(g.choice([0, 0, 0, 1, -1])), g.add("Sub", keys, queries)])
    rows = g.add("Range", first, g.add("Add", first, queries), g.constant(1))
    columns = g.add("Range", g.constant(0), keys, g.constant(1))
    compare = g.choice(["LessOrEqual"] * 4 + ["Less", "Greater"])
    return g.add(compare, columns, g.add("Unsqueeze", rows, axes=[1]))


def _masked(g, scores, query, key):
    dims = [g.fixed(1) if g.odds(0.4) else dim for dim in scores.dims[:-1]] + scores.dims[-1:]
    dims, lowest = dims[g.choice([0, 0, 1, 2]) :], float(np.finfo(scores.type).min)
    if g.odds(0.3):
        return g.add(g.choice(["Add", "Sub"]), scores, g.input(dims, scores.type, stretchy=True))
    kept = g.input(dims, "bool", stretchy=True)
    if g.odds(0.6):
        triangle = _triangle(g, query, key)
        kept = g.add("And", triangle, kept) if g.odds(0.3) else triangle
    low = g.constant(g.choice([-math.inf, lowest, -10000.0]), scores.type)
    if g.odds(0.5):
        return g.add("Add", scores, g.add("Where", kept, g.constant(0, scores.type), low))
    return g.add("Where", kept, *g.sample([scores, low], 2))


def _summed(g, a, b, equation):
    need(all(array.size for x in (a, b) for array in x.arrays))  # or onnxruntime may crash
    return g.add("Einsum", a, b, equation=equation)


def _attention_sizes(g):
    """Batch, queries and keys: mostly a few, or enough for a second block or slice on the CPU."""
    lengths = g.choice([([1, 3, 8], [1, 5, 8])] * 2 + [([17, 49], [33]), ([1, 2, 9], [65, 257])])
    queries, keys = map(g.dim, lengths)
    return g.dim([1, 2, 3]), queries, g.choice([queries, keys, keys])


@pattern
def _attention(g):
    type, copies = g.choice(["float32", "float32", "float16"]), g.choice([1, 1, 2])
    batch, queries, keys = _attention_sizes(g)
    heads, depth = g.randint(1, 3), g.choice([2, 4, 8, 16])

    def operand(count, positions, is_plain=False):
        """Values are plain, since one NaN among them would leave nothing to compare."""
        is_by_head = g.odds(0.5)
        middle = [g.fixed(count), positions][:: 1 if is_by_head else -1]
        x = g.input([batch, *middle, g.fixed(depth)], type, (-2, 2) if is_plain else None)
        x = x if is_plain else g.marked(x, 3)
        return x if is_by_head else g.add("Transpose", x, perm=[0, 2, 1, 3])

    def projected(rows):
        return g.add("MatMul", rows, g.weight([depth, depth], type, (-0.5, 0.5)))

    def repeated(x):
        wide = g.add("Expand", g.add("Unsqueeze", x, axes=[2]), shape=[1, 1, copies, 1, 1])
        target = [size_of(g, x, 0), heads * copies, size_of(g, x, 2), depth]
        return g.add("Reshape", wide, shape=vector(g, target))

    query = operand(heads * copies, queries, is_plain=g.odds(0.7))
    key, value = operand(heads, keys), operand(heads, keys, is_plain=True)
    if g.odds(0.4):
        query = projected(key) if copies == 1 and queries is keys else query
        key, value = projected(key), projected(key)
    if g.odds(0.2):
        key = g.add("Concat", key, operand(heads, queries), axis=2)
        value = g.add("Concat", value, operand(heads, queries, is_plain=True), axis=2)
    key, value = map(repeated, (key, value)) if copies > 1 else (key, value)
    scale = g.constant(g.choice([0.35, 2.0, -0.5]), type)
    query = g.add("Mul", query, scale) if g.odds(0.3) else query
    if g.odds(0.2):
        scores = _summed(g, query, key, "bhqd,bhkd->bhqk")
    else:
        scores = g.add("MatMul", query, g.add("Transpose", key, perm=[0, 1, 3, 2]))
    scores = g.add("Tanh", scores) if g.odds(0.2) else scores
    for step in g.sample(["Mul", "Div", None, None], g.randint(0, 3)):
        scores = g.add(step, scores, scale) if step else _masked(g, scores, query, key)
    weights = g.add("Softmax", scores, axis=3)
    if g.odds(0.3):
        weights = g.add("Where", g.add("IsNaN", weights), g.constant(0, type), weights)
    return g.add("MatMul", weights, value)


@pattern
def _attention_operator(g):
    batch, queries, keys = _attention_sizes(g)
    heads, copies, depth = g.randint(1, 2), g.randint(1, 3), g.choice([2, 8, 16, 20])

    def operand(count, positions):
        return g.input([batch, g.fixed(count), positions, g.fixed(depth)], "float32", (-2, 2))

    def rotated(x):
        tables = (g.weight([9, depth // 2], "float32", (-1, 1)) for _ in range(2))
        return g.add("RotaryEmbedding", x, *tables, g.input([batch, queries], "int64", (0, 8)))

    query, key, value = (operand(count, queries) for count in (heads * copies, heads, heads))
    query, key = map(rotated, (query, key)) if g.odds(0.4) else (query, key)
    past = [] if keys is queries else [operand(heads, keys), operand(heads, keys)]
    total = tuple(map(sum, zip(queries, keys, strict=True))) if past else queries
    mask = g.input([queries, total], g.choice(["bool", "float32"])) if g.odds(0.5) else None
    options = {"is_causal": g.maybe(1), "softcap": g.maybe(2.0, 0.3), "outputs": 1 + len(past)}
    return g.add("Attention", query, key, value, mask, *past, **options)


@pattern
def _einsum(g):
    x = g.take(ranks=range(1, 5), types=["float32", "float32", "float64"])
    sizes = dict(zip("abcd", x.dims, strict=False))
    first, shared = list(sizes), g.sample(list(sizes), g.randint(1, x.rank))
    sizes |= {label: g.dim([1, 2, 5]) for label in g.sample("yz", g.randint(0, 2))}
    second = [*shared, *list(sizes)[x.rank :]]
    g.shuffle(second)
    kept = [label for label in sizes if g.odds(0.3 if label in shared else 0.95)]
    g.shuffle(kept)
    equation = f"{''.join(first)},{''.join(second)}" + f"->{''.join(kept)}" * g.odds(0.8)
    other = g.leaf([sizes[label] for label in second], x.type, stretchy=True)
    return _summed(g, x, other, equation)


@pattern
def _folded_weights(g):
    op, x = g.choice(["Conv", "Conv", "ConvTranspose", "Gemm"]), None
    if op == "Conv" and g.odds(0.5):
        x = g.take(op, [3, 4], ["float32"])
        sides = [[0, 0, *g.choices([0, 1, 2], k=x.rank - 2)] for _ in range(2)]
        x = g.add("Pad", x, pads=sides[0] + sides[1], mode=g.maybe("edge", 0.2))
    y = MOVES[op](g, x)
    for _ in range(g.randint(1, 2)):
        op = g.choice("Add Sub Mul Div BatchNormalization".split())
        if op == "BatchNormalization":
            y = g.add(op, y, *(g.weight([y.size(1)], y.type, (0.2, 2)) for _ in range(4)))
        else:
            shape = g.choice([[], [y.size(1), *[1] * (y.rank - 2)], [y.size(1)]])
            y = g.add(op, *[y, g.weight(shape, y.type, (0.2, 2))][:: g.choice([1, 1, -1])])
    return y


@pattern
def _normalisation(g):
    """As exporters spell it out, which the planner turns into Welford's or the online softmax."""
    x = g.take(ranks=range(1, 6), types=["float32", "float32", "float16", "float64"])
    axes = g.axes(x.rank, 2) if g.odds(0.4) else [x.rank - 1]
    if g.odds(0.3):
        powers = g.add("Exp", g.add("Sub", x, g.add("ReduceMax", x, axes=axes)))
        return g.add("Div", powers, g.add("ReduceSum", powers, axes=axes))
    if g.odds(0.7):
        x = g.add("Sub", x, g.add("ReduceMean", x, axes=axes))
    squares = g.add("Mul", x, x) if g.odds(0.5) else g.add("Pow", x, g.constant(2, x.type))
    variance = g.add("Add", g.add("ReduceMean", squares, axes=axes), g.constant(0.01, x.type))
    return g.add("Div", x, g.add("Sqrt", variance))


@pattern
def _shape_arithmetic(g):
    x = g.take("Add", range(1, 6))
    sizes = [length(g, x, g.axis(x.rank)), g.add("ReduceProd", g.add("Shape", x))]
    for _ in range(g.randint(1, 4)):
        a, b = sizes[-1], g.choice([*sizes, g.constant([g.choice([-3, -1, 1, 2, 3, 8])])])
        op = g.choice("Add Sub Sub Mul Div Mod Min Max Neg Abs Where Size Cast".split())
        if op == "Where":
            test = g.add(g.choice(["Equal", "Less", "Greater", "GreaterOrEqual"]), a, b)
            sizes.append(g.add(op, test, g.choice(sizes), b))
        elif op == "Size":
            sizes.append(g.add("Add", g.add(op, x), a))
        elif op == "Cast":
            sizes.append(g.cast(g.cast(a, g.choice(["int32", "float32", "bool"])), "int64"))
        else:
            operands = [a] if op in ("Neg", "Abs") else g.sample([a, b], 2)
            sizes.append(g.add(op, *operands, fmod=g.maybe(1, 0.5 * (op == "Mod"))))
    if g.opset >= 10 and g.odds(0.4):
        return g.add("Slice", x, *g.sample([sizes[-1], g.choice(sizes)], 2))
    return sizes[-1] if g.odds(0.3) else g.add("Add", x, g.cast(sizes[-1], x.type))


def _body(g, text, **words):
    """A graph from text, in which each $name is made unique and each {word} is filled in."""
    return onnx.parser.parse_graph("body " + text.replace("$", g.name("b") + "_").format(**words))


def _spelled(x):
    """The type of `x` in ONNX's syntax, with its rank left open."""
    return {"float32": "float", "float64": "double"}.get(x.type, x.type) + "[]"


@pattern
def _lists(g):
    x = g.take("SequenceConstruct", range(1, 5), ["float32", "float32", "int64", "float64"])
    axis, start, split = g.axis(x.rank), g.choice(["Empty", "Construct", "Split"]), None
    if start == "Empty":
        items = g.add("SequenceEmpty", dtype=steps.code_of(x.arrays[0].dtype))
    elif start == "Construct":
        items = g.add("SequenceConstruct", x, g.leaf(x.dims, x.type))
    else:
        need(max(x.dims[axis]) < 40)
        split = g.choice([None, 2, pieces(g, max(x.dims[axis]))])
        keepdims = g.maybe(0, 0.3 * (split is None))
        items = g.add("SplitToSequence", x, split=split, axis=axis, keepdims=keepdims)

    def position():
        return g.maybe(g.leaf([], "int64", (-1, 0)) if g.odds(0.3) else g.choice([0, 1, -1]))

    for _ in range(g.randint(start == "Empty", 3)):
        items = g.add("SequenceInsert", items, g.leaf(x.dims, x.type), position=position())
    if g.odds(0.4):
        items = g.add("SequenceErase", items, position=position())
    if g.opset >= 17 and g.odds(0.4):
        text = "({T} $a, {T} $b) => ({T} $y) {{ $n = Neg($a) $y = Sub($n, $b) }}"
        other = g.choice([items, g.leaf([], x.type)])
        items = g.add("SequenceMap", items, other, body=_body(g, text, T=_spelled(x)))
    made = [g.add("SequenceLength", items)] if g.odds(0.4) else []
    if g.odds(0.4):
        return [*made, g.add("SequenceAt", items, position=position() or 0)]
    # onnxruntime would stack an empty piece of the wrong shape.
    stacked = g.maybe(1, 0 if isinstance(split, list) else 0.4)
    return [*made, g.add("ConcatFromSequence", items, axis=axis, new_axis=stacked)]


@pattern
def _branches(g):
    x = g.take(ranks=range(1, 6))
    by_size = g.add("Greater", length(g, x, g.axis(x.rank)), g.constant([4])) if g.opset > 8 else x
    test = by_size if by_size is not x and g.odds(0.4) else g.leaf([], "bool")
    outer, pool, branches, shapes = g.nodes, g.pool, {}, set()
    try:
        for side in ("then_branch", "else_branch"):
            g.nodes, g.pool, y = [], [*pool, x], x
            for _ in range(g.randint(1, 2)):
                op = g.choice("Add Mul Abs Tanh Slice Transpose Concat Pad Softmax Where".split())
                y = MOVES[op](g, y)
            shapes.add(tuple(array.shape for array in y.arrays))
            results = [y, g.add("Identity", x)]
            infos = [steps.declared(each.name, each.arrays[0]) for each in results]
            branches[side] = helper.make_graph(g.nodes, side, [], infos)
    finally:
        g.nodes, g.pool = outer, pool
    need(g.opset >= 11 or len(shapes) == 1)  # an older If's branches must give one shape
    return g.sample(g.add("If", test, outputs=2, **branches), g.randint(1, 2))


_TRIPS = [
    "$t = Mul($s, {other}) $n = Max($t, {x})",
    "$t = Neg($s) $n = Add($t, {other})",
    "$t = Cast<to = {code}>($i) $n = Sub($t, $s)",
    "$t = Abs($s) $n = Concat<axis = 0>($t, {x})",
    "$t = Add($s, $u) $n = Neg($t)",
]


@pattern
def _loops(g):
    x = g.take(ranks=range(1, 4), types=["float32", "float32", "float64"])
    words = {"T": _spelled(x), "x": x.name, "code": steps.code_of(x.arrays[0].dtype)}
    words["other"] = g.partner(x).name
    if g.opset >= 9 and g.odds(0.25):
        need(0 < min(x.dims[0]) <= max(x.dims[0]) < 40)
        text = "({T} $s, {T} $a) => ({T} $n, {T} $y) {{ $n = Max($s, $a) $y = Neg($n) }}"
        body = _body(g, text, **words)
        return g.add("Scan", g.leaf(x.dims[1:], x.type), x, body=body, num_scan_inputs=1, outputs=2)
    going = g.choice(["Identity($c)", "Identity($c)", "Less($i, {limit})"])
    text = f"""(int64 $i, bool $c, {{T}} $s, {{T}} $u) => (bool $go, {{T}} $n, {{T}} $w, {{T}} $y)
        {{{{ $go = {going} {g.choice(_TRIPS)} $w = Neg($u) $y = Abs($u) }}}}"""
    body = _body(g, text, limit=g.constant(1).name, **words)
    trips = g.constant(g.randint(0, 3)) if g.odds(0.5) else g.input([], "int64", (0, 3))
    test = g.maybe(g.constant(True, "bool"), 0.7)
    results = g.add("Loop", trips, test, x, g.leaf(x.dims, x.type), body=body, outputs=3)
    # After no trip at all, the other dims of a scan output are open.
    results = results[: 3 if all(trips.arrays) else 2]
    return g.sample(results, g.randint(1, 2))
