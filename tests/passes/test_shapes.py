"""Shape arithmetic. Every case also runs on an empty batch."""

import numpy as np
import pytest
from onnx import numpy_helper

import graphopt
from tests.helpers import draw, operators, parse, simplify
from tests.passes.cases import check, table

K = """<int64 s0 = {0}, int64 s1 = {1}, int64 s2 = {2}, int64[1] v0 = {0}, int64[1] v1 = {1},
    int64[1] v2 = {2}, int64[1] v3 = {3}, int64[1] v4 = {4}, int64[1] v6 = {6},
    int64[1] back = {-1}>"""
DIMS = """s = Shape(x) b0 = Gather(s, s0) b = Unsqueeze(b0, v0) n0 = Gather(s, s1)
    n = Unsqueeze(n0, v0)"""
X = "(float[B,N,6] x)"


@table(
    {
        "a static dim is a constant": (
            f"{X} => (int64 y) {K} {{ s = Shape(x) d = Gather(s, s2) y = Mul(d, s2) }}",
            "",
        ),
        "dims that stay in place are zeros": (
            f"""{X} => (float[?,?,?,?] y) {K} {{ {DIMS} t = Concat<axis = 0>(b, n, v2, v3)
            y = Reshape(x, t) }}""",
            "Reshape",
        ),
        "one computed dim is -1": (
            f"""{X} => (float[?,?] y) {K} {{ {DIMS} m = Mul(b, n) t = Concat<axis = 0>(m, v6)
            y = Reshape(x, t) }}""",
            "Reshape",
        ),
        "but not beside a dim that may be 0": (
            f"""{X} => (float[?,?,?] y) {K} {{ {DIMS} m = Mul(n, v2) t = Concat<axis = 0>(b, m, v3)
            y = Reshape(x, t) }}""",
            "Shape Shape Mul Concat Reshape",
        ),
        "unless Flatten says it": (
            f"""{X} => (float[?,?] y) {K} {{ {DIMS} m = Mul(n, v6) t = Concat<axis = 0>(b, m)
            y = Reshape(x, t) }}""",
            "Flatten",
        ),
        "an exported expand() needs no test for -1": (
            f"""(float[B,1,6] x) => (float[?,?,?] y) {K} {{ s = Shape(x) b = Slice(s, v0, v1)
            t = Concat<axis = 0>(b, v4, back) ones = ConstantOfShape<value = int64[1] {{1}}>(v3)
            minus = Mul(ones, back) e = Equal(t, minus) sizes = Where(e, ones, t)
            y = Expand(x, sizes) }}""",
            "Expand",
        ),
        "a dim is read once, from the input": (
            f"""{X} => (int64[?] p, int64[?] q) {K} {{ e = Exp(x) t = Transpose(e) s = Shape(e)
            u = Shape(t)
            a = Gather(s, s1) b = Gather(u, s1) c = Cast<to = 7>(b) p = Range(s0, a, s1)
            q = Range(s1, c, s1) }}""",
            "Shape Gather Range Range",
        ),
        "a slice up to the dim takes everything": (
            f"{X} => (float[?,?,?] y) {K} {{ {DIMS} t = Slice(x, v0, n, v1) y = Neg(t) }}",
            "Neg",
        ),
        "a branch on a static size is decided": (
            f"""{X} => (float[?,?,?] y) {K} {{ s = Shape(x) d = Gather(s, s2) c = Greater(d, s1)
            y = If(c) <
            then_branch = p () => (float[?,?,?] a) {{
            a = Abs(x) }}, else_branch = q () => (float[?,?,?] z) {{ z = Neg(x) }}> }}""",
            "Abs",
        ),
        "a nested graph knows the shapes that it captures": (
            f"""(float[B,N,6] x, bool f) => (float[?,?,?,?] y) {K} {{ y = If(f) <
            then_branch = p () => (float[?,?,?,?] a) {{ {DIMS} t = Concat<axis = 0>(b, n, v2, v3)
            a = Reshape(x, t) }},
            else_branch = q () => (float[?,?,?,?] z) {{ z = Unsqueeze(x, v0) }}> }}""",
            "If Reshape Unsqueeze",
        ),
    }
)
def test_shape_arithmetic(case):
    model = parse(case[0])
    check(
        case, *(draw(model, seed, B=b, N=n) for seed, (b, n) in enumerate([(2, 5), (1, 1), (0, 3)]))
    )


@pytest.mark.parametrize("dims", ["N", "?"])
def test_two_inputs_may_differ_whatever_their_dims_are_called(dims):
    model = parse(f"""(float[{dims}] x, float[{dims}] z) => (float[?] y, int64[1] n) {{
        s = Shape(z) y = Expand(x, s) t = Add(x, z) n = Shape(t) }}""")
    simplify(model, *(draw(model, x=[a], z=[b]) for a, b in [(3, 3), (1, 4), (4, 1), (0, 1)]))


def test_a_computed_zero_still_copies_a_dim():
    model = parse("""(float[?,?] x, float[?,?] like) => (int64[2] y) {
        s = Shape(like) t = Reshape(x, s) y = Shape(t) }""")
    simplify(model, draw(model, x=[2, 3], like=[0, 3]), draw(model, x=[2, 3], like=[3, 2]))


def test_squeeze_without_axes_depends_on_the_sizes():
    model = parse("(float[N,1,M] x) => (int64[?] y) { t = Squeeze(x) y = Shape(t) }")
    assert operators(simplify(model)) == {"Squeeze": 1, "Shape": 1}


FIXABLE = """(float[B,N] "in:0") => (float[?] y, int64[2] s) <int64[1] flat = {-1}> {
    s = Shape("in:0") y = Reshape("in:0", flat) }"""


@pytest.mark.parametrize(
    "options",
    [
        {"input_shapes": {"in:0": [2, 5]}},
        {"input_shapes": {"": [2, 5]}},
        {"dims": {"B": 2, "N": 5}},
    ],
)
def test_fixed_shapes_fold_and_are_declared(options):
    model = parse(FIXABLE)
    result = simplify(model, draw(model, B=2, N=5), **options)
    sizes = [
        [d.dim_value for d in v.type.tensor_type.shape.dim]
        for v in (*result.graph.input, *result.graph.output)
    ]
    assert sizes == [[2, 5], [10], [2]]
    assert np.array_equal(numpy_helper.to_array(result.graph.initializer[0]), [2, 5])
    assert model == parse(FIXABLE)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_shapes": {"x": [1]}}, "no input 'x'; the inputs are: in:0"),
        ({"input_shapes": {"in:0": [1]}}, r"is \[B, N\], which cannot be \[1\]"),
        ({"input_shapes": {"in:0": [1, 2]}, "dims": {"B": 3}}, "cannot be"),
        ({"dims": {"batch": 1}}, "no input has a dim named 'batch'; the named dims are: B, N"),
        ({"dims": {"B": -1}}, "cannot be the size"),
    ],
)
def test_a_wrong_shape_is_refused(options, cause):
    with pytest.raises(graphopt.InputError, match=cause):
        graphopt.optimize(parse(FIXABLE), **options)


def test_int32_arithmetic_on_dims_may_wrap():
    model = parse("""(float[N] x) => (bool[1] y) <int32 k = {1000000007}, int32 zero = {0}> {
        s = Shape(x) c = Cast<to = 6>(s) m = Mul(c, k) y = Less(m, zero) }""")
    simplify(model, draw(model, N=3), draw(model, N=1))


def test_automatic_padding_is_not_taken_from_onnx_which_differs():
    simplify(
        parse("""(float[1,1,4] x, float[1,1,3] w) => (int64[3] s) {
        y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2], output_padding = [1]>(x, w)
        s = Shape(y) }""")
    )


def frames(offset):
    """Two Convs, and their length by torch.export's formula if the offset is -4."""
    model = parse(
        f"""(float[B,1,N] x) => (float[?,?,?,?] y)
        <int64[1] two = {{2}}, int64[1] three = {{3}}, int64[1] offset = {{{offset}}},
        int64[1] one = {{1}}, int64[1] rest = {{-1}}> {{
            c = Conv<strides = [3]>(x, w) d = Conv<strides = [2]>(c, v)
            t = Transpose<perm = [0, 2, 1]>(d) b = Shape<end = 1>(x) n = Shape<start = 2>(x)
            third = Div(n, three) less = Add(third, offset) half = Div(less, two) f = Add(half, one)
            target = Concat<axis = 0>(b, f, rest, two) y = Reshape<allowzero = 1>(t, target) }}"""
    )
    for name, shape in (("w", (4, 1, 6)), ("v", (4, 4, 3))):
        weight = np.random.default_rng(0).standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    return model


def test_a_length_that_is_divided_as_convs_divide_it_is_theirs():
    model = frames(-4)
    result = simplify(model, *(draw(model, N=length) for length in (12, 13, 17, 18, 100)))
    assert operators(result) == {"Conv": 2, "Transpose": 1, "Reshape": 1}


def test_a_formula_that_agrees_with_them_only_for_some_lengths_stays():
    model = frames(-5)
    assert operators(simplify(model, *(draw(model, N=n) for n in (12, 15, 18))))["Div"] == 2


def test_the_length_of_a_cache_is_the_sum_of_its_parts():
    model = parse(
        """(float[B,N] x, float[B,M] past) => (int64[1] y) {
        new = Neg(x) cache = Concat<axis = 1>(past, new) y = Shape<start = 1>(cache) }"""
    )
    assert operators(simplify(model)) == {"Shape": 2, "Add": 1}
