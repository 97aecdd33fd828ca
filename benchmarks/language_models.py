"""An encoder and a decoder with random weights, spelled out as an exporter would write them.

They have the layers of BERT-base and of SmolLM2-135M, and need no download.
"""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from benchmarks.building import Builder

VOCABULARY, LONGEST, LONGEST_CACHE, DEPTH = 1000, 512, 4096, 64


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    key_heads: int
    hidden: int

    @property
    def width(self):
        return self.heads * DEPTH


class _Graph(Builder):
    """With a cache, the mask covers the cached tokens too, and the new ones are its last."""

    def __init__(self, dtype, cached=False):
        super().__init__(dtype)
        total = self.op("Shape", "mask" if cached else "ids", start=1)
        end, step = self.op("Squeeze", total), np.int64(1)
        self.positions = self.key_positions = self.op("Range", np.int64(0), end, step)
        if cached:
            start = self.op("Squeeze", self.op("Shape", "past.0", start=2, end=3))
            length = self.op("Squeeze", self.op("Shape", "ids", start=1))
            self.positions = self.op("Range", start, self.op("Add", start, length), step)
        self.pasts, self.presents = [], {}

    def extended(self, new, heads):
        number = len(self.pasts)
        past, present = (["batch", heads, length, DEPTH] for length in ("past", "total"))
        self.pasts.append(helper.make_tensor_value_info(f"past.{number}", self.code, past))
        whole = self.op("Concat", f"past.{number}", new, axis=2)
        self.presents[f"present.{number}"] = whole, present
        return whole

    def linear(self, x, inputs, outputs, bias):
        y = self.op("MatMul", x, self.weight(inputs, outputs, deviation=inputs**-0.5))
        return self.op("Add", y, self.weight(outputs)) if bias else y

    def by_head(self, x, heads):
        return self.op("Transpose", self.op("Reshape", x, [0, 0, heads, DEPTH]), perm=[0, 2, 1, 3])

    def attention(self, q, k, v, bias):
        scores = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2]))
        weights = self.op("Softmax", self.op("Add", self.op("Mul", scores, DEPTH**-0.5), bias))
        mixed = self.op("Transpose", self.op("MatMul", weights, v), perm=[0, 2, 1, 3])
        return self.op("Reshape", mixed, [0, 0, -1])

    def bias(self, visible):
        return self.op("Where", visible, 0.0, float(np.finfo(self.dtype).min))

    def real_keys(self):
        return self.op("Unsqueeze", self.op("Cast", "mask", to=TensorProto.BOOL), [1, 2])

    def transformer(self, result, width):
        lengths = {"ids": "length", "mask": "total" if self.pasts else "length"}
        tokens = [
            helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", length])
            for name, length in lengths.items()
        ]
        states = {"states": (result, ["batch", "length", width])}
        return self.model(tokens + self.pasts, states | self.presents)


def encoder(size, dtype):
    g, width = _Graph(dtype), size.width

    def normalised(x, residual):
        total = g.op("Add", x, residual)
        return g.op("LayerNormalization", total, g.weight(width, mean=1), g.weight(width))

    places = g.op("Gather", g.weight(LONGEST, width), g.positions)
    x = normalised(g.op("Gather", g.weight(VOCABULARY, width), "ids"), places)
    bias = g.bias(g.real_keys())
    for _ in range(size.layers):
        q, k, v = (g.by_head(g.linear(x, width, width, True), size.heads) for _ in "qkv")
        x = normalised(g.linear(g.attention(q, k, v, bias), width, width, True), x)
        up = g.linear(x, width, size.hidden, True)
        gate = g.op("Mul", g.op("Add", g.op("Erf", g.op("Div", up, 2**0.5)), 1.0), 0.5)
        x = normalised(g.linear(g.op("Mul", up, gate), size.hidden, width, True), x)
    return g.transformer(x, width)


def decoder(size, dtype, cached=False):
    g, width = _Graph(dtype, cached), size.width
    angles = np.tile(
        np.outer(range(LONGEST_CACHE if cached else LONGEST), np.geomspace(1, 1e-4, DEPTH // 2)), 2
    )
    cos, sin = (g.op("Gather", f(angles).astype(dtype), g.positions) for f in (np.cos, np.sin))

    def normalised(x):
        wide = g.op("Cast", x, to=TensorProto.FLOAT)
        square = g.op("ReduceMean", g.op("Pow", wide, np.float32(2)), [-1])
        inverse = g.op("Reciprocal", g.op("Sqrt", g.op("Add", square, np.float32(1e-5))))
        normal = g.op("Cast", g.op("Mul", wide, inverse), to=g.code)
        return g.op("Mul", g.weight(width, mean=1), normal)

    def projected(x, heads):
        return g.by_head(g.linear(x, width, heads * DEPTH, False), heads)

    def rotated(x):
        low, high = (g.op("Slice", x, [at], [at + DEPTH // 2], [3]) for at in (0, DEPTH // 2))
        turned = g.op("Concat", g.op("Neg", high), low, axis=3)
        return g.op("Add", g.op("Mul", x, cos), g.op("Mul", turned, sin))

    def repeated(x):
        x = g.extended(x, size.key_heads) if cached else x
        if size.key_heads == size.heads:
            return x
        wide = g.op("Expand", g.op("Unsqueeze", x, [2]), [size.heads // size.key_heads, 1, 1])
        length = g.op("Shape", x, start=2, end=3)
        return g.op("Reshape", wide, g.op("Concat", [0, size.heads], length, [DEPTH], axis=0))

    causal = g.op("LessOrEqual", g.key_positions, g.op("Unsqueeze", g.positions, [1]))
    bias = g.bias(g.op("And", causal, g.real_keys()))
    x = g.op("Gather", g.weight(VOCABULARY, width, deviation=1), "ids")
    for _ in range(size.layers):
        h = normalised(x)
        q, k = (rotated(projected(h, heads)) for heads in (size.heads, size.key_heads))
        mixed = g.attention(q, repeated(k), repeated(projected(h, size.key_heads)), bias)
        x = g.op("Add", x, g.linear(mixed, width, width, False))
        h = normalised(x)
        gate, up = (g.linear(h, width, size.hidden, False) for _ in range(2))
        gated = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)
        x = g.op("Add", x, g.linear(gated, size.hidden, width, False))
    return g.transformer(normalised(x), width)


MODELS = {"decoder": (decoder, Size(8, 9, 3, 1536)), "encoder": (encoder, Size(6, 12, 12, 3072))}


def tokens(batch, length, seed=0):
    """The last row is padded on the right. Among three or more, the first is on the left."""
    mask, padding = np.ones((batch, length), np.int64), length // 8 + seed
    mask[-1, length - padding :] = 0
    mask[0, : padding * (batch > 2)] = 0
    return {"ids": np.random.default_rng(seed).integers(VOCABULARY, size=mask.shape), "mask": mask}


def step(size, dtype, batch, past, length=1):
    """Feeds for a decoder with a cache, which holds noise."""
    whole, random = tokens(batch, past + length), np.random.default_rng(past)
    caches = {
        f"past.{number}": random.standard_normal((batch, size.key_heads, past, DEPTH), np.float32)
        for number in range(2 * size.layers)
    }
    feeds = {"ids": whole["ids"][:, past:].copy(), "mask": whole["mask"]}
    return feeds | {name: cache.astype(dtype) for name, cache in caches.items()}
