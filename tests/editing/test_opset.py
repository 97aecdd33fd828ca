import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphopt
from graphopt.editing.opset.adapters import ADAPTERS
from graphopt.ir.tensor import FileRange
from tests.helpers import assert_same, draw, operators, parse, run
from tests.test_files import weighty

# Between 11 and 18, each of these operators changed its spelling or its meaning.
OLD = """(float[N,3,4] x, bool flag) => (float[N,3,4] y, float[?,?] z) {
    ["soft"] s = Softmax<axis = 1>(x)  u = Unsqueeze<axes = [0]>(s)
    ["sum"] r = ReduceSum<axes = [0], keepdims = 0>(u)  y = Mul(r, x)
    z = If(flag) <
        then_branch = a () => (float[?,?] p) { p = ReduceMax<axes = [1], keepdims = 0>(y) },
        else_branch = b () => (float[?,?] q) { q = ReduceSum<axes = [2], keepdims = 0>(y) }> }"""


def test_a_raised_opset_keeps_results_names_and_notes():
    model = parse(OLD, opset=11, ir=6)
    model.graph.node[2].metadata_props.add(key="made by", value="line 7")
    result = graphopt.optimize(model, opset=18, target="onnx", passes=[])
    onnx.checker.check_model(result.model, full_check=True)
    assert [(e.domain, e.version) for e in result.model.opset_import] == [("", 18)]
    assert result.model.ir_version == 8
    assert (result.model.graph.input, result.model.graph.output) == (
        model.graph.input,
        model.graph.output,
    )
    (node,) = (node for node in result.model.graph.node if node.name == "sum")
    assert node.metadata_props[0].value == "line 7"
    assert [step["name"] for step in result.stats["passes"]] == ["import", "opset"]
    assert result.stats["verification"]["status"] == "passed"
    for flag in (True, False):
        feeds = draw(model) | {"flag": np.array(flag)}
        assert_same(run(result.model, feeds), run(model, feeds))


def test_an_opset_can_be_lowered_and_is_then_fused():
    model = parse("(float[N,64] x) => (float[N,64] y) { a = Abs(x) y = Tanh(a) }", opset=21)
    result = graphopt.optimize(model, opset=17, target="cpu")
    assert {f.opset_import[0].version for f in result.model.functions} == {17}
    assert result.stats["verification"]["kernels_checked"] == 1


def test_large_weights_are_not_read_for_the_converter(tmp_path, monkeypatch):
    onnx.save(weighty(), tmp_path / "m.onnx")
    read, counts = FileRange.read, []
    monkeypatch.setattr(FileRange, "read", lambda *args: counts.append(args[2]) or read(*args))
    result = graphopt.optimize(tmp_path / "m.onnx", opset=21, target="onnx", verify=False)
    assert sum(counts) <= 512
    assert result.model.graph.input == weighty().graph.input
    assert_same(run(result.model, draw(weighty())), run(weighty(), draw(weighty())), 0)


def with_weights(body, opset, type):
    """`x` is an image, and `v4` a vector of 4 weights."""
    model = parse(f"({type}[N,4,6,M] x) => ({type}[?,?,?,?] y) {body}", opset, ir=7)
    for size in (2, 4):
        values = np.random.default_rng(size).standard_normal(size, "f")
        model.graph.initializer.append(numpy_helper.from_array(values, f"v{size}"))
    return model


def scaled(numbers, node):
    return f"<float[4] s = {{{numbers}}}> {{ y = {node} }}"


# The body, its opset, those that it is converted to, and its type if that is not float.
CHANGED = [
    *((f"{{ y = {op}<axis = 1>(x) }}", 13, (12, 7)) for op in ("Softmax", "LogSoftmax", "Hardmax")),
    *((f"{{ y = {op}(x) }}", 11, (13, 10)) for op in ("Softmax", "LogSoftmax", "Hardmax")),
    ("{ y = Softmax(x) }", 13, (11, 9)),
    ("{ y = GroupNormalization<num_groups = 2>(x, v2, v2) }", 18, (21, 17)),
    ("{ y = GroupNormalization<num_groups = 2>(x, v4, v4) }", 21, (18, 11)),
    (
        """{ t = Transpose<perm = [0, 3, 2, 1]>(x) n, m, r = LayerNormalization(t, v4, v4)
        y = Sum(n, m, r) }""",
        17,
        (16, 9),
    ),
    ("{ t = Transpose<perm = [0, 3, 2, 1]>(x) y = RMSNormalization(t, v4) }", 23, (17, 13)),
    ("{ a = Gelu(x) b = Mish(a) y = HardSwish(b) }", 20, (17, 11)),
    ("{ y = Attention(x, x, x) }", 23, (17,)),
    *((scaled(s, "Resize(x, s)"), 10, (11, 13, 19)) for s in ("1,1,0.7,0.6", "1,1,0.6,1.7")),
    (scaled("1,1,0.7,2.5", 'Resize<mode = "linear">(x, s)'), 10, (11, 18)),
    (scaled("1,1,1.5,2", "Upsample(x, s)"), 9, (7, 10, 13)),
    ("{ y = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x) }", 7, (9, 10, 11)),
    ('<int64[2] s = {9, 4}> { y = Resize<axes = [3, -2]>(x, "", "", s) }', 18, (17, 11)),
    (
        scaled(
            "1,1,2,2",
            """Resize<coordinate_transformation_mode = "asymmetric",
            nearest_mode = "floor">(x, "", s)""",
        ),
        13,
        (11, 10, 9),
    ),
    ("{ y = Clip<min = 0.0, max = 1e9>(x) }", 10, (11, 13), "float16"),
    ("{ y = Clip<max = 0.5>(x) }", 10, (13,)),
    ("{ m = ReduceMean(x) a = Squeeze(m) y = Clip(x, a) }", 13, (10,)),
    ("<int64 a = {-2}, int64 b = {3}> { y = Clip(x, a, b) }", 13, (11,), "int64"),
    ("{ y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 1.5>(x) }", 10, (11, 18), "double"),
    ('<int64[2] p = {1, 2}, int64[1] a = {-2}> { y = Pad(x, p, "", a) }', 18, (17, 10)),
    ("{ a, y = Split<axis = -1, num_outputs = 2>(x) }", 18, (17, 11)),
    ("{ a, y = Split<axis = 2>(x) }", 11, (18, 10)),
    ("{ s = Shape<start = -3>(x) y = Expand(x, s) }", 15, (14, 9)),
    ("<int64[4] s = {-1, 2, 2, 3}> { y = Reshape<allowzero = 1>(x, s) }", 14, (13,)),
    ("<int64 k = {1}> { a = Trilu(x, k) b = Trilu<upper = 0>(x) y = Sub(a, b) }", 14, (13, 11)),
    ("<int64 e = {3}> { y = Pow(x, e) }", 15, (14, 11)),
    ("{ a = Mul(x, x) y = Add(a, x) }", 14, (13,), "int8"),
    ("{ a = Cast<to = 9>(x) m = ReduceMin(a) y = CastLike(m, x) }", 20, (19, 13)),
    ("{ y = ReduceSum<noop_with_empty_axes = 1>(x) }", 13, (12,)),
    ("{ a = Abs(v4) y = BatchNormalization(x, v4, v4, v4, a) }", 15, (13, 7)),
    ("{ y = Dropout<ratio = 0.3>(x) }", 10, (13,)),
    ('{ y = DepthToSpace<blocksize = 2, mode = "CRD">(x) }', 13, (10,)),
    ("{ q = Cast<to = 3>(x) y = DequantizeLinear(q, v4) }", 13, (21, 10)),
    (
        """<int64[1] k = {2}> { v, i = TopK(x, k) y = ScatterElements<axis = -1>(x, i, v) }""",
        16,
        (9,),
    ),
]


@pytest.mark.parametrize("case", CHANGED, ids=lambda case: f"{case[1]} {case[0][:60]}")
def test_a_node_whose_form_or_meaning_changed_gives_the_same(case):
    body, opset, targets, type = (*case, "float")[:4]
    model = with_weights(body, opset, type)
    for target in targets:
        result = graphopt.optimize(model, opset=target, target="onnx", passes=[], verify=False)
        onnx.checker.check_model(result.model, full_check=True)
        assert result.model.opset_import[0].version == target
        for feeds in (draw(model, N=2, M=5), draw(model, N=1, M=6)):
            assert_same(run(result.model, feeds), run(model, feeds))


def test_an_opset_that_graphopt_does_not_understand_is_raised_by_onnx():
    model = parse(
        """(float[2,3] x, float[3] b) => (float[2,3] y) {
        a = Add<broadcast = 1>(x, b) y = Softmax(a) }""",
        opset=6,
        ir=3,
    )
    result = graphopt.optimize(model, opset=13, target="onnx", verify=False).model
    feeds = {"x": np.zeros((2, 3), "f"), "b": np.log(np.float32([1, 1, 2]))}
    assert_same(run(result, feeds), [np.float32([[0.25, 0.25, 0.5]] * 2)])


@pytest.mark.parametrize(
    ("node", "opset", "cause"),
    [
        ('Einsum<equation = "abcd->abdc">(x)', 11, "opset 20 to 11: Einsum 'y' is newer"),
        ("AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(x)", 18, "attribute 'dilations'"),
        ('Pad<mode = "wrap">(x, p)', 18, "needs its mode 'wrap'"),
        ("Relu(x)", 3, "from 7 to"),
    ],
)
def test_what_cannot_be_converted_is_refused(node, opset, cause):
    model = with_weights(f"<int64[8] p = {{0, 0, 0, 1, 0, 0, 0, 1}}> {{ y = {node} }}", 20, "float")
    with pytest.raises(graphopt.InputError, match=cause):
        graphopt.optimize(model, opset=opset)


def test_a_wrong_conversion_is_blamed_on_the_converter(cli, save, monkeypatch):
    monkeypatch.delitem(ADAPTERS, "Softmax")
    text = "(float[N,3,4] x) => (float[N,3,4] y) { a = Abs(x) s = Softmax<axis = 1>(a) y = Neg(s) }"
    save(parse(text, opset=11))
    failed = cli("optimize m.onnx --opset 13 --target onnx --json", 1)
    fault = json.loads(failed.stdout)["fault"]
    assert (fault["pass"], fault["tensor"]) == ("opset", "s")
    assert "the conversion of the opset" in failed.stderr
    assert operators(onnx.load("m.opt.repro/model.onnx")) == {"Softmax": 1}
