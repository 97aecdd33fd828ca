"""Inferred shapes and values, against what onnxruntime really produces."""

import itertools

import pytest
from onnx import TensorProto, ValueInfoProto, helper

from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.runtime import RuntimeFailure
from graphopt.ir import scalar as sc
from tests.helpers import draw, parse, run

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] back = {-1},
    int64[1] back2 = {-2}, int64[1] end = {9223372036854775807}, int64 s0 = {0}, int64 s2 = {2},
    int64[1] start = {-9223372036854775808}, int64[4] pads = {1, -1, 0, 2}, int64[2] twice = {1, 2},
    int64[2] keep_rest = {0, -1}, int64[3] deeper = {0, 0, 1}, float[1,1,3] w = {1, 2, 3}>"""
CASES = [
    "y = Add(x, z)",
    "t = Transpose(z) y = MatMul(x, t)",
    "y = Concat<axis = 0>(x, z)",
    "y = Slice(x, one, back, one)",
    "y = Slice(x, back2, end, zero, two)",
    "y = Slice(x, back, start, one, back2)",
    "y = Slice(x, two, zero, one, back)",
    'y = Einsum<equation = "ij,ij->ji">(x, z)',
    'y = Einsum<equation = "...i,...j">(x, z)',
    'y = Einsum<equation = "bc,ad">(x, z)',
    "y = Pad(x, pads)",
    "y = Tile(x, twice)",
    "y = Flatten<axis = 0>(x)",
    "y = Reshape(x, keep_rest)",
    "y = Reshape(x, deeper)",
    "s = Shape(z) y = Reshape(x, s)",
    "s = Shape(z) y = Expand(x, s)",
    "u, y = Split<axis = 1, num_outputs = 2>(x)",
    "y = ReduceSum<keepdims = 0>(x, one)",
    "u = Unsqueeze(x, one) y = Conv<strides = [2], pads = [1, 1]>(u, w)",
    *(
        f"u = Unsqueeze(x, one) y = MaxPool<kernel_shape = [{taps}], strides = [2]{more}>(u)"
        for taps, more in itertools.product((2, 3, 5), ("", ", ceil_mode = 1"))
    ),
    "s = Shape(x) n = Gather(s, s0) r = Range(s0, n, s2) y = Cast<to = 1>(r)",
    "s = Shape(x) d = Div(s, two) r = Mod(s, two) t = Add(d, r) y = ConstantOfShape(t)",
    "s = Shape(x) m = Sub(s, two) d = Div(m, two) t = Add(d, two) y = ConstantOfShape(t)",
    "s = Shape(x) e = Equal(s, one) t = Where(e, two, s) y = ConstantOfShape(t)",
    "s = Shape(x) t = ReduceProd(s) y = Reshape(x, t)",
]


@pytest.mark.parametrize("body", CASES)
def test_inferred_shapes_are_the_real_ones(body):
    model = parse(f"(float[A,B] x, float[C,D] z) => (float[] y) {CONSTANTS} {{ {body} }}")
    graph = import_model(Source(model)).graph
    symbols = [size for value in graph.inputs for size in value.shape]
    compared = 0
    for sizes in itertools.product((0, 1, 4), (0, 1, 5), (1, 4), (0, 5)):
        try:
            (y,) = run(model, draw(model, x=sizes[:2], z=sizes[2:]))
        except RuntimeFailure:
            continue
        if "Concat" in body and sizes[1] != sizes[3]:
            continue  # invalid, although onnxruntime lets an empty operand get away with it
        values = dict(zip(symbols, sizes, strict=True))
        assert [sc.evaluate(size, values) for size in graph.outputs[0].shape] == list(y.shape), (
            sizes
        )
        compared += 1
    assert compared >= 4


HEADS = "<q_num_heads = 4, kv_num_heads = 2>"
PAST = {"pk": (2, 2, 7, 3), "pv": (2, 2, 7, 5)}
JOINED = {"q": (2, 1, 12), "k": (2, 6, 6), "v": (2, 6, 10)}
BY_HEAD = {"q": (2, 4, 1, 3), "k": (2, 2, 6, 3), "v": (2, 2, 6, 5)}
DISPUTED = [
    ("a, b, c, d = Attention(q, k, v)", BY_HEAD),
    (f"a, b, c, d = Attention{HEADS}(q, k, v)", JOINED),
    ('a, b, c, d = Attention(q, k, v, "", pk, pv)', BY_HEAD | PAST),
    (f'a, b, c, d = Attention{HEADS}(q, k, v, "", pk, pv)', JOINED | PAST),
    ("a = ConvTranspose<output_shape = [1, 4]>(x, w)", {"x": (1, 1, 3, 3), "w": (1, 2, 3, 3)}),
    ("a = NonZero(x)", {"x": ()}),
    ('a = Einsum<equation = "i,i->...">(x, z)', {"x": (3,), "z": (3,)}),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("node", "sizes"), DISPUTED)
def test_no_size_is_wrong_where_onnx_and_onnxruntime_differ(node, sizes, dynamic):
    model = parse(f"() => () {{ {node} }}", 23)
    for name, shape in sizes.items():
        declared = [None] * len(shape) if dynamic else shape
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, declared))
    model.graph.output.extend(ValueInfoProto(name=name) for name in model.graph.node[0].output)
    graph = import_model(Source(model)).graph
    given = {d: n for v in graph.inputs for d, n in zip(v.shape, sizes[v.name], strict=True)}
    for value, real in zip(graph.outputs, run(model, draw(model, **sizes)), strict=True):
        for size, n in zip(value.shape, real.shape, strict=True) if value.shape else ():
            assert not size.free <= given.keys() or sc.evaluate(size, given) == n


def shapes(text):
    return [value.shape for value in import_model(Source(parse(text))).graph.outputs]


def test_the_tokens_of_a_strided_convolution_reshape_to_heads_and_back_to_an_image():
    image, heads, back = shapes("""(float[1,3,H,W] x, float[8,3,7,7] w)
        => (float[] image, float[] heads, float[] back)
        <int64[3] flat = {1, 8, -1}, int64[2] split = {-1, 4}, int64[1] rest = {-1}> {
        image = Conv<strides = [4, 4], pads = [3, 3, 3, 3]>(x, w)
        f = Reshape(image, flat) tokens = Transpose<perm = [0, 2, 1]>(f)
        n = Shape<end = 2>(tokens) s = Concat<axis = 0>(n, split) heads = Reshape(tokens, s)
        hw = Shape<start = 2>(image) t = Concat<axis = 0>(hw, rest) back = Reshape(tokens, t) }""")
    assert heads == (sc.ONE, image[2] * image[3], sc.const(2), sc.const(4))
    assert back == (*image[2:], sc.const(8))


def test_dims_of_one_name_are_not_taken_to_be_equal():
    a, b = shapes("(float[N] x, float[N] z) => (float[N] a, float[N] b) { a = Abs(x) b = Abs(z) }")
    assert a != b


def test_each_data_dependent_dim_is_a_symbol_of_its_own():
    a, b = shapes("""(float[4] x, float[4] z) => (int64[?,?] a, int64[?,?] b) {
        a = NonZero(x) b = NonZero(z) }""")
    assert a[0] is b[0] is sc.ONE
    assert a[1] is not b[1]


def test_value_info_is_not_trusted():
    (y,) = shapes("(float[2,3] x) => (float[?,?] y) <float[9,9] t> { t = Abs(x) y = Neg(t) }")
    assert y == (sc.const(2), sc.const(3))


def test_a_loop_keeps_the_dims_that_no_trip_changes():
    (y,) = shapes("""(float[2,3] x, int64 n) => (float[?,?] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[2,3] s) => (bool c, float[?,?] t) {
            t = Concat<axis = 0>(s, x) }> }""")
    assert not y[0].is_const
    assert y[1] is sc.const(3)


@pytest.mark.parametrize(
    ("x", "slope", "is_known"), [("N,3", "3", True), ("3", "1,3", False), ("2,1", "3", False)]
)
def test_a_slope_that_widens_its_input_leaves_the_shape_open(x, slope, is_known):
    (y,) = shapes(f"(float[{x}] x, float[{slope}] k) => (float[] y) {{ y = PRelu(x, k) }}")
    assert (y is not None) == is_known
