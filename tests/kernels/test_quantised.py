"""Products by weights of 8 and 4 bits, as models arrive with them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphopt
from benchmarks.planning import planned_kernels
from tests.fuzz.batches import runnable_instruction_sets, runnable_targets
from tests.helpers import assert_same, draw, operators, parse, run
from tests.kernels.weighted import final_graph, saved, served

pytestmark = pytest.mark.every_target

ROWS = (0, 1, 3, 11, 50)
# Depth, width, bits, block size, and whether there are zero points and a bias.
BLOCKWISE = [(256, 48, 8, 128, False), (150, 67, 4, 32, True), (512, 32, 8, 256, True)]


def with_constants(text, **arrays):
    model = parse(text, domains=', "com.microsoft": 1')
    model.graph.initializer.extend(map(numpy_helper.from_array, arrays.values(), arrays))
    return model


def blockwise(depth, width, bits, size, is_full, extra=""):
    random, count = np.random.default_rng(depth), -(-depth // size)
    arrays = {
        "w": random.integers(0, 256, (width, count, size * bits // 8), np.uint8),
        "scales": (random.standard_normal(width * count) / 2**bits / 16).astype(np.float32),
    }
    if is_full:
        arrays["zeros"] = random.integers(0, 256, (width, -(-count * bits // 8)), np.uint8)
        arrays["bias"] = random.standard_normal(width).astype(np.float32)
    sizes = f"K = {depth}, N = {width}, bits = {bits}, block_size = {size}{extra}"
    node = f"com.microsoft.MatMulNBits<{sizes}>(x, w, scales{', zeros, , bias' * is_full})"
    text = f"(float[B,N,{depth}] x) => (float[B,N,{width}] y) {{ y = {node} }}"
    return with_constants(text, **arrays)


def with_byte_rows(depth, width, bits, size, is_full):
    """One that lets its rows be rounded to bytes, with codes that leave room for that."""
    model = blockwise(depth, width, bits, size, is_full, ", accuracy_level = 4")
    for tensor in model.graph.initializer:
        if bits == 8 and tensor.name in ("w", "zeros"):
            tensor.raw_data = bytes(byte >> 1 for byte in tensor.raw_data)
    return model


@pytest.mark.parametrize("form", BLOCKWISE)
def test_rows_of_bytes_err_by_half_a_step_and_alike_on_each_target(form, tmp_path, monkeypatch):
    model, (depth, _, _, size, _) = with_byte_rows(*form), form
    path, x = saved(model, tmp_path), draw(model, B=1, N=max(ROWS))["x"]
    x[0, 1], x[0, 2] = 0, -1  # the largest sums
    blocks = np.pad(x, [(0, 0), (0, 0), (0, -depth % size)]).reshape(-1, size)
    peaks = np.maximum(abs(blocks).max(1, keepdims=True), 1e-30)
    rounded = (np.rint(blocks * (127 / peaks)) * peaks / 127).reshape(1, max(ROWS), -1)[..., :depth]
    model.graph.node[0].attribute.pop()
    (want,) = run(model, {"x": rounded})
    results = []
    for isa in (
        target.name for target in runnable_targets() if target.lineage[-1].name != "baseline"
    ):
        monkeypatch.setenv("GRAPHOPT_MAX_ISA", isa)
        results += served(path).run({"x": x})
        assert abs(results[-1] - want).max() < 1e-4 * abs(want).max()
        for rows in ROWS:
            assert_same(served(path).run({"x": x[:, :rows]}), [results[0][:, :rows]], 0)


@pytest.mark.parametrize("form", BLOCKWISE)
def test_blocks_are_right_on_each_target(form, tmp_path, monkeypatch):
    model = blockwise(*form)
    path, x = saved(model, tmp_path), draw(model, B=1, N=max(ROWS))["x"]
    x[0, 1] = 0
    x[0, 2, 5] = 3e4  # an outlier takes digits from its own block alone
    (want,) = run(model, {"x": x})
    for isa in runnable_instruction_sets():
        monkeypatch.setenv("GRAPHOPT_MAX_ISA", isa)
        assert ("MatMulNBits" in final_graph(path, tmp_path, "1")[0]) == (isa == "baseline")
        session = served(path)
        (whole,) = session.run({"x": x})
        assert (abs(whole - want) <= 3e-4 * abs(want).max(-1, keepdims=True)).all()
        for rows in ROWS if isa != "baseline" else ():
            assert_same(session.run({"x": x[:, :rows]}), [whole[:, :rows]], 0)


def test_the_largest_sums_do_not_overflow_and_a_nan_spoils_its_own_row(tmp_path):
    model = blockwise(*BLOCKWISE[-1])
    for tensor, byte in ((model.graph.initializer[0], 255), (model.graph.initializer[2], 0)):
        tensor.raw_data = bytes([byte]) * len(tensor.raw_data)
    x = np.ones((1, 3, 512), np.float32)
    x[0, 1, 7], x[0, 2] = np.nan, -1e-30
    assert_same(served(saved(model, tmp_path)).run({"x": x}), run(model, {"x": x}), 1e-4)


def test_the_check_allows_for_the_rounding_of_rows():
    model = blockwise(*BLOCKWISE[0])
    weight, x = model.graph.initializer[0], draw(model, B=1, N=9)["x"]
    codes = numpy_helper.to_array(weight).copy()
    codes[:, 0, 5], x[..., 5] = 128, 3e3  # an outlier that counts for nothing, but takes digits
    weight.raw_data = codes.tobytes()
    result = graphopt.optimize(model, target="cpu", inputs={"x": x})
    assert result.stats["verification"]["status"] == "inconclusive"


@pytest.mark.parametrize("form", [(64, 64, 4, 16, False), (256, 64, 2, 32, False)])
def test_other_blocks_are_left_to_onnxruntime(form):
    assert not planned_kernels(blockwise(*form))


@pytest.mark.parametrize(("rows", "weights"), [("uint8", "int8"), ("int8", "uint8")])
def test_products_of_bytes_are_exact(rows, weights, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_MAX_ISA", "avx2")  # with VNNI, onnxruntime keeps them
    random = np.random.default_rng(0)

    def any_of(dtype, *shape):
        return random.integers(0, 256, shape, np.uint8).view(dtype)

    w, zeros = any_of(weights, 832, 21), any_of(weights, 21)
    text = f"({rows}[N,832] x, {rows} z) => (int32[N,21] y) {{ y = MatMulInteger(x, w, z, zeros) }}"
    path = saved(with_constants(text, w=w, zeros=zeros), tmp_path)
    assert "MatMulInteger" not in operators(onnx.load(path))
    for count in ROWS[1:]:
        x, z = any_of(rows, count, 832), any_of(rows, 1).reshape(())
        exact = (x.astype(np.int32) - z) @ (w.astype(np.int32) - zeros)
        assert_same(served(path).run({"x": x, "z": z}), [exact])


def between_conversions(nodes, rows="uint8", is_by_column=True, results="float[N,48] y"):
    """The nodes have `a`, dequantised rows; `b` and `c`, weights; and `t`, one's transpose."""
    random, arrays, prologue = np.random.default_rng(0), {}, ""
    for name, shape, axis in (("b", (96, 48), 1), ("c", (96, 48), 1), ("t", (48, 96), 0)):
        sizes = (48,) * is_by_column
        arrays[f"{name}w"] = random.integers(-64, 64, shape, np.int8)  # onnxruntime may saturate
        arrays[f"{name}s"] = (1 + random.random(sizes, np.float32)) / np.float32(600)
        arrays[f"{name}z"] = random.integers(-9, 9, sizes, np.int8)
        prologue += f"{name} = DequantizeLinear<axis = {axis}>({name}w, {name}s, {name}z) "
    return with_constants(
        f"""(float[N,96] x) => ({results}) {{ {prologue}
            q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) {nodes} }}""",
        s=np.float32(0.03), z=np.array(100, rows), bias=random.random(48, np.float32), **arrays,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("nodes", "rows", "is_by_column"),
    [
        ("m = MatMul(a, b) n = MatMul(a, c) y = Add(m, n)", "int8", True),
        ("y = Gemm<transB = 1, alpha = 0.5>(a, t, bias)", "uint8", True),
        ("u = Transpose(t) y = MatMul(a, u)", "uint8", True),
        ("u = Transpose(t) y = MatMul(a, u)", "int8", False),
    ],
)
def test_dequantised_operands_are_multiplied_as_integers(
    nodes, rows, is_by_column, tmp_path, monkeypatch
):
    monkeypatch.setenv("GRAPHOPT_MAX_ISA", "avx2")
    model = between_conversions(nodes, rows, is_by_column)
    path = saved(model, tmp_path)
    assert not {"MatMul", "Gemm", "DequantizeLinear"} & set(operators(onnx.load(path)))
    for count in ROWS[1:]:
        feeds = draw(model, N=count)
        assert_same(served(path).run(feeds), run(model, feeds), 1e-4)


def test_a_product_of_bytes_quantises_its_results_and_is_onnxruntimes_without_a_kernel(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("GRAPHOPT_MAX_ISA", "avx2")
    nodes = "m = MatMul(a, b) r = QuantizeLinear(m, s, z) d = DequantizeLinear(r, s, z) y = Tanh(d)"
    model = between_conversions(nodes)
    result = graphopt.optimize(model, target="cpu")
    assert result.stats["verification"]["status"] == "passed"
    (kernel,) = result.stats["kernels"]
    assert kernel["operators"][-3:] == ["QuantizeLinear", "DequantizeLinear", "Tanh"]
    path, feeds = result.save(tmp_path / "model.onnx")["model"], draw(model, N=200)
    gaps = abs(served(path).run(feeds)[0] - run(model, feeds)[0])
    assert gaps.max() <= 0.03 and (gaps > 1e-5).mean() < 1e-3  # a near tie may go either way
    assert "QLinearMatMul" in final_graph(path, tmp_path)[0]


def test_scales_along_the_depth_are_left_to_onnxruntime():
    model = between_conversions("y = MatMul(a, b)")
    model.graph.node[0].attribute[0].i = 0
    for tensor in (each for each in model.graph.initializer if each.name in ("bs", "bz")):
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).repeat(2), tensor.name)
        )
    assert not planned_kernels(model)


def test_a_dynamically_quantised_layer_has_its_scales_in_the_epilogue(tmp_path):
    random = np.random.default_rng(0)
    model = with_constants(
        """(float[N,128] x) => (float[N,64] y) {
            q, s, z = DynamicQuantizeLinear(x) m = MatMulInteger(q, w, z) f = Cast<to = 1>(m)
            both = Mul(s, scales) r = Mul(f, both) b = Add(r, bias) t = Tanh(b) y = Mul(t, b) }""",
        w=random.integers(-64, 64, (128, 64), np.int8),
        scales=random.random(64, np.float32) / 500,
        bias=random.random(64, np.float32),
    )
    result = graphopt.optimize(model, target="cpu")
    assert result.stats["verification"]["status"] == "passed"
    held = [" ".join(k["operators"]) for k in result.stats["kernels"] if k["cpu_only"]]
    assert held == ["MatMulInteger Cast Mul Add Tanh Mul"]
    path = result.save(tmp_path / "model.onnx")["model"]
    assert "DynamicQuantizeMatMul" in final_graph(path, tmp_path)[0]
