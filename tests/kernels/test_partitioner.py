"""What is fused and what is refused."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import graphopt
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.ir.model import Call
from graphopt.partition.partitioner import Partitioner
from graphopt.partition.reasons import Reason
from graphopt.partition.shared import SharedPolicy
from tests.helpers import operators, parse


def partition(model, for_cpu=True, **options):
    partitioner = Partitioner(**options)
    graph = partitioner.run(import_model(Source(model)).graph, SharedPolicy(for_cpu))
    groups = [
        " ".join(partitioner.kernels[node.op.name].operators)
        if isinstance(node, Call)
        else node.op.name
        for node in graph.operators()
    ]
    return groups, partitioner


def test_a_value_that_escapes_is_another_output_and_makes_no_cycle():
    groups, partitioner = partition(
        parse("""(float[N,64] x, float[64,64] w) => (float[N,64] inner, float[N,64] y) {
        t = Tanh(x) inner = Mul(t, x) m = MatMul(inner, w) j = Add(inner, m) y = Sigmoid(j) }""")
    )
    assert groups == ["Tanh Mul", "MatMul", "Add Sigmoid"]
    assert Reason.CYCLE in partitioner.refusals.values()


def test_equal_layers_share_a_kernel_but_other_constants_or_orders_do_not():
    layer = "a{0} = Sub({1}) b{0} = Add(a{0}, {2}) h{0} = MatMul(b{0}, w)"
    layers = [("x, u", "two"), ("h0, v", "two"), ("h1, u", "three"), ("u, h2", "two")]
    body = " ".join(layer.format(i, *each) for i, each in enumerate(layers))
    groups, partitioner = partition(
        parse(f"""(float[N,64] x, float[64] u, float[64] v, float[64,64] w) => (float[N,64] h3)
        <float two = {{2}}, float three = {{3}}> {{ {body} }}""")
    )
    assert groups.count("Sub Add") == 4
    assert len(partitioner.kernels) == 3


def test_keep_leaves_a_node_out():
    model = parse(
        '(float[N,64] x) => (float[N,64] y) { a = Exp(x) b = Abs(a) ["head/log"] y = Log(b) }'
    )
    assert partition(model, keep=["head/*"])[0] == ["Exp Abs", "Log"]


def test_a_lone_operator_is_fused_only_on_demand():
    model = parse("(float[N,64] x) => (float[N,64] y) { y = Exp(x) }")
    assert not partition(model)[1].kernels
    assert partition(model, always=True)[1].kernels


def test_a_costly_table_is_not_recomputed_for_every_row():
    groups, _ = partition(
        parse("""(float[B,N,512] x, float[512] t) => (float[B,N,512] y) {
        a = Atan(t) m = Mul(x, a) y = Add(m, x) }"""),
        for_cpu=False,
    )
    assert groups == ["Atan", "Mul Add"]


@pytest.mark.parametrize(("dtype", "op"), [("float", "Atan"), ("double", "Tanh")])
def test_what_the_cpu_cannot_vectorise_is_fused_only_for_cuda(dtype, op):
    model = parse(f"({dtype}[N,64] x) => ({dtype}[N,64] y) {{ a = Abs(x) y = {op}(a) }}")
    assert partition(model)[0] == ["Abs", op]
    assert partition(model, for_cpu=False)[0] == [f"Abs {op}"]


def test_shape_arithmetic_and_data_dependent_shapes_stay_outside():
    groups, partitioner = partition(
        parse("""(float[N,64] x, int64[2] target) => (float[?,?] y, int64[2] s) <int64 two = {2}> {
        e = Exp(x) r = Reshape(e, target) y = Abs(r) n = Shape(x) d = Mul(n, two)
        s = Add(d, two) }"""),
        always=True,
    )
    assert groups == ["Exp", "Reshape", "Abs", "Shape", "Mul", "Add"]
    assert set(partitioner.refusals.values()) >= {
        Reason.SHAPE_ARITHMETIC,
        "the shape of Reshape depends on data",
    }


IMAGE = "(float[1,16,8,8] x) => (float[?,?,?,?] y)"
# Each with the operator that onnxruntime makes of it.
PROTECTED = {
    "a Conv's epilogue": (
        f"{IMAGE} {{ c = Conv(x, w) a = Add(c, x) r = Relu(a) y = Conv(r, w) }}",
        "Conv",
    ),
    "the activation of a Conv in one dimension": (
        """(float[1,16,8] x) => (float[?,?,?] y) {
        c = Conv(x, line) r = Tanh(c) n = Neg(r) y = Conv(n, line) }""",
        "FusedConv",
    ),
    "a blocked layout": (
        f"""{IMAGE} {{ c = Conv(x, w) d = Conv(c, w) s = Add(c, d) m = Mul(s, c) r = Relu(m)
        y = Conv(r, w) }}""",
        "ReorderOutput",
    ),
    "a scaled product": (
        """(float[B,8,8] x) => (float[?,?,?] y) <float k = {3}> {
        t = Transpose<perm = [0, 2, 1]>(x) a = Mul(t, k) y = MatMul(x, a) }""",
        "FusedMatMul",
    ),
    "a Gemm's activation": (
        "(float[N,16] x) => (float[?,?] y) { g = Gemm(x, square) r = Relu(g) y = Neg(r) }",
        "FusedGemm",
    ),
    "dynamic quantisation": (
        """(float[N,2] x) => (float[?,?] y)
        <int8[2,2] q = {1, 2, 3, 4}, float k = {0.1}, float[2] b = {1, 2}> {
        a, s, z = DynamicQuantizeLinear(x) m = MatMulInteger(a, q, z) f = Cast<to = 1>(m)
        both = Mul(s, k) p = Mul(f, both) y = Add(p, b) }""",
        "DynamicQuantizeMatMul",
    ),
    "QDQ": (
        """(uint8[N,64] a, uint8[N,64] b) => (uint8[?,?] y) <float s = {0.1}, uint8 z = {0}> {
        p = DequantizeLinear(a, s, z) q = DequantizeLinear(b, s, z) t = Add(p, q) r = Relu(t)
        y = QuantizeLinear(r, s, z) }""",
        "QLinearAdd",
    ),
}


def as_served(model, library, folder, provider="CPUExecutionProvider"):
    """The operators of the graph that onnxruntime saves after its own optimisations."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "saved.onnx"), 3
    if library is not None:
        options.register_custom_ops_library(str(library))
    ort.InferenceSession(model.SerializeToString(), options, providers=[provider])
    return operators(onnx.load(folder / "saved.onnx"))


@pytest.mark.parametrize(("text", "made"), PROTECTED.values(), ids=list(PROTECTED))
def test_what_the_runtime_fuses_is_left_to_it(text, made, tmp_path):
    model = parse(text)
    for name, shape in {"w": (16, 16, 1, 1), "line": (16, 16, 1), "square": (16, 16)}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.ones(shape, np.float32), name))
    stock = as_served(model, None, tmp_path)
    assert stock[made] and stock != operators(model)
    result = graphopt.optimize(model, target="cpu", verify=False, skip="fuse-products")
    assert as_served(result.model, result.library, tmp_path) == stock
    assert partition(model, always=True)[1].kernels


def test_results_in_different_layouts_share_a_launch():
    groups, partitioner = partition(
        parse("""(float[B,S,128] x) => (float[B,S,64] q, float[B,4,S,16] k)
        <int64[2] halves = {64, 64}, int64[4] heads = {0, 0, 4, 16}> {
        e = Exp(x) q, r = Split<axis = 2>(e, halves) h = Reshape(r, heads)
        k = Transpose<perm = [0, 2, 1, 3]>(h) }""")
    )
    (kernel,) = partitioner.kernels.values()
    assert (groups, len(kernel.usual.nests)) == (["Exp Split Reshape Transpose"], 1)
