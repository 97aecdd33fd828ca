"""Small fusions, with sizes that reach each variant of each scheduler."""

import re
from dataclasses import dataclass

from tests.helpers import parse, run

K = """<int64[1] last = {-1}, int64[1] first = {0}, int64[1] second = {1}, int64[1] cut = {24},
    int64[1] end = {999}, int64[4] heads = {0, 0, 3, 8}, int64[3] groups = {0, 2, -1},
    float tiny = {0.001}>"""


@dataclass(frozen=True)
class Case:
    inputs: str
    ranks: str
    body: str
    sizes: list
    on_cuda: str = ""  # the schedules that these sizes must reach
    on_cpu: str = ""

    def model(self, dtype):
        outputs = ", ".join(
            f"T[{','.join('?' * int(r))}] y{i}".replace("[]", "") for i, r in enumerate(self.ranks)
        )
        return parse(
            re.sub(r"\bT\b", dtype, f"({self.inputs}) => ({outputs}) {K} {{ {self.body} }}")
        )


def grid(*pairs):
    return [{"N": n, "M": m} for n, m in pairs]


CASES = {
    "pointwise": Case(
        "T[N,M] a, T[N,M] b, T[M] c",
        "2",
        "s = Add(a, b) t = Tanh(s) y0 = Mul(t, c)",
        [
            *grid((3, 37), (1, 1), (0, 5), (5, 0), (70, 3), (2, 4800), (9, 64)),
            {"a": [3, 40], "b": [1, 40], "c": [40]},
            {"a": [3, 1], "b": [1, 21], "c": [1]},
            {"a": [0, 4], "b": [1, 4], "c": [4]},
        ],
        "pointwise",
        "pointwise",
    ),
    "softmax": Case(
        "T[N,M] a, T[N,M] b",
        "2",
        "s = Add(a, b) y0 = Softmax(s)",
        [
            *grid((3, 37), (1, 1), (0, 5), (131, 3), (5, 128), (3, 2053), (2, 9001), (1, 70001)),
            *grid((2, 16411)),
            {"a": [3, 40], "b": [1, 40]},
            {"a": [3, 1], "b": [3, 300]},
        ],
        "persistent_normalisation shared_memory_normalisation split_inner_reduction "
        "inner_reduction pointwise",
        "persistent_normalisation split_inner_reduction inner_reduction outer_reduction",
    ),
    "normalisation with a residual": Case(
        "T[N,96] a, T[N,96] b, T[96] g",
        "22",
        """y1 = Add(a, b) m = ReduceMean(y1, last) c = Sub(y1, m) q = Mul(c, c)
        v = ReduceMean(q, last)
        e = CastLike(tiny, v) w = Add(v, e) r = Sqrt(w) n = Div(c, r) y0 = Mul(n, g)""",
        [{"N": 1}, {"N": 0}, {"N": 37}, {"a": [5, 96], "b": [1, 96]}],
        "persistent_normalisation",
        "persistent_normalisation",
    ),
    "grouped inner reductions": Case(
        "T[N,M] a",
        "11",
        "y0 = ReduceMax<keepdims = 0>(a, last) y1 = ReduceMean<keepdims = 0>(a, last)",
        grid((3, 37), (1, 1), (0, 5), (200, 2), (2, 9001), (1, 70001)),
        "inner_reduction split_inner_reduction",
        "inner_reduction split_inner_reduction outer_reduction",
    ),
    "outer reduction": Case(
        "T[N,M] a, T[N,M] b",
        "1",
        "p = Mul(a, b) y0 = ReduceMean<keepdims = 0>(p, first)",
        [
            *grid((3, 37), (1, 1), (5, 0), (0, 5), (700, 100), (3, 2100), (1100, 2)),
            {"a": [9, 40], "b": [9, 1]},
        ],
        "outer_reduction split_outer_reduction",
        "outer_reduction split_outer_reduction split_inner_reduction",
    ),
    "normalisation across an outer axis": Case(
        "T[N,5,M] a",
        "3",
        "e = Abs(a) y0 = LogSoftmax<axis = 1>(e)",
        grid((2, 37), (1, 1), (3, 260)),
        "outer_reduction",
        "outer_reduction",
    ),
    "a few long columns": Case(
        "T[N,3] a",
        "1",
        "e = Abs(a) y0 = ReduceMean<keepdims = 0>(e, first)",
        [{"N": 1}, {"N": 50}, {"N": 23000}],
        "outer_reduction split_outer_reduction",
        "outer_reduction split_inner_reduction",
    ),
    "static rows of two or three shares": Case(
        "T[1,32768] a",
        "1",
        "e = Abs(a) y0 = ReduceMean<keepdims = 0>(e, last)",
        [{}],
        "split_inner_reduction",
        "split_inner_reduction",
    ),
    "static columns of one share": Case(
        "T[512,3] a",
        "1",
        "e = Abs(a) y0 = ReduceMean<keepdims = 0>(e, first)",
        [{}],
        "split_outer_reduction",
        "outer_reduction",
    ),
    "less than one vector": Case(
        "T[3] a", "1", "e = Abs(a) y0 = Tanh(e)", [{}], "pointwise", "pointwise"
    ),
    "a row of at most one element": Case(
        "T[N,M] a",
        "2",
        """s = Slice(a, first, second, last) m = ReduceSum(s, last) e = Sub(s, m)
        y0 = ReduceSum(e, last)""",
        grid((3, 0), (3, 1), (3, 5)),
        "persistent_normalisation",
        "outer_reduction",
    ),
    "transpose": Case(
        "T[2,N,M] a, T[2,M,N] b",
        "3",
        "t = Transpose<perm = [0, 2, 1]>(a) y0 = Add(t, b)",
        grid((64, 64), (70, 131), (1, 1), (3, 40), (40, 3), (0, 20), (301, 19)),
        "transpose pointwise",
        "transpose pointwise",
    ),
    "a transposed operand under eight guards": Case(
        "T[N,64] a",
        "2",
        """t = Transpose(a) b, c, d, e, f, g, h, i = Split<num_outputs = 8>(t)
        n = Neg(b) p = Abs(d) q = Relu(f) r = Tanh(h)
        y0 = Concat<axis = 0>(n, c, p, e, q, g, r, i)""",
        [{"N": 70}],
        "transpose",
        "transpose",
    ),
    "planes that are interleaved": Case(
        "T[N,3,M] a, T[N,M,3] b",
        "3",
        "t = Transpose<perm = [0, 2, 1]>(a) y0 = Add(t, b)",
        grid((2, 37), (1, 1), (0, 5), (1, 1600)),
        "pointwise",
        "pointwise",
    ),
    "index maps": Case(
        "T[N,M,48] a",
        "4",
        """p = Slice(a, first, cut, last) q = Slice(a, cut, end, last) n = Neg(q)
        c = Concat<axis = 1>(n, p)
        h = Reshape(c, heads) y0 = Transpose<perm = [0, 2, 1, 3]>(h)""",
        grid((2, 5), (1, 1), (3, 33)),
        "pointwise",
        "pointwise",
    ),
    "group normalisation": Case(
        "T[N,6,M] a, T[6,1] g",
        "3",
        """v = Reshape(a, groups) m = ReduceMean(v, last) c = Sub(v, m) q = Mul(c, c)
        w = ReduceMean(q, last)
        r = Sqrt(w) n = Div(c, r) s = Shape(a) b = Reshape(n, s) y0 = Mul(b, g)""",
        grid((2, 5), (1, 37), (1, 24001)),
        "persistent_normalisation split_inner_reduction",
        "persistent_normalisation split_inner_reduction outer_reduction",
    ),
    "pooling, then normalising": Case(
        "T[N,M,40] a",
        "2",
        "p = ReduceSum<keepdims = 0>(a, second) l = ReduceL2(p, last) y0 = Div(p, l)",
        grid((2, 5), (1, 1), (3, 70)),
        "outer_reduction persistent_normalisation",
        "outer_reduction persistent_normalisation",
    ),
    "rows scaled by the whole tensor's peak": Case(
        "T[N,640] a, T[N,640] b",
        "22",
        """y1 = Add(a, b) p = ReduceMax(y1) d = Div(y1, p) q = Mul(d, d) m = ReduceMean(q, last)
        y0 = Sub(d, m)""",
        [{"N": 1}, {"N": 0}, {"N": 7}, {"N": 830}],
        "split_inner_reduction persistent_normalisation",
        "split_inner_reduction persistent_normalisation",
    ),
    "operands that start at odd places": Case(
        "T[N,M] a, T[M] b",
        "22",
        """s = Add(a, b) y0 = Abs(s) r = Slice(s, second, end, last) n = Neg(r)
        y1 = Concat<axis = 1>(n, a)""",
        grid((1, 1), (3, 16), (9, 17), (8, 23), (1, 64), (11, 301)),
        "pointwise",
        "pointwise",
    ),
}
HALF = ["pointwise", "softmax", "normalisation with a residual", "outer reduction", "transpose"]
TYPED = [
    *((name, "float") for name in CASES),
    *((name, "float16") for name in HALF),
    ("operands that start at odd places", "float16"),
    ("normalisation with a residual", "bfloat16"),
    ("normalisation with a residual", "double"),
]


def expected(case, feeds):
    """In float64, which no order of summing disturbs."""
    results = run(
        case.model("double"), {name: array.astype(float) for name, array in feeds.items()}
    )
    return [result.astype(feeds["a"].dtype) for result in results]
