"""Small transformers over a padded batch, with each kind of mask and each way to read them."""

from dataclasses import dataclass, field

import numpy as np
from onnx import numpy_helper

from tests.helpers import parse

WIDTH, HEADS = 64, 2
_CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "tiny": np.float32(1e-9),
    "lowest": np.finfo(np.float32).min,
    "endless": np.float32(-np.inf),
    "mild": np.float32(-1e4),
    "i0": np.int64(0),
    "i1": np.int64(1),
    "i2": np.int64(2),
    "back": np.int64(-1),
    "a0": [0],
    "a1": [1],
    "a2": [2],
    "a3": [3],
    "a12": [1, 2],
    "by_head": [0, 0, HEADS, WIDTH // HEADS],
    "joined": [0, 0, WIDTH],
    "cap": np.float32(30),
    "scale": np.float32((WIDTH // HEADS) ** -0.5),
}
_SIZES = """shape = Shape(x) batch = Gather(shape, i0) length = Gather(shape, i1)
    samples = Range(i0, batch, i1) positions = Range(i0, length, i1)
    real = Cast<to = 9>(mask) weights = Cast<to = 1>(mask) keys = Unsqueeze(real, a12)
    queries = Unsqueeze(positions, a1) """
_KEPT = {
    "padding": "kept = Identity(keys) ",
    "repeated": "any = GreaterOrEqual(queries, i0) kept = And(any, keys) ",
    "causal": "past = LessOrEqual(positions, queries) kept = And(past, keys) ",
    "window": """gap = Sub(positions, queries) far = Abs(gap) near = LessOrEqual(far, i2)
        kept = And(near, keys) """,
    "causal alone": "kept = LessOrEqual(positions, queries) ",
}
_SOFTMAXES = {
    **{
        number: f"bias@ = Where(kept, zero, {number}) m@ = Add(s@, bias@) p@ = Softmax(m@)"
        for number in ("lowest", "mild")
    },
    "endless": """bias@ = Where(kept, zero, endless) m@ = Add(s@, bias@) raw@ = Softmax(m@)
        bad@ = IsNaN(raw@) p@ = Where(bad@, zero, raw@)""",
    "fill": "m@ = Where(kept, s@, lowest) p@ = Softmax(m@)",
    "capped": """u@ = Div(s@, cap) t@ = Tanh(u@) c@ = Mul(t@, cap)
        bias@ = Where(kept, zero, lowest) m@ = Add(c@, bias@) p@ = Softmax(m@)""",
}
_LAYER = """n@ = LayerNormalization(h#, gain)
    q@ = MatMul(n@, wq@) k@ = MatMul(n@, wk@) v@ = MatMul(n@, wv@)
    q4@ = Reshape(q@, by_head) k4@ = Reshape(k@, by_head) v4@ = Reshape(v@, by_head)
    qh@ = Transpose<perm = [0, 2, 1, 3]>(q4@) kh@ = Transpose<perm = [0, 2, 3, 1]>(k4@)
    vh@ = Transpose<perm = [0, 2, 1, 3]>(v4@) d@ = MatMul(qh@, kh@) s@ = Mul(d@, scale) {softmax}
    mixed@ = MatMul(p@, vh@) turned@ = Transpose<perm = [0, 2, 1, 3]>(mixed@)
    a@ = Reshape(turned@, joined) o@ = MatMul(a@, wo@) r@ = Add(h#, o@)
    up@ = MatMul(r@, wu@) act@ = {activation} h@ = Add(r@, act@) """
_LAST = "marked = Mul(positions, mask) ends = ArgMax<axis = 1, keepdims = 0>(marked) "
_LOUDEST = "peaks = ReduceMax<keepdims = 0>(x, a2) ends = ArgMax<axis = 1, keepdims = 0>(peaks) "
_BY_PAIRS = """left = Unsqueeze(samples, a1) right = Unsqueeze(ends, a1)
    pairs = Concat<axis = 1>(left, right) y = GatherND(h, pairs)"""
_OF_ALL_ROWS = """starts = Mul(samples, length) rows = Add(ends, starts)
    flat = Flatten<axis = 2>(h) y = Gather(flat, rows)"""
_MEAN = "count = ReduceSum(weights, a1) divisor = Max(count, tiny) y = Div(total, divisor)"
READINGS = {
    "first": "y = Gather<axis = 1>(h, i0)",
    "final": "y = Gather<axis = 1>(h, back)",
    "third": "cut = Slice(h, a2, a3, a1) y = ReduceSum<keepdims = 0>(cut, a1)",
    "mean": f"""each = Unsqueeze(weights, a2) spread = Expand(each, shape) some = Mul(h, spread)
        total = ReduceSum<keepdims = 0>(some, a1) {_MEAN}""",
    "mean by a product": f"""each = Unsqueeze(weights, a1) sums = MatMul(each, h)
        total = Squeeze(sums, a1) {_MEAN}""",
    "maximum": """each = Unsqueeze(real, a2) some = Where(each, h, mild)
        y = ReduceMax<keepdims = 0>(some, a1)""",
    "last by pairs": _LAST + _BY_PAIRS,
    "last of all rows": _LAST + _OF_ALL_ROWS,
    "loudest by pairs": _LOUDEST + _BY_PAIRS,
    "loudest of all rows": _LOUDEST + _OF_ALL_ROWS,
    "last by counting": """count = ReduceSum<keepdims = 0>(mask, a1) ends = Sub(count, i1) """
    + _OF_ALL_ROWS,
    "unmasked mean": "y = ReduceMean<keepdims = 0>(h, a1)",
    "all": "y = Identity(h)",
    "logits": "y = MatMul(h, vocabulary)",
}
# Real tokens on the right, on the left, with holes, none at all, and throughout.
PATTERNS = (
    lambda n, random: np.arange(n) < random.integers(1, n + 1),
    lambda n, random: np.arange(n) >= random.integers(n),
    lambda n, random: random.random(n) < 0.5,
    lambda n, random: np.zeros(n, bool),
    lambda n, random: np.ones(n, bool),
)


@dataclass(frozen=True)
class Transformer:
    reading: str = "first"
    kept: str = "padding"
    softmax: str = "lowest"
    activation: str = "Tanh(up@)"
    key_size: float = 1.0  # of the weights that make the keys and the queries
    layers: int = 2
    options: dict = field(default_factory=lambda: {"target": "cpu"}, compare=False)

    @property
    def model(self):
        layer = _LAYER.format(softmax=_SOFTMAXES[self.softmax], activation=self.activation)
        layers = (layer.replace("#", f"_{n}").replace("@", f"_{n + 1}") for n in range(self.layers))
        result = "float[B,N,?] y" if self.reading in ("all", "logits") else "float[B,?] y"
        model = parse(
            f"""(float[B,N,{WIDTH}] x, int64[B,N] mask) => ({result}) {{
            {_SIZES} {_KEPT[self.kept]} h_0 = Identity(x) {"".join(layers)}
            h = Identity(h_{self.layers}) {READINGS[self.reading]} }}"""
        )
        random = np.random.default_rng(0)

        def weight(size, width=WIDTH):
            return random.normal(0, size / WIDTH**0.5, (WIDTH, width)).astype(np.float32)

        weights = {"gain": random.uniform(0.5, 1.5, WIDTH).astype(np.float32)}
        for number in range(1, self.layers + 1):
            weights |= {f"w{name}_{number}": weight(self.key_size) for name in "qk"}
            weights |= {f"w{name}_{number}": weight(1) for name in "vou"}
        weights["vocabulary"] = weight(1, 4 * WIDTH)
        read = {name for node in model.graph.node for name in node.input}
        for name, array in (_CONSTANTS | weights).items():
            if name in read:
                model.graph.initializer.append(numpy_helper.from_array(np.array(array), name))
        return model


def feed(length, patterns=PATTERNS, seed=0):
    random = np.random.default_rng(seed)
    mask = np.array([pattern(length, random) for pattern in patterns], np.int64)
    return {"x": random.standard_normal((*mask.shape, WIDTH), np.float32), "mask": mask}
