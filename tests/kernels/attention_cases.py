"""Models of one attention operator or its like, and feeds on both sides of each tile's size."""

from dataclasses import dataclass, field

import numpy as np
import onnx

from tests.helpers import draw, parse

# Batch, new tokens and past ones. With two heads to a key head, the queries of a task are twice N.
SIZES = [
    (1, 1, 0), (2, 1, 1), (1, 1, 64), (3, 1, 1100), (1, 2, 255), (2, 8, 57), (1, 9, 0),
    (1, 16, 241), (2, 17, 239), (1, 24, 3), (3, 25, 0), (1, 48, 0), (2, 49, 500), (1, 257, 0),
]  # fmt: skip
FEW_SIZES = [(1, 1, 0), (3, 7, 0), (2, 150, 0)]
POSITIONS = 1400


def hiding(shape, seed=0):
    """Which keys stay: one run of them in each row, with holes, and none in some rows."""
    random, keys = np.random.default_rng(seed), np.arange(shape[-1])
    ends = np.sort(random.integers(shape[-1] + 1, size=(2, *shape[:-1], 1)), axis=0)
    kept = (keys >= ends[0]) & (keys <= ends[1]) & (random.random(shape) < 0.9)
    return kept & (random.random((*shape[:-1], 1)) < 0.8)


def _lasts(drawn, new, past):
    """A prompt's later rows are padded on the right. After it, they have shorter pasts."""
    return new + past - 1 - np.arange(len(drawn)) * ((past or max(new - 1, 0)) // 3)


def _hidden_by(number):
    return lambda drawn, *_: np.where(hiding(drawn.shape, 1), drawn, number)


# The inputs that cannot hold just any numbers, by name.
_MEANINGS = {
    "kept": lambda drawn, *_: hiding(drawn.shape),
    "endless": _hidden_by(-np.inf),
    "lowest": _hidden_by(np.finfo(np.float32).min),
    "lasts": _lasts,
    "ids": lambda drawn, new, _: (drawn + 9) * (POSITIONS - new) // 18,
}


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    sizes: list = field(default_factory=lambda: SIZES)
    options: dict = field(default_factory=lambda: {"target": "cpu"})

    def feed(self, batch, new, past):
        total = new + past
        sizes = {"B": batch, "N": new, "P": past, "T": total, "L": total + 21, "R": POSITIONS}
        feeds = draw(self.model, total, **sizes)
        for name in feeds.keys() & _MEANINGS.keys():
            feeds[name] = np.array(_MEANINGS[name](feeds[name], new, past), feeds[name].dtype)
        return feeds


def model_of(inputs, outputs, body, dtype="float", opset=23):
    """`inputs` and `outputs` are words such as `q[B,N,64]`, or `int32:n[B]` for another type."""

    def typed(word):
        type, _, rest = word.rpartition(":")
        name, bracket, shape = rest.partition("[")
        return f"{type or dtype}{bracket}{shape} {name}"

    given, made = (", ".join(map(typed, words.split())) for words in (inputs, outputs))
    return parse(f"({given}) => ({made}) {{ {body} }}", opset, 11, ', "com.microsoft": 1')


def _attention(inputs, call, before="", sizes=SIZES, **options):
    """It returns the caches if it takes them."""
    rank = inputs.split()[0].count(",") + 1
    names, outputs = "y", f"y[{','.join('?' * rank)}]"
    if "pk" in call or "GroupQuery" in call:
        names, outputs = "y, k2, v2", f"{outputs} k2[?,?,?,?] v2[?,?,?,?]"
    return Case(model_of(inputs, outputs, f"{before} {names} = {call}", **options), sizes)


def _call(operator, operands, attributes):
    """A `-` is an absent operand."""
    listed = ", ".join(operands.replace("-", '""').split())
    return f"{operator}{f'<{attributes}>' if attributes else ''}({listed})"


def multi_head(inputs, operands, attributes="", **options):
    given = f"num_heads = 2, {attributes}".rstrip(", ")
    return _attention(inputs, _call(f"{ORT}.MultiHeadAttention", operands, given), **options)


def standard(inputs, operands, attributes="", **options):
    heads = "q_num_heads = 4, kv_num_heads = 2, " * inputs.startswith(SHARED)
    given = f"{heads}{attributes}".rstrip(", ")
    return _attention(inputs, _call("Attention", operands, given), **options)


def grouped(inputs, operands, attributes="", sizes=SIZES, **options):
    """As in the hub's exports, the total length is that of a tensor."""
    given = f"num_heads = 4, kv_num_heads = 2, {attributes}".rstrip(", ")
    return _attention(
        f"{inputs} int32:lasts[B] int64:tokens[B,T]",
        _call(f"{ORT}.GroupQueryAttention", operands, given),
        "size = Shape<start = 1>(tokens) wide = Squeeze(size) total = Cast<to = 6>(wide)",
        # onnxruntime takes several tokens after a past only in a batch of one.
        [(1 if new > 1 and past else batch, new, past) for batch, new, past in sizes],
        **options,
    )


def rotary(inputs, attributes="", domain=""):
    operands = "x ids cos sin" if domain else "x cos sin" + " ids" * ("ids" in inputs)
    call = _call(f"{domain}.RotaryEmbedding".lstrip("."), operands, attributes)
    return _attention(inputs, call, sizes=FEW_SIZES)


def norm(inputs, node, dtype="float"):
    outputs = "y[B,N,72]" + " z[B,N,72]" * ("z =" in node)
    return Case(model_of(f"x[B,N,72] g[72] {inputs}", outputs, node, dtype), FEW_SIZES)


def spelled(inputs, scores, after="p = Identity(w)"):
    """Grouped heads with a cache, as exporters write them. `scores` makes `m` of the product."""
    repeated = """{0}2 = Concat<axis = 2>(p{0}, {0}) {0}3 = Unsqueeze({0}2, axis)
        {0}4 = Expand({0}3, twice) {0}5 = Reshape({0}4, by_head)"""
    body = f"""axis = Constant<value_ints = [2]>() twice = Constant<value_ints = [2, 1, 1]>()
        by_head = Constant<value_ints = [0, 4, -1, 32]>() zero = Constant<value_float = 0.0>()
        {repeated.format("k")} {repeated.format("v")}
        kt = Transpose<perm = [0, 1, 3, 2]>(k5) s = MatMul(q, kt) {scores}
        w = Softmax(m) {after} y = MatMul(p, v5)"""
    operands = f"q[B,4,N,32] k[B,2,N,32] v[B,2,N,32] {PAST} {inputs}"
    return Case(model_of(operands, "y[B,4,N,32] k2[B,2,T,32] v2[B,2,T,32]", body, opset=18))


ORT = "com.microsoft"
# Batch and heads are one axis for the products and the bias, and two for the mask.
BLOOM = """size = Shape(q) b = Shape<end = 1>(q) n = Shape<start = 2, end = 3>(q)
    two = Constant<value_ints = [2]>() rest = Constant<value_ints = [-1]>()
    depth = Constant<value_ints = [32]>() all = Mul(b, two)
    flat = Concat<axis = 0>(all, rest, depth)
    k2 = Concat<axis = 2>(pk, k) v2 = Concat<axis = 2>(pv, v)
    q3 = Reshape(q, flat) k3 = Reshape(k2, flat) v3 = Reshape(v2, flat)
    kt = Transpose<perm = [0, 2, 1]>(k3) s = MatMul(q3, kt)
    one = Constant<value_ints = [1]>() by_key = Concat<axis = 0>(all, one, rest)
    bias = Reshape(alibi, by_key) biased = Add(s, bias)
    apart = Concat<axis = 0>(b, two, n, rest) s4 = Reshape(biased, apart) m = Add(s4, lowest)
    w = Softmax(m) together = Concat<axis = 0>(all, n, rest) p = Reshape(w, together)
    mixed = MatMul(p, v3) y = Reshape(mixed, size)"""
QKV = "q[B,N,64] k[B,N,64] v[B,N,64]"
SHARED = "q[B,N,128] k[B,N,64] v[B,N,64]"
PAST = "pk[B,2,P,32] pv[B,2,P,32]"
TABLES = "cos[R,16] sin[R,16]"
NARROW_TABLES = "cos[R,8] sin[R,8]"
CACHED = "q k v pk pv lasts total"
SKIP = f"{ORT}.SkipLayerNormalization"

TAKEN = {
    "heads of odd sizes, and fewer queries than keys": multi_head(
        "q[B,N,40] k[B,T,40] v[B,T,14]", "q k v", "scale = 0.3, unidirectional = 1"
    ),
    "keys by head, and a bias for each head": multi_head(
        "q[B,N,64] k[B,2,T,32] v[B,2,T,32] endless[1,2,N,T]", "q k v - - endless"
    ),
    "all that MultiHeadAttention takes": multi_head(
        f"{QKV} {PAST} b[192] int32:kept[B,T] lowest[B,1,N,T]",
        "q k v b kept lowest pk pv",
        "unidirectional = 1, mask_filter_value = -50.0",
    ),
    "a mask of bools, and no past beside the causal one": standard(
        "q[B,4,N,24] k[B,2,T,24] v[B,2,T,40] bool:kept[N,T]",
        "q k v kept",
        "scale = 0.3, is_causal = 1",
        opset=24,
    ),
    "capped scores under the lowest number": standard(
        f"{SHARED} {PAST} lowest[B,1,N,T]", "q k v lowest pk pv", "is_causal = 1, softcap = 2.0"
    ),
    "more new keys than queries, after a past": standard(
        f"q[B,4,N,32] k[B,2,T,32] v[B,2,T,32] {PAST}",
        "q k v - pk pv",
        "is_causal = 1",
        sizes=[(2, 1, 0), (2, 1, 3), (1, 2, 3), (1, 1, 70)],
    ),
    "a mask that selects": Case(
        model_of(
            "q[B,2,N,32] k[B,2,T,32] v[B,2,T,32] bool:kept[B,1,N,T]",
            "y[B,2,N,32]",
            """low = Constant<value_float = -1e30>() kt = Transpose<perm = [0, 1, 3, 2]>(k)
            s = MatMul(q, kt) m = Where(kept, s, low) p = Softmax(m) y = MatMul(p, v)""",
        ),
        FEW_SIZES,
    ),
    "a window on both sides": standard(
        f"{SHARED} {PAST} lowest[4,N,T]",
        "q k v lowest pk pv",
        "left_window_size = 20, right_window_size = 3",
        opset=25,
    ),
    "a packed operand, rotated and capped": grouped(
        f"q[B,N,256] {PAST} {TABLES}",
        "q - - pk pv lasts total cos sin",
        "do_rotary = 1, softcap = 2.0, scale = 0.3",
    ),
    "a window in a cache with room to spare": grouped(
        f"{SHARED} pk[B,2,L,32] pv[B,2,L,32] {NARROW_TABLES}",
        f"{CACHED} cos sin",
        "do_rotary = 1, local_window_size = 5",
    ),
    "weights that are an output too": Case(
        model_of(
            "q[B,3,N,32] k[B,3,T,32] v[B,3,T,32] lowest[B,1,N,T]",
            "y[B,3,N,32] weights[B,3,N,T]",
            """kt = Transpose<perm = [0, 1, 3, 2]>(k) scores = MatMul(q, kt)
            masked = Add(scores, lowest) weights = Softmax(masked) y = MatMul(weights, v)""",
        )
    ),
    "rotary operators ahead of a cache": _attention(
        f"{QKV} {PAST} {TABLES} int64:ids[B,N]",
        f'{ORT}.MultiHeadAttention<num_heads = 2>(q2, k1, v, "", "", "", pk, pv)',
        f"""q2 = {ORT}.RotaryEmbedding(q, ids, cos, sin)
        k1 = {ORT}.RotaryEmbedding(k, ids, cos, sin)""",
    ),
    "a cache in float16": grouped(f"{SHARED} {PAST}", CACHED, dtype="float16"),
    "spelled out, with capped scores": spelled(
        "lowest[B,1,N,T]", "t = Tanh(s) c = Add(t, t) m = Add(c, lowest)"
    ),
    "spelled out, with zeros for NaN": spelled(
        "endless[N,T]", "m = Add(s, endless)", "nan = IsNaN(w) p = Where(nan, zero, w)"
    ),
    "spelled out as in BLOOM": Case(
        model_of(
            f"q[B,2,N,32] k[B,2,N,32] v[B,2,N,32] {PAST} alibi[B,2,T] lowest[B,1,N,T]",
            "y[B,2,N,32] k2[B,2,T,32] v2[B,2,T,32]",
            BLOOM,
            opset=18,
        )
    ),
    "one vector of keys that come turned": Case(
        model_of(
            "q[B,2,N,32] k[B,2,32,16] v[B,2,16,32]",
            "y[B,2,N,32]",
            "s = MatMul(q, k) t = Tanh(s) p = Softmax(t) y = MatMul(p, v)",
        ),
        FEW_SIZES,
    ),
    "rotary by position": rotary(f"x[B,3,N,32] {TABLES} int64:ids[B,N]"),
    "rotary in part, by token": rotary(
        "x[B,N,96] cos[B,N,6] sin[B,N,6]", "num_heads = 3, rotary_embedding_dim = 12"
    ),
    "onnxruntime's rotary": rotary(f"x[B,N,96] {TABLES} int64:ids[B,N]", domain=ORT),
    "onnxruntime's rotary in part, from an offset": rotary(
        f"x[B,3,N,32] {NARROW_TABLES} int64:ids[1]", "num_heads = 3, rotary_embedding_dim = 16", ORT
    ),
    "a skip norm with its sum": norm(
        "s[B,N,72] b[72] c[72]", f'y, "", "", z = {SKIP}(x, s, g, b, c)'
    ),
    "a skip norm in float16": norm("s[N,72]", f"y = {SKIP}<epsilon = 0.5>(x, s, g)", "float16"),
    "a simplified skip norm": norm(
        "s[1,N,72] c[72]", f'y, "", "", z = {ORT}.SkipSimplifiedLayerNormalization(x, s, g, c)'
    ),
    "a simplified norm": norm("", "y = SimplifiedLayerNormalization<epsilon = 0.1>(x, g)"),
}

_UNRETURNED = f'y = {ORT}.MultiHeadAttention<num_heads = 2>(q, k, v, "", "", "", pk, pv)'
_GIVEN_TOTAL = f"""y, k2, v2 = {ORT}.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
    (q, k, v, pk, pv, lasts, total)"""
_ALL = "y[B,N,128] k2[B,2,T,32] v2[B,2,T,32]"
# Each with a part of the reason.
REFUSED = [
    ("returns none", Case(model_of(f"{QKV} {PAST}", "y[B,N,64]", _UNRETURNED))),
    ("as [batch, keys]", multi_head(f"{QKV} int32:ends[B]", "q k v - ends")),
    ("tiles", multi_head("q[B,N,2048] k[B,N,2048] v[B,N,2048]", "q k v")),
    ("tiles", standard(SHARED, "q k v", dtype="double")),
    ("operand 6", standard(f"{SHARED} int64:real[B]", "q k v - - - real", opset=24)),
    ("softmax in float32", standard(SHARED, "q k v", "softmax_precision = 11")),
    ("operand 10", grouped(f"{SHARED} {PAST} bias[B,1,N,T]", f"{CACHED} - - - bias")),
    ("operand 11", grouped(f"{SHARED} {PAST} sink[4]", f"{CACHED} - - - - sink")),
    ("smooth_softmax", grouped(f"{SHARED} {PAST}", CACHED, "smooth_softmax = 1")),
    (
        "rotary_interleaved",
        grouped(
            f"{SHARED} {PAST} {TABLES}",
            f"{CACHED} cos sin",
            "do_rotary = 1, rotary_interleaved = 1",
        ),
    ),
    (
        "depends on data",
        Case(model_of(f"{SHARED} {PAST} int32:lasts[B] int32:total", _ALL, _GIVEN_TOTAL)),
    ),
    ("interleaved", rotary(f"x[B,3,N,32] {TABLES} int64:ids[B,N]", "interleaved = 1")),
    ("interleaved", rotary(f"x[B,3,N,32] {TABLES} int64:ids[1]", "interleaved = 1", ORT)),
    (
        "one angle for each pair",
        rotary(
            f"x[B,N,96] {TABLES} int64:ids[B,N]",
            "num_heads = 3, rotary_embedding_dim = 12",
            ORT,
        ),
    ),
    ("rank is unknown", norm("s[B,N,72]", f"y, mean, inverse, z = {SKIP}(x, s, g)")),
]
