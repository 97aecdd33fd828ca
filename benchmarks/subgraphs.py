"""Memory-bound subgraphs, one or two for each scheduler. T stands for the element type."""

import re
from dataclasses import dataclass

import numpy as np
import onnx.parser

CONSTANTS = """<int64[1] last = {-1}, int64[1] first = {0}, int64[3] groups = {0, 32, -1},
    int64[1] second = {1}, int64[1] middle = {32}, int64[1] end = {64},
    float half32 = {0.5}, float one32 = {1}, float root32 = {0.70710678}, float tiny32 = {1e-5}>"""
TYPED = " ".join(f"{name} = CastLike({name}32, x)" for name in ("half", "one", "root", "tiny"))
_PERIOD = 1_000_003  # of the random inputs: a prime, and far quicker than drawing them all


@dataclass(frozen=True)
class Subgraph:
    inputs: str
    rank: int
    body: str
    sizes: dict  # on a CPU

    def sizes_on(self, device):
        """A GPU's are several times its second-level cache."""
        return self.sizes | {"N": self.sizes["N"] * (16 if device == "cuda" else 1)}

    def feeds(self, sizes, dtype):
        """The same numbers in either type."""
        random, feeds = np.random.default_rng(0), {}
        for info in self.model(dtype).graph.input:
            shape = [d.dim_value or sizes[d.dim_param] for d in info.type.tensor_type.shape.dim]
            noise = np.float16(random.standard_normal(_PERIOD, np.float32) + 0.3)
            feeds[info.name] = np.resize(noise.astype(dtype), shape)
        return feeds

    def model(self, dtype):
        result = f"T[{','.join('?' * self.rank)}] y"
        text = f"g ({self.inputs}) => ({result}) {CONSTANTS} {{ {TYPED} {self.body} }}"
        typed = re.sub(r"\bT\b", {"float32": "float"}.get(dtype, dtype), text)
        return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {typed}')


SUBGRAPHS = {
    "bias + GELU": Subgraph(
        "T[N,1536] x, T[1536] b",
        2,
        "h = Add(x, b) z = Mul(h, root) e = Erf(z) g = Add(e, one) p = Mul(h, g) y = Mul(p, half)",
        {"N": 2048},
    ),
    "gated SiLU": Subgraph(
        "T[N,M] x, T[N,M] up",
        2,
        "s = Sigmoid(x) g = Mul(x, s) y = Mul(g, up)",
        {"N": 512, "M": 5632},
    ),
    "periodic activation": Subgraph(
        "T[N,192,M] x, T[192,1] rate",
        3,
        "a = Mul(x, rate) s = Sin(a) q = Mul(s, s) y = Add(x, q)",
        {"N": 2, "M": 8003},
    ),
    "rotary embedding": Subgraph(
        "T[N,M,16,64] x, T[M,64] cos, T[M,64] sin",
        4,
        """h = Transpose<perm = [0, 2, 1, 3]>(x) low = Slice(h, first, middle, last)
        high = Slice(h, middle, end, last) n = Neg(high) r = Concat<axis = 3>(n, low)
        a = Mul(h, cos) b = Mul(r, sin) y = Add(a, b)""",
        {"N": 6, "M": 512},
    ),
    "residual + LayerNorm": Subgraph(
        "T[N,1024] x, T[N,1024] r, T[1024] gain, T[1024] b",
        2,
        "s = Add(x, r) y = LayerNormalization(s, gain, b)",
        {"N": 3072},
    ),
    "masked softmax": Subgraph(
        "T[N,M] x, T[M] mask", 2, "s = Add(x, mask) y = Softmax(s)", {"N": 8192, "M": 389}
    ),
    "long log-softmax": Subgraph(
        "T[N,50257] x", 2, "s = Mul(x, root) y = LogSoftmax(s)", {"N": 64}
    ),
    "row dot products": Subgraph(
        "T[N,M] x, T[N,M] z", 2, "p = Mul(x, z) y = ReduceMean(p, last)", {"N": 4096, "M": 768}
    ),
    "column dot products": Subgraph(
        "T[N,M] x, T[N,M] z", 2, "p = Mul(x, z) y = ReduceMean(p, first)", {"N": 4096, "M": 768}
    ),
    "weighted pooling": Subgraph(
        "T[N,M,768] x, T[N,M,1] score",
        3,
        """w = Sigmoid(score) p = Mul(x, w) s = ReduceSum(p, second) t = ReduceSum(w, second)
        y = Div(s, t)""",
        {"N": 32, "M": 256},
    ),
    "distance": Subgraph(
        "T[N,2048] x, T[N,2048] z",
        2,
        "d = Sub(x, z) a = Abs(d) w = Cast<to = 1>(a) m = ReduceMean(w) y = CastLike(m, x)",
        {"N": 1536},
    ),
    "GroupNorm": Subgraph(
        "T[N,256,96,96] x, T[256,1,1] gain",
        4,
        """v = Reshape(x, groups) m = ReduceMean(v, last) c = Sub(v, m) q = Mul(c, c)
        w = ReduceMean(q, last) e = Add(w, tiny) d = Sqrt(e) n = Div(c, d)
        s = Shape(x) b = Reshape(n, s) y = Mul(b, gain)""",
        {"N": 2},
    ),
    "transpose + add": Subgraph(
        "T[N,M] x, T[M,N] z", 2, "t = Transpose(x) y = Add(t, z)", {"N": 3000, "M": 1000}
    ),
    "concat + ReLU": Subgraph(
        "T[N,96,28,28] x, T[N,32,28,28] z", 4, "c = Concat<axis = 1>(x, z) y = Relu(c)", {"N": 32}
    ),
}
