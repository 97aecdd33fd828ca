"""Matrix products in the CPU's kernels, and what becomes of them without those."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

import graphopt
from benchmarks.planning import kernel_sizes, planned_kernels, taken
from graphopt.cli import main
from graphopt.cpu.targets import targets
from graphopt.io.runtime import CPU
from graphopt.library.launchers import CpuLauncher
from graphopt.partition.cpu import hoisting
from tests.fuzz.batches import runnable_instruction_sets
from tests.helpers import assert_same, draw, parse, run
from tests.kernels.weighted import final_graph, saved, served, with_weights

pytestmark = pytest.mark.every_target

ROWS = (0, 1, 2, 3, 5, 7, 13, 25, 151)


def linear(depth, width, stored="float32", opset=18):
    text = f"(float[N,{depth}] x) => (float[N,{width}] y) {{ y = MatMul(x, w) }}"
    return with_weights(text, stored, opset, w=(depth, width))


def layer(stored="bfloat16"):
    """An embedding that is tied to the last product, heads, a gate, a residual and a norm."""
    return with_weights(
        """(int64[B,N] ids) => (float[B,N,100] logits, float[B,2,N,32] k, float[B,2,N,32] v)
        <int64[4] heads = {0, 0, 2, 32}> {
            x = Gather(table, ids)
            qkv0 = MatMul(x, wqkv) qkv = Add(qkv0, bias)
            q, k0, v0 = Split<axis = 2, num_outputs = 3>(qkv)
            k1 = Reshape(k0, heads) k = Transpose<perm = [0, 2, 1, 3]>(k1)
            v1 = Reshape(v0, heads) v = Transpose<perm = [0, 2, 1, 3]>(v1)
            gate = MatMul(q, wgate) up = MatMul(q, wup) s = Sigmoid(gate)
            g = Mul(s, gate) h = Mul(g, up)
            down = MatMul(h, wdown) sum = Add(down, x)
            out = MatMul(sum, wout) both = Add(out, x) n = LayerNormalization(both, gain)
            turned = Transpose(table) logits = MatMul(n, turned) }""",
        stored,
        table=(100, 64), wqkv=(64, 192), bias=(192,), wgate=(64, 96), wup=(64, 96),
        wdown=(96, 64), wout=(64, 64), gain=(64,),
    )  # fmt: skip


@pytest.mark.parametrize("isa", runnable_instruction_sets())
@pytest.mark.parametrize(
    ("depth", "width", "stored"),
    [(64, 64, "float32"), (521, 131, "bfloat16"), (259, 80, "float16"), (300, 17, "float32")],
)
def test_each_variant_is_right_on_each_target(depth, width, stored, isa, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_MAX_ISA", isa)
    model = linear(depth, width, stored)
    path = saved(model, tmp_path)
    assert final_graph(path, tmp_path, "1")[0].keys() == {onnx.load(path).graph.node[0].op_type}
    session, x = served(path), draw(model, N=max(ROWS))["x"]
    exact = x.astype(float) @ numpy_helper.to_array(model.graph.initializer[0])
    (whole,) = session.run({"x": x})
    assert_same([whole], [np.float32(exact)])
    for rows in ROWS:  # a row's result does not depend on the variant that its neighbours choose
        assert_same(session.run({"x": x[:rows]}), [whole[:rows]], 0)


def test_the_rows_reach_each_variant():
    (kernel,) = planned_kernels(linear(521, 131, "bfloat16"))
    (choice,) = CpuLauncher(kernel, targets()[-1].lineage[-1]).choices(kernel.usual, usual=True)
    reached = {taken(choice, kernel_sizes(kernel, {"N": rows}))[0].name for rows in ROWS}
    assert reached == {"product", "product of a few rows", "product of one row"}


def test_the_number_of_threads_changes_no_bit(tmp_path):
    model = linear(700, 300)
    path, feeds = saved(model, tmp_path), draw(model, N=333)
    first, *others = (served(path, threads).run(feeds) for threads in (1, 2, 5))
    for other in others:
        assert_same(other, first, 0)


def test_a_layer_is_right_with_its_epilogues_in_the_products(tmp_path):
    model = layer()
    result = graphopt.optimize(model, target="cpu")
    assert result.stats["verification"]["status"] == "passed"
    held = {" ".join(k["operators"]) for k in result.stats["kernels"] if k["cpu_only"]}
    assert held == {
        "Gather",
        "Transpose MatMul",
        "MatMul",
        "MatMul Add",
        "MatMul Add Split Reshape Transpose Reshape Transpose",
        "MatMul Split Sigmoid Mul Mul",
    }
    session = served(result.save(tmp_path / "model.onnx")["model"])
    for batch, length in ((1, 1), (3, 5), (2, 77), (0, 4)):
        feeds = draw(model, B=batch, N=length)
        assert_same(session.run(feeds), run(model, feeds))


@pytest.mark.parametrize(
    ("shapes", "node"),
    [
        ("float[2,1,N,40] a, float[3,40,M] b", "MatMul(a, b)"),
        ("float[N] a, float[2,N,M] b", "MatMul(a, b)"),
        ("float[2,M,N] a, float[N] b", "MatMul(a, b)"),
        (
            "float[N,M] a, float[35,N] b, float[35] c",
            "Gemm<transA = 1, transB = 1, alpha = 0.5, beta = 2.0>(a, b, c)",
        ),
        ("float16[M,N] a, float16[N,33] b", "MatMul(a, b)"),
    ],
)  # fmt: skip
def test_any_product_can_be_a_kernel(shapes, node, tmp_path):
    model = parse(f"({shapes}) => (y) {{ y = {node} }}")
    model = onnx.shape_inference.infer_shapes(model)
    path = saved(model, tmp_path, fuse="always")
    assert onnx.load(path).graph.node[0].op_type.startswith("Cpu")
    for sizes in ({"N": 1, "M": 1}, {"N": 19, "M": 70}, {"N": 300, "M": 7}, {"N": 0, "M": 3}):
        feeds = {name: array / 4 for name, array in draw(model, **sizes).items()}
        assert_same(served(path).run(feeds), run(model, feeds))


@pytest.mark.parametrize(
    ("stored", "opset", "found"),
    [("bfloat16", 18, "BFLOAT16"), ("float16", 11, "FLOAT16"), ("float32", 18, "FLOAT")],
)
def test_weights_are_stored_in_16_bits_if_that_loses_nothing(stored, opset, found):
    (weight,) = graphopt.optimize(
        linear(64, 96, stored, opset), target="cpu"
    ).model.graph.initializer
    assert (onnx.TensorProto.DataType.Name(weight.data_type), weight.dims) == (found, [6, 64, 16])


def test_one_wide_weight_keeps_them_all_wide():
    model = linear(2048, 1024, "bfloat16")
    values = numpy_helper.to_array(model.graph.initializer[0]).copy()
    values[-1, -1] = 0.1
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(values, "w"))
    (weight,) = graphopt.optimize(model, target="cpu", verify=False).model.graph.initializer
    assert weight.data_type == onnx.TensorProto.FLOAT


def test_a_tied_embedding_is_stored_once(tmp_path):
    weights = onnx.load(saved(layer(), tmp_path)).graph.initializer
    assert sorted(w.name for w in weights if len(w.dims) > 1) == sorted(
        ["table", "wqkv", "wgate_merged", "wdown", "wout"]
    )


@pytest.mark.parametrize("cpu_only", [None, "0"])
def test_onnxruntime_is_back_at_the_plan_for_all_devices(cpu_only, tmp_path):
    packed = saved(layer(), tmp_path / "packed")
    plain = saved(layer(), tmp_path / "plain", skip="fuse-products")
    operators, weights = final_graph(packed, tmp_path, cpu_only)
    assert (operators, weights) == final_graph(plain, tmp_path, cpu_only)
    assert operators["MatMul"] + operators["Gemm"] == 5


def test_the_library_and_load_find_out_that_there_is_only_a_cpu(tmp_path, monkeypatch):
    path = saved(linear(64, 64), tmp_path)

    def operators(open_with):
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "final.onnx")
        open_with(options)
        return [node.op_type[:3] for node in onnx.load(tmp_path / "final.onnx").graph.node]

    def plainly(options):
        options.register_custom_ops_library(str(path.with_suffix(".so")))
        ort.InferenceSession(path, options, [CPU])

    has_other = "CUDAExecutionProvider" in ort.get_available_providers()
    assert has_other or operators(plainly) == ["Cpu"]
    assert operators(lambda options: graphopt.load(path, [CPU], options)) == ["Cpu"]


def test_the_setting_is_0_or_1(tmp_path):
    with pytest.raises(Exception, match="cpu_only: it is 0 or 1"):
        final_graph(saved(linear(64, 64), tmp_path), tmp_path, "yes")


def test_other_commands_see_through_the_packing(tmp_path):
    packed = saved(layer(), tmp_path / "packed")
    plain = saved(layer(), tmp_path / "plain", skip="fuse-products")
    compared = ["diff", str(plain), str(packed), "--ignore", "fusions,storage"]
    assert CliRunner().invoke(main, compared).exit_code == 0
    found = json.loads(CliRunner().invoke(main, ["inspect", str(packed), "--json"]).stdout)
    assert found["operators"]["MatMul"] == 5
    assert "float32[64, 192]" in [weight["type"] for weight in found["weights"]["largest"]]
    assert sum(kernel["uses"] for kernel in found["cpu_kernels"]) == 6
    again = saved(packed, tmp_path / "again")
    assert CliRunner().invoke(main, ["diff", str(packed), str(again)]).exit_code == 0
    standard = graphopt.optimize(packed, target="onnx").model.graph
    assert all(w.data_type != onnx.TensorProto.BFLOAT16 for w in standard.initializer)
    assert all(len(w.dims) <= 2 for w in standard.initializer)


@pytest.mark.parametrize(
    ("text", "shapes", "options"),
    [
        ("(float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }", {"w": (8, 8)}, {}),
        ("(float[N,4096] x) => (float[N,2] y) { y = MatMul(x, w) }", {"w": (4096, 2)}, {}),
        ("(float[N,99] x, float[99,99] w) => (float[N,99] y) { y = MatMul(x, w) }", {}, {}),
        (
            "(float[99,99] x) => (float[99,99] y) { p = MatMul(x, w) y = Add(p, w) }",
            {"w": (99, 99)},
            {},
        ),
        ("(float[N,99] x) => (float[N,99] y) { y = MatMul(x, w) }", {"w": (99, 99)}, {"keep": "y"}),
        (
            "(float[N,99] x) => (float[N,99] y) { y = MatMul(x, w) }",
            {"w": (99, 99)},
            {"target": "cuda"},
        ),
    ],
)
def test_what_would_not_pay_is_left_to_onnxruntime(text, shapes, options):
    assert not planned_kernels(with_weights(text, **shapes), **options)


def test_external_data_is_aligned_for_mapping(tmp_path):
    result = graphopt.optimize(linear(1024, 512), target="cpu", verify=False)
    path = result.save(tmp_path / "model.onnx", external_data=True)["model"]
    (weight,) = onnx.load(path, load_external_data=False).graph.initializer
    assert int({each.key: each.value for each in weight.external_data}["offset"]) % 4096 == 0
    feeds = draw(linear(1024, 512))
    assert_same(served(path).run(feeds), run(linear(1024, 512), feeds))


@pytest.mark.parametrize("precision", [None, "int8"])
def test_branches_get_kernels_and_share_one_copy_of_a_weight_without_them(
    precision, tmp_path, monkeypatch
):
    monkeypatch.setattr(hoisting, "_LEAST_BYTES", 0)
    model = with_weights(
        """(float[N,64] x, bool a, bool b) => (float[N,80] y) { y = If(a) <
            then_branch = g () => (float[N,80] p) { p = MatMul(x, w) },
            else_branch = h () => (float[N,80] q) { q = If(b) <
                then_branch = i () => (float[N,80] r) { t = MatMul(x, w) r = Tanh(t) },
                else_branch = j () => (float[N,80] s) { s = MatMul(x, v) }> }> }""",
        "bfloat16", w=(64, 80), v=(64, 80),
    )  # fmt: skip
    result = graphopt.optimize(model, arch="sm_80", precision=precision)
    assert result.stats["verification"]["status"] == "passed"
    path = result.save(tmp_path / "model.onnx")["model"]
    for a, b in ((True, True), (False, True), (False, False)):
        feeds = draw(model, N=5) | {"a": np.array(a), "b": np.array(b)}
        for got in (graphopt.load(path).run(None, feeds), run(path, feeds)):
            assert_same(got, run(model, feeds), 0.05 if precision else 1e-5)
    final_graph(path, tmp_path, "1")
    assert "MatMul" not in {n.op_type[:6] for n in nested(tmp_path / "final.onnx", "node")}
    final_graph(path, tmp_path)
    large = [w for w in nested(tmp_path / "final.onnx", "initializer") if np.prod(w.dims) > 4000]
    assert len(large) == 2


def nested(path, field):
    graphs = [onnx.load(path).graph]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        yield from getattr(graph, field)
