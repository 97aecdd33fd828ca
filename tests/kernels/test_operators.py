"""Every operator that kernels implement, against onnxruntime's own, many to a kernel."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from graphopt.fusion.decompose import DECOMPOSITIONS
from graphopt.io.runtime import RuntimeFailure
from graphopt.ir import operators as ops
from tests.devices import DEVICES, run_on
from tests.emulator import DeviceError
from tests.helpers import assert_same, draw, operators, parse, run

SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, 1, -1, 1.5, 2.5, -2.5, 30, -95, 1e-20])


def many(inputs, calls, constants="", opset=21):
    """A model with an output for each call."""
    body = " ".join(f"y{i} = {call}" for i, call in enumerate(calls))
    model = parse(f"({inputs}) => () <{constants}> {{ {body} }}", opset)
    model.graph.output.extend(onnx.ValueInfoProto(name=f"y{i}") for i in range(len(calls)))
    return model


def agree(device, compiled, model, *feeds, tolerance=None):
    path = compiled(model)
    assert not set(operators(onnx.load(path))) & set(DECOMPOSITIONS) - ops.VIEWS
    for each, got in zip(feeds, run_on(device, path, feeds), strict=True):
        for node, a, b in zip(model.graph.node, got, run(model, each), strict=True):
            try:
                assert_same([a], [b], tolerance)
            except AssertionError as error:
                error.add_note(f"in {node.op_type}({', '.join(node.input)})")
                raise


def test_every_pointwise_and_reduce_operator_decomposes():
    assert set(DECOMPOSITIONS) >= ops.UNARY | ops.BROADCASTING | ops.COMPARISONS | ops.REDUCTIONS


@pytest.mark.parametrize("device", DEVICES)
def test_pixel_shuffles(device, compiled):
    calls = [
        "DepthToSpace<blocksize = 3>(x)",
        'DepthToSpace<blocksize = 2, mode = "CRD">(x)',
        "SpaceToDepth<blocksize = 2>(x)",
    ]
    model = many("float[N,72,H,W] x", calls)
    agree(device, compiled, model, draw(model, N=2, H=4, W=18), draw(model, N=1, H=2, W=2))


@pytest.mark.parametrize("device", DEVICES)
def test_unary_operators(device, compiled):
    newer = {"Expm1", "Log1p", "Swish"}
    calls = [f"{op}(x)" for op in sorted(ops.UNARY - newer - {"BitwiseNot", "Identity", "Not"})]
    calls += [
        "IsNaN(x)",
        "IsInf(x)",
        "IsInf<detect_negative = 0>(x)",
        'Gelu<approximate = "tanh">(x)',
    ]
    calls += [
        "Elu<alpha = 2.0>(x)",
        "Shrink<bias = 1.0, lambd = 1.5>(x)",
        "Clip(x, low)",
        'Clip(x, "", low)',
    ]
    calls += [f"Pow(x, {exponent})" for exponent in ("low", "half", "three", "odd")]
    model = many(
        "float[N] x",
        calls,
        "float low = {-1}, float half = {0.5}, float three = {3}, float odd = {1.7}",
    )
    agree(device, compiled, model, {"x": SPECIAL}, draw(model, N=100))


def test_operators_that_are_newer_than_onnxruntime(compiled):
    """The kernel is served under an older opset, and compared with onnx's reference."""
    calls = ["Expm1(a)", "Log1p(a)", "GeGLU(a, b)", "SwiGLU(a, b)", "SwiGLU<alpha = 0.5>(a, b)"]
    if not onnx.defs.has("GeGLU"):
        pytest.skip("this onnx has none of them")
    model = many("float[37] a, float[37] b", calls, opset=29)
    path, feeds = compiled(model, target="cpu"), draw(model)
    served = onnx.load(path)
    served.ClearField("functions")
    next(opset for opset in served.opset_import if not opset.domain).version = 21
    with np.errstate(invalid="ignore"):
        want = ReferenceEvaluator(model).run(None, feeds)
    assert_same(run(served, feeds, path.with_suffix(".so")), want)


@pytest.mark.parametrize("device", DEVICES)
def test_binary_operators_on_floats(device, compiled):
    names = "Add Sub Mul Div Pow Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual"
    calls = [f"{op}(a, b)" for op in names.split()] + [
        "Mod<fmod = 1>(a, b)",
        "Max(a, b, a)",
        "PRelu(a, b)",
    ]
    model = many("float[N] a, float[N] b", calls)
    a, b = (side.ravel() for side in np.meshgrid(SPECIAL, SPECIAL))
    agree(device, compiled, model, {"a": a, "b": b}, draw(model, N=50))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_integer_operators(dtype, device, compiled):
    names = "Add Sub Mul Div Mod Mod<fmod=1> Max Min BitwiseAnd BitwiseOr BitwiseXor Equal Less"
    calls = [f"{op}(a, b)" for op in names.split()] + [
        f"{op}(a)" for op in ("Abs", "Sign", "BitwiseNot")
    ]
    if dtype == "uint8":
        calls += [f'BitShift<direction = "{way}">(a, two)' for way in ("LEFT", "RIGHT")]
    else:
        calls += [
            "Neg(a)",
            "Pow(b, two)",
            "Pow(b, five)",
            "Clip(a, two, five)",
            "ReduceSum(b)",
            "ReduceMin(a)",
        ]
    model = many(
        f"{dtype}[37] a, {dtype}[37] b", calls, f"{dtype} two = {{2}}, {dtype} five = {{5}}"
    )
    feeds = draw(model)
    feeds["b"][feeds["b"] == 0] = 3
    exact = 2**52  # onnxruntime 1.30 takes an fmod in doubles
    feeds["a"][:2] = min(np.iinfo(dtype).max, exact), max(np.iinfo(dtype).min + 1, -exact)
    agree(device, compiled, model, feeds)


@pytest.mark.parametrize("device", DEVICES)
def test_booleans_and_casts(device, compiled):
    calls = [f"{op}(p, q)" for op in ("And", "Or", "Xor", "Equal")] + [
        "Not(p)",
        "Where(p, x, zero)",
        "ReduceMax(p)",
    ]
    calls += [f"Cast<to = {code}>({value})" for value in "px" for code in (3, 6, 7, 10, 11)]
    calls += ["Cast<to = 9>(x)", "Cast<to = 1>(p)"]
    model = many("bool[37] p, bool[37] q, float[37] x", calls, "float zero = {0}")
    feeds = draw(model)
    feeds["x"] *= np.arange(1, 38, dtype=np.float32)
    feeds["x"][0] = 0
    agree(device, compiled, model, feeds, tolerance=0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_cast_to_half_rounds_even_inside_a_kernel(device, compiled):
    model = parse("(float[N] x) => (float[N] y) { h = Cast<to = 10>(x) y = Cast<to = 1>(h) }")
    x = np.float32([2049, 2051, 65519, 65520, 1e-9, 3e-8, 6.1e-5, -1.0004, np.inf, np.nan, -0.0])
    with np.errstate(over="ignore"):
        assert_same(run_on(device, compiled(model), [{"x": x}])[0], [np.float32(np.float16(x))], 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "largest"), [("float16", 65504), ("bfloat16", 3.3895e38)])
def test_a_test_for_infinity_sees_a_16_bit_overflow(dtype, largest, device, compiled):
    """Otherwise a guard would pass a value that becomes infinite when it is stored."""
    model = parse(
        f"""({dtype}[N] a, {dtype}[N] b) => (bool[N] p, bool[N] q, bool[N] r, bool[N] t) {{
        s = Add(a, b) p = IsInf(s) d = Cast<to = 11>(s) q = IsInf(d) m = Abs(s)
        big = Constant<value_float = inf>() c = CastLike(big, a) r = Equal(m, c)
        t = LessOrEqual(c, m) }}""",
        21,
    )
    half_step = 16 if dtype == "float16" else 2.0**119
    a, b = [1, largest, largest, -largest], [1, half_step / 2, half_step, -half_step]
    type = draw(model)["a"].dtype
    feeds = {"a": np.array(a, type), "b": np.array(b, type)}
    (result,) = run_on(device, compiled(model), [feeds])
    assert_same(result, [np.array([False, False, True, True])] * 4)


def test_erf_of_integers_is_left_alone(compiled):
    model = parse("(int32[N] a) => (int32[N] y) { e = Erf(a) y = Neg(e) }", 9)
    assert operators(onnx.load(compiled(model, target="cpu")))["Erf"] == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("opset", "axes"), [(11, "<axes = [0, -1]>(x)"), (18, "<keepdims = 0>(x, middle)")]
)
def test_reductions(opset, axes, device, compiled):
    model = many(
        "float[3,5,19] x",
        [f"{op}{axes}" for op in sorted(ops.REDUCTIONS)],
        "int64[1] middle = {1}",
        opset,
    )
    agree(device, compiled, model, {"x": abs(draw(model)["x"]) + 0.1})


@pytest.mark.parametrize("device", DEVICES)
def test_reducing_nothing_gives_the_identity(device, compiled):
    calls = [f"Reduce{op}(x, last)" for op in ("Sum", "Prod", "Max", "Min", "Mean")]
    model = many("float[2,M] x", calls, "int64[1] last = {1}")
    agree(device, compiled, model, draw(model, M=0))


@pytest.mark.parametrize("device", DEVICES)
def test_normalisations(device, compiled):
    calls = [
        "LayerNormalization(x, w, w)",
        "InstanceNormalization(x, c, c)",
        "LpNormalization<p = 1>(x)",
        "GroupNormalization<num_groups = 2>(x, c, c)",
        "BatchNormalization(x, c, c, c, c)",
        "MeanVarianceNormalization<axes = [0, 2]>(x)",
        "GlobalAveragePool(x)",
        "GlobalMaxPool(x)",
        "Softmax<axis = 0>(x)",
    ]
    model = many("float[3,4,19] x, float[19] w", calls, "float[4] c = {1, 2, 0.5, 3}")
    agree(device, compiled, model, draw(model), tolerance=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_softmax_before_opset_13_spans_the_later_axes(device, compiled):
    model = many("float[2,3,4] x", ["Softmax(x)", "LogSoftmax<axis = -2>(x)"], opset=11)
    agree(device, compiled, model, draw(model))


@pytest.mark.parametrize("device", DEVICES)
def test_movement(device, compiled):
    calls = [f'Pad<mode = "{mode}">(x, pads)' for mode in ("reflect", "edge", "wrap")]
    calls += [
        "Pad(x, crop, fill)",
        "Tile(x, twice)",
        "Trilu(x)",
        "Trilu<upper = 0>(x, one)",
        "Expand(x, more)",
    ]
    calls += ["Slice(x, back, start, axis, step)", "Concat<axis = 1>(x, x, x)", "Gather(x, one)"]
    constants = """int64[4] pads = {1, 2, 0, 3}, int64[4] crop = {1, -2, 0, 3},
    float fill = {1.5}, int64 one = {1},
        int64[2] twice = {2, 3}, int64[3] more = {2, 1, 1}, int64[1] back = {-2},
        int64[1] start = {-99},
        int64[1] axis = {1}, int64[1] step = {-3}"""
    model = many("float[N,21] x", calls, constants)
    agree(device, compiled, model, draw(model, N=2), draw(model, N=7), tolerance=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "body",
    [
        "i = ConstantOfShape<value = int64[1] {0}>(m) g = Gather(a, i)",
        "i = ConstantOfShape<value = int64[1] {-1}>(m) g = GatherElements(a, i)",
        'p = Concat<axis = 0>(zero, m) g = Pad<mode = "edge">(a, p)',
        'p = Concat<axis = 0>(m, zero) g = Pad<mode = "reflect">(a, p)',
    ],
)
def test_taking_nothing_from_an_empty_tensor_is_no_error(body, device, compiled):
    model = parse(f"""(float[N] a, float[M] b) => (float[1] y) <int64[1] zero = {{0}}> {{
        m = Shape(b) {body} e = Exp(g) y = ReduceSum(e) }}""")
    feeds = [draw(model, N=0, M=0), draw(model, N=5, M=0), draw(model, N=5, M=3)]
    path = compiled(model)
    for each, got in zip(feeds, run_on(device, path, feeds), strict=True):
        assert_same(got, run(model, each))
    with pytest.raises((RuntimeFailure, DeviceError), match=r"graphopt .*(out of range|past its)"):
        run_on(device, path, [draw(model, N=0, M=3)])


GATHER = """(float[M,24] table, int64[N] i) => (float[?,?] y) { g = Gather(table, i) y = Abs(g) }"""


@pytest.mark.parametrize("device", DEVICES)
def test_gathers_and_ranges(device, compiled):
    model = parse("""(float[M,24] table, int64[N] i, int32[N,24] j) => (float[?,?] y)
    <int64 zero = {0}, int64 two = {2},
        int64[1] last = {1}> { g = Gather(table, i) e = GatherElements(table, j) s = Shape(i)
        n = Gather(s, zero)
        limit = Mul(n, two) r = Range(zero, limit, two) f = Cast<to = 1>(r) u = Unsqueeze(f, last)
        y = Sum(g, e, u) }""")
    feeds = [draw(model, N=n, M=10) for n in (1, 13)]
    for each, got in zip(feeds, run_on(device, compiled(model), feeds), strict=True):
        assert_same(got, run(model, each))


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_out_of_range_is_never_read(index, compiled):
    path, feeds = (
        compiled(parse(GATHER)),
        {"table": np.ones((5, 24), np.float32), "i": np.int64([4, index])},
    )
    with pytest.raises(RuntimeFailure, match="an index is out of range"):
        run_on("cpu", path, [feeds])
    ((y,),) = run_on("emulator", path, [feeds])  # onnxruntime's own CUDA Gather gives zeros too
    assert y.sum(1).tolist() == [24, 0]


def test_integer_division_by_zero_is_an_error_not_a_crash(compiled):
    path = compiled(
        parse("(int32[N] a, int32[N] b) => (int32[N] y) { y = Div(a, b) }"), target="cpu"
    )
    a = np.int32([7, -(2**31)])
    assert run_on("cpu", path, [{"a": a, "b": np.int32([2, -1])}])[0][0].tolist() == [3, -(2**31)]
    with pytest.raises(RuntimeFailure, match="divided by zero"):
        run_on("cpu", path, [{"a": a, "b": np.int32([0, 1])}])


@pytest.mark.parametrize("device", DEVICES)
def test_half_precision_division_is_exact_where_it_is_then_rounded(device, compiled):
    model = parse(
        """(float16[N] x) => (float16[N] y) <float k = {41}> {
        c = CastLike(k, x) q = Div(x, c) y = Floor(q) }"""
    )
    whole = np.arange(1, 49, dtype=np.float16)
    assert_same(run_on(device, compiled(model), [{"x": whole * 41}])[0], [whole], 0)


@pytest.mark.parametrize("device", DEVICES)
def test_exp_of_every_half(device, compiled):
    model = parse("(float16[N] x) => (float16[N] y) { y = Exp(x) }")
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        want = np.exp(x.astype(float)).astype(np.float16)
    ((got,),) = run_on(device, compiled(model), [{"x": x}])
    np.testing.assert_allclose(got, want, rtol=2**-10, atol=2**-24)  # one step, normal or not
