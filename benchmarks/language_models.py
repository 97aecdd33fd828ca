"""An encoder and a decoder with random weights, spelled out as an exporter would write them.

They have the layers of BERT-base and of SmolLM2-135M, and need no download.
"""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, LONGEST, DEPTH = 1000, 512, 64


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    key_heads: int
    hidden: int

    @property
    def width(self):
        return self.heads * DEPTH


class _Graph:
    def __init__(self, dtype):
        self.dtype, self.code = dtype, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.nodes, self.weights, self.random = [], [], np.random.default_rng(0)
        self.length = self.op("Shape", "ids", start=1)
        self.positions = self.op("Range", np.int64(0), self.op("Squeeze", self.length), np.int64(1))

    def op(self, kind, *operands, **attributes):
        """An operand is a value's name, an array, a list of integers, or a number."""
        names = [each if isinstance(each, str) else self.constant(each) for each in operands]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        array = np.asarray(value, self.dtype if type(value) is float else None)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape, mean=0, deviation=0.1):
        return (self.random.standard_normal(shape, np.float32) * deviation + mean).astype(
            self.dtype
        )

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

    def model(self, result, width):
        self.nodes.append(helper.make_node("Identity", [result], ["states"]))
        dims = ["batch", "length"]
        inputs = [
            helper.make_tensor_value_info(n, TensorProto.INT64, dims) for n in ("ids", "mask")
        ]
        output = helper.make_tensor_value_info("states", self.code, [*dims, width])
        graph = helper.make_graph(self.nodes, "transformer", inputs, [output], self.weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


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
    return g.model(x, width)


def decoder(size, dtype):
    g, width = _Graph(dtype), size.width
    angles = np.tile(np.outer(range(LONGEST), np.geomspace(1, 1e-4, DEPTH // 2)), 2)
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
        wide = g.op("Expand", g.op("Unsqueeze", x, [2]), [size.heads // size.key_heads, 1, 1])
        return g.op("Reshape", wide, g.op("Concat", [0, size.heads], g.length, [DEPTH], axis=0))

    causal = g.op("LessOrEqual", g.positions, g.op("Unsqueeze", g.positions, [1]))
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
    return g.model(normalised(x), width)


MODELS = {"decoder": (decoder, Size(8, 9, 3, 1536)), "encoder": (encoder, Size(6, 12, 12, 3072))}


def tokens(batch, length, seed=0):
    """The last row is padded on the right. Among three or more, the first is on the left."""
    mask, padding = np.ones((batch, length), np.int64), length // 8 + seed
    mask[-1, length - padding :] = 0
    mask[0, : padding * (batch > 2)] = 0
    return {"ids": np.random.default_rng(seed).integers(VOCABULARY, size=mask.shape), "mask": mask}
