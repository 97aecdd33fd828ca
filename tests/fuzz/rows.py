"""Patterns in which only some rows are read: a padded batch, and a choice of rows."""

import math

import numpy as np

from tests.fuzz.draft import need
from tests.fuzz.operators import length, size_of, vector
from tests.fuzz.patterns import pattern

_HEADS, _DEPTH = 2, 8
_WIDTH = _HEADS * _DEPTH


def _padding_mask(g, batch, tokens):
    """Each sample is padded on the right, on the left, at random, throughout or not at all."""
    mask = g.input([batch, tokens], "int64", (0, 1), stretchy=g.odds(0.2))
    for row in (row for array in mask.arrays for row in array):
        real, way = np.arange(len(row)) < g.randint(0, len(row)), g.randrange(5)
        row[:] = (real, real, real[::-1], row, 1)[way]
    return mask


def _linear(g, x, width=_WIDTH, size=0.4):
    y = g.add("MatMul", x, g.weight([x.size(-1), width], x.type, (-size, size)))
    return g.add("Add", y, g.weight([width], x.type, (-1, 1))) if g.odds(0.5) else y


def _kept_keys(g, mask):
    kept = g.add("Unsqueeze", g.cast(mask, "bool"), axes=[1, 2])
    positions = g.add("Range", g.constant(0), length(g, mask, 1, scalar=True), g.constant(1))
    queries = g.add("Unsqueeze", positions, axes=[1])
    gap = g.add("Sub", positions, queries)
    others = (
        lambda: g.add("Less", gap, g.constant(1)),
        lambda: g.add("Less", g.add("Abs", gap), g.constant(3)),
        lambda: g.add("Greater", queries, g.constant(-1)),
    )
    return g.add("And", g.choice(others)(), kept) if g.odds(0.7) else kept


def _attended(g, x, kept, low, form):
    def by_head(order):
        rows = _linear(g, x, size=g.choice([0.4] * 7 + [40]))
        return g.add("Transpose", g.add("Reshape", rows, shape=[0, 0, _HEADS, _DEPTH]), perm=order)

    scores = g.add("MatMul", by_head([0, 2, 1, 3]), by_head([0, 2, 3, 1]))
    scores, zero = g.add("Tanh", scores) if g.odds(0.15) else scores, g.constant(0, x.type)
    if form == "fill":
        scores = g.add("Where", kept, scores, low)
    else:
        scores = g.add("Add", scores, g.add("Where", kept, zero, low))
    weights = g.add("Softmax", scores, axis=3)
    weights = g.add("Where", g.add("IsNaN", weights), zero, weights) if form == "guard" else weights
    mixed = g.add("Transpose", g.add("MatMul", weights, by_head([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return _linear(g, g.add("Reshape", mixed, shape=[0, 0, _WIDTH]))


def _one_row_each(g, x, ends):
    samples = g.add("Range", g.constant(0), length(g, x, 0, scalar=True), g.constant(1))
    way = g.randrange(3)
    if way == 0:
        pairs = (g.add("Unsqueeze", each, axes=[1]) for each in (samples, ends))
        return g.add("GatherND", x, g.add("Concat", *pairs, axis=1))
    if way == 1:
        rows = g.add("Add", ends, g.add("Mul", samples, length(g, x, 1, scalar=True)))
        return g.add("Gather", g.add("Flatten", x, axis=2), rows)
    spread = vector(g, [size_of(g, x, 0), 1, x.size(2)])
    indices = g.add("Expand", g.add("Unsqueeze", ends, axes=[1, 2]), shape=spread)
    return g.add("GatherElements", x, indices, axis=1)


def _chosen(g, x, axis):
    first = g.choice([0, 0, -1, -1, 1, -2])
    if g.odds(0.5):
        return g.add("Gather", x, g.constant(g.choice([first, [first], [0, first]])), axis=axis)
    return g.add("Slice", x, starts=[first], ends=[first + 1 or 2**62], axes=[axis])


def _read(g, x, mask):
    weights = g.add("Unsqueeze", g.cast(mask, x.type), axes=[2])
    ways = (
        lambda: _chosen(g, x, 1),
        lambda: g.add("ReduceSum", g.add("Mul", *g.sample([x, weights], 2)), axes=[1]),
        lambda: g.add("MatMul", g.add("Transpose", weights, perm=[0, 2, 1]), x),
        lambda: g.add("Where", g.cast(weights, "bool"), *g.sample([x, g.constant(0, x.type)], 2)),
    )
    way = g.randrange(len(ways) + 2)
    if way < len(ways):
        return ways[way]()
    counted = g.add("Sub", g.add("ReduceSum", mask, axes=[1], keepdims=0), g.constant(1))
    loudest = g.add("ArgMax", g.cast(mask, "float32"), axis=1, keepdims=0)
    return _one_row_each(g, x, g.choice([counted, loudest]))


@pattern
def _padded_batch(g):
    need(g.opset >= 17)
    batch, tokens = g.dim([1, 2, 3, 5]), g.dim([2, 7, 16, 33, 50, 70])
    x = g.input([batch, tokens, g.fixed(_WIDTH)], g.choice(["float32"] * 5 + ["float16"]), (-2, 2))
    mask = _padding_mask(g, batch, tokens)
    kept, form = _kept_keys(g, mask), g.choice(["add", "add", "fill", "guard"])
    low = -math.inf if form == "guard" else g.choice([float(np.finfo(x.type).min), -10000.0])
    low = g.constant(low, x.type)
    for _ in range(g.randint(1, 3)):
        rows = g.add("LayerNormalization", x, g.weight([_WIDTH], x.type, (0.5, 1.5)))
        x = g.add("Add", x, _attended(g, rows, kept, low, form))
        x = g.add("Add", x, g.add(g.choice(["Relu", "Tanh", "Sigmoid"]), _linear(g, x)))
    return [_read(g, x, mask) for _ in range(g.choice([1, 1, 2]))]


@pattern
def _chosen_rows(g):
    """After a product, and some nodes that may or may not work along the chosen axis."""
    x = _linear(g, g.take("MatMul", range(2, 5), ["float32"]), g.choice([3, 16]))
    steps = (
        lambda: g.add(g.choice(["Add", "Mul", "Max"]), *g.sample([x, g.partner(x)], 2)),
        lambda: g.add("Softmax", x, axis=g.axis(x.rank)),
        lambda: g.add("ReduceMax", x, axes=[g.axis(x.rank)], keepdims=g.randint(0, x.rank > 2)),
        lambda: g.add("Transpose", x, perm=g.sample(range(x.rank), x.rank)),
        lambda: g.add("Unsqueeze", x, axes=[g.axis(x.rank + 1)]),
        lambda: g.add("Flatten", x, axis=g.randint(1, x.rank - 1)),
        lambda: g.add("Concat", x, g.add("Neg", x), axis=g.axis(x.rank)),
        lambda: g.add(
            "MatMul", x, g.add("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        ),
    )
    for _ in range(g.randint(0, 3)):
        x = g.choice(steps)()
    return _chosen(g, x, g.axis(x.rank))
