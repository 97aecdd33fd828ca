"""`--precision`: what is narrowed, what is kept wider, and what the user is told."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import TensorProto, numpy_helper

import graphopt
from benchmarks.planning import planned_kernels
from graphopt.cli import main
from graphopt.errors import InputError
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.precision.rounding import blocks_for, quantised
from graphopt.precision.samples import lifelike_sample
from graphopt.verify.judging.reference import Criteria, Reference
from graphopt.verify.running.trials import Runnable, trials
from tests.helpers import draw, operators, parse, run
from tests.kernels.weighted import final_graph, saved, served, with_weights

UNFUSED = {"target": "cpu", "fuse": "never"}


def decoder(opset=17):
    """A tied table, a norm, a gate and a Gemm."""
    return with_weights(
        """(int64[B,N] ids) => (float[B,N,96] logits, float[B,64] first)
        <float two = {2}, float epsilon = {1e-6}, int64 zero = {0}> {
            x = Gather(table, ids)
            squares = Pow(x, two) mean = ReduceMean<axes = [-1]>(squares) e = Add(mean, epsilon)
            size = Sqrt(e) n = Div(x, size)
            gate = MatMul(n, wgate) up = MatMul(n, wup) s = Sigmoid(gate) h = Mul(s, up)
            ["down"] d = MatMul(h, wdown) sum = Add(d, x)
            turned = Transpose(table) logits = MatMul(sum, turned)
            row = Gather<axis = 1>(sum, zero) first = Gemm<transB = 1>(row, wpool, bias) }""",
        opset=opset,
        table=(96, 128), wgate=(128, 80), wup=(128, 80), wdown=(80, 128), wpool=(64, 128),
        bias=(64,),
    )  # fmt: skip


def branches(**changes):
    """Three products whose results are added up."""
    model = with_weights(
        """(float[N,64] x, float[N,64] u, float[N,64] v) => (float[N,64] y) {
            ["first"] a = MatMul(x, wa) ["second"] b = MatMul(u, wb) ["third"] c = MatMul(v, wc)
            y = Sum(a, b, c) }""",
        wa=(64, 64), wb=(64, 64), wc=(64, 64),
    )  # fmt: skip
    for tensor in model.graph.initializer:
        change = changes.get(tensor.name, lambda weight: weight)
        changed = change(numpy_helper.to_array(tensor)).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    return model


def error(got, want):
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(got, want, strict=True))


def kept(result):
    return {each["name"]: each["precision"] for each in result.stats["precision"]["kept"]}


def weight_bytes(model):
    return sum(len(each.raw_data) for each in model.graph.initializer)


@pytest.mark.parametrize(
    ("precision", "least", "most", "size"),
    [
        ("fp16", 1e-5, 5e-3, 0.52),
        ("bf16", 1e-4, 2e-2, 0.52),
        ("int8", 1e-3, 4e-2, 0.3),
        ("int4", 4e-2, 0.25, 0.22),
    ],
)
def test_a_model_is_smaller_and_within_its_budget(precision, least, most, size, tmp_path):
    model = decoder()
    result = graphopt.optimize(model, target="cpu", precision=precision)
    assert result.stats["verification"]["status"] == "passed"
    assert (result.model.graph.input, result.model.graph.output) == (
        model.graph.input,
        model.graph.output,
    )
    assert weight_bytes(result.model) < size * weight_bytes(model)
    assert not {"MatMul", "Gemm", "MatMulNBits"} & set(operators(result.model))
    path, feeds = result.save(tmp_path / "model.onnx")["model"], draw(model, B=2, N=19)
    for got in (served(path).run(feeds), run(path, feeds)):
        assert least < error(got, run(model, feeds)) < most


def test_small_weights_that_meet_large_activations_keep_their_digits():
    sizes = np.where(np.arange(64) % 8, 1, 0.05)
    model = branches(wa=lambda weight: weight * sizes[:, None])
    feeds = draw(model, N=50)
    feeds = {name: (x / sizes * (name == "x")).astype(np.float32) for name, x in feeds.items()}
    result = graphopt.optimize(model, precision="int8", **UNFUSED)
    assert operators(result.model)["Mul"] == 1
    assert error(run(result.model, feeds), run(model, feeds)) < 0.02  # 0.04 with rows as they are


def test_one_position_that_is_far_off_breaks_the_default_budget():
    def with_opposed_rows(weight):
        weight = weight.copy()
        weight[1] = -weight[0] * 0.9
        return weight

    model = branches(wb=with_opposed_rows)
    feeds = draw(model, N=400)
    feeds["u"][7, :2] = 900, 1000  # these cancel, but their weights' errors do not
    options = {"precision": "int8", "inputs": feeds, **UNFUSED}
    assert not kept(graphopt.optimize(model, max_relative_error=0.04, **options))
    assert kept(graphopt.optimize(model, **options)) == {"second": "fp16"}


def test_rows_are_quantised_in_the_kernel_of_their_norm():
    held = [kernel.operators for kernel in planned_kernels(decoder(), precision="int8")]
    assert any({"ReduceMean", "MatMulNBits", "Sigmoid"} <= set(each) for each in held)


def test_fp16_leaves_casts_only_inside_fusions_and_at_the_outputs():
    result = graphopt.optimize(decoder(), target="cuda", arch="sm_80", precision="fp16")
    assert operators(result.model)["Cast"] <= len(result.model.graph.output)
    large = (each for each in result.model.graph.initializer if len(each.dims) > 1)
    assert {each.data_type for each in large} == {TensorProto.FLOAT16}


def test_the_product_that_costs_most_is_found_and_kept_wider():
    model = branches(wb=lambda weight: weight * 30)
    result = graphopt.optimize(model, precision="int4", max_relative_error=0.02, **UNFUSED)
    assert kept(result) == {"second": "int8"}
    assert "in int4, alone, it errs by 0.0" in result.stats["precision"]["kept"][0]["reason"]
    assert result.stats["precision"]["converted"] == {"int4": 2, "int8": 1}


def test_the_choice_follows_the_inputs_that_are_given():
    feeds = draw(branches(), N=20)
    feeds["v"] *= 1000
    options = {"precision": "int8", "max_relative_error": 4e-3, **UNFUSED}
    result = graphopt.optimize(branches(), inputs=feeds, **options)
    assert kept(result) == {"third": "fp16"}
    assert not result.stats["precision"]["made_up_inputs"]


def made_up_feeds(model):
    with trials() as bench:
        runnable = Runnable(import_model(Source(model)))
        return lifelike_sample(Reference(runnable, bench, (), Criteria())).feeds


@pytest.mark.parametrize(("scaling", "is_silenced"), [("Mul", True), ("Div", False)])
def test_a_made_up_sound_ends_in_silence_unless_that_gives_nan(scaling, is_silenced):
    model = with_weights(
        f"""(float[1,8,100] sound, float[1,8,100] features) => (float[1,8,100] y) {{
            scaled = {scaling}(sound, sound) heard = Conv(scaled, w) y = Add(heard, features) }}""",
        w=(8, 8, 1),
    )
    feeds = made_up_feeds(model)
    assert feeds["sound"][..., :50].all() and feeds["features"].all()
    assert feeds["sound"][..., 50:].any() != is_silenced


def test_a_made_up_cache_is_emptied_with_its_part_of_the_mask():
    model = with_weights(
        """(float[B,N,64] tokens, float[B,1,P,64] past, float[B,T] mask)
        => (float[B,1,?,64] present, float[B,1,?,?] y) <int64[2] middle = {1, 2}> {
            heads = Constant<value_ints = [1]>() x = Unsqueeze(tokens, heads)
            k = MatMul(x, w) present = Concat<axis = 2>(past, k)
            t = Transpose<perm = [0, 1, 3, 2]>(present) s = MatMul(x, t)
            m = Unsqueeze(mask, middle) y = Mul(s, m) }""",
        w=(64, 64),
    )
    feeds = made_up_feeds(model)
    assert (feeds["past"].shape[2], feeds["mask"].shape[1]) == (0, feeds["tokens"].shape[1])


def test_keep_overrules_the_choice():
    result = graphopt.optimize(branches(), precision="int8", keep="fir*", **UNFUSED)
    assert kept(result) == {"first": None}
    assert operators(result.model)["MatMul"] == 1


def test_what_would_overflow_float16_stays_float32_with_narrow_weights():
    model = branches(wc=lambda weight: weight * 4e4)
    result = graphopt.optimize(model, precision="fp16", target="onnx")
    assert kept(result) == {"third": None, "y": None}
    assert "too near the end of float16" in result.stats["precision"]["kept"][0]["reason"]
    assert {each.data_type for each in result.model.graph.initializer} == {TensorProto.FLOAT16}


@pytest.mark.parametrize("target", ["onnx", "cpu"])
def test_a_mask_that_the_measured_inputs_never_used_is_safe(target):
    model = with_weights(
        """(float[1,N,64] x, float[1,1,N] mask) => (float[1,N,64] y)
        <float one = {1}, float lowest = {-3.4028235e38}> {
            q = MatMul(x, wq) k = MatMul(x, wk) t = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, t)
            hidden = Sub(one, mask) bias = Mul(hidden, lowest) m = Add(s, bias)
            p = Softmax(m) y = MatMul(p, x) }""",
        wq=(64, 64), wk=(64, 64),
    )  # fmt: skip
    feeds = {"x": draw(model, N=8)["x"] / 4, "mask": np.ones((1, 1, 8), np.float32)}
    options = {"precision": "fp16", "inputs": feeds, "target": target, "fuse": "never"}
    result = graphopt.optimize(model, **options)
    for shown in (3, 0):
        feeds["mask"][..., shown:] = 0
        assert error(run(result.model, feeds), run(model, feeds)) < 5e-3


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_products_in_nested_graphs_are_narrowed(precision):
    model = with_weights(
        """(float[N,64] x, bool flag) => (float[N,64] y) { y = If(flag) <
            then_branch = a () => (float[N,64] p) { p = MatMul(x, w) },
            else_branch = b () => (float[N,64] q) { t = MatMul(x, w) q = Tanh(t) }> }""",
        w=(64, 64),
    )
    result = graphopt.optimize(model, precision=precision, **UNFUSED)
    assert result.stats["verification"]["status"] == "passed"
    assert weight_bytes(result.model) <= weight_bytes(model) / 2


def test_a_convolution_says_why_it_is_not_quantised():
    text = '(float[N,24,H,W] x) => (float[N,32,?,?] y) { ["conv"] y = Conv(x, w) }'
    result = graphopt.optimize(with_weights(text, w=(32, 24, 3, 3)), precision="int8", **UNFUSED)
    ((name, precision, reason),) = map(dict.values, result.stats["precision"]["kept"])
    assert (name, precision, "convolution" in reason) == ("conv", "fp16", True)


@pytest.mark.parametrize("window", [(3, 3), (5,)])
def test_convolutions_multiply_bytes_and_are_plain_without_the_library(window, tmp_path):
    sizes, ones = ",".join("HW"[: len(window)]), [1] * len(window)
    model = with_weights(
        f"""(float[N,32,{sizes}] x) => (float[N,45,{",".join("?" * len(window))}] y) {{
            a = Conv<pads = {ones * 2}>(x, u, bias) b = Relu(a) c = Conv(b, v) d = Relu(c)
            y = Conv<strides = {[2] * len(window)}, dilations = {[2] * len(window)}>(d, w) }}""",
        u=(64, 32, *window), bias=(64,), v=(512, 64, *ones), w=(45, 512, *window),
    )  # fmt: skip
    result = graphopt.optimize(model, target="cpu", precision="int8", max_relative_error=0.1)
    assert result.stats["verification"]["status"] == "passed"
    assert result.stats["precision"]["rows_in_bytes"] == 3
    assert weight_bytes(result.model) < 0.3 * weight_bytes(model)
    path, feeds = result.save(tmp_path / "model.onnx")["model"], draw(model, N=2, H=19, W=12)
    plain = run(path, feeds)
    assert 1e-3 < error(served(path).run(feeds), plain) < error(plain, run(model, feeds)) < 0.04
    assert final_graph(path, tmp_path)[0].keys() <= {"Conv", "FusedConv"}
    again = graphopt.optimize(path, target="onnx").model
    assert operators(again).keys() == {"Conv", "Relu"}
    assert error(run(again, feeds), plain) < 1e-6


def test_an_opset_without_bfloat16_gets_float16_weights():
    result = graphopt.optimize(decoder(opset=11), precision="bf16", **UNFUSED)
    assert list(result.stats["precision"]["converted"]) == ["fp16"]
    assert weight_bytes(result.model) < 0.52 * weight_bytes(decoder())


def test_fp16_needs_no_operator_that_an_old_opset_lacks():
    model = with_weights(
        "(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", opset=7, w=(64, 64)
    )
    result = graphopt.optimize(model, precision="fp16", **UNFUSED)
    assert result.stats["precision"]["converted"] == {"fp16": 1}


def test_fp16_leaves_the_statistics_of_a_norm_float32():
    model = with_weights(
        """(float[N,64] x) => (float[N,64] y) {
            a = MatMul(x, w) n, mean, spread = LayerNormalization(a, gain)
            scaled = Div(n, spread) y = Add(scaled, mean) }""",
        w=(64, 64), gain=(64,),
    )  # fmt: skip
    result, feeds = graphopt.optimize(model, precision="fp16", **UNFUSED), draw(model)
    assert error(run(result.model, feeds), run(model, feeds)) < 5e-3


def test_a_shallow_matrix_is_not_padded_to_blocks():
    model = with_weights("(float[N,2] x) => (float[N,4096] y) { y = MatMul(x, w) }", w=(2, 4096))
    result = graphopt.optimize(model, precision="int8", **UNFUSED)
    assert weight_bytes(result.model) == weight_bytes(model) / 2


@pytest.mark.filterwarnings("error")
def test_a_float16_model_is_quantised_without_a_warning():
    model = parse("(float16[N,64] x) => (float16[N,64] y) { y = MatMul(x, w) }")
    weight = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float16)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    result = graphopt.optimize(model, precision="int8", **UNFUSED)
    assert result.stats["precision"]["converted"] == {"int8": 1}


def test_the_command_says_what_it_rests_on_and_exits_1_if_the_budget_allows_nothing(tmp_path):
    onnx.save(branches(), tmp_path / "m.onnx")

    def optimize(*flags):
        words = ["optimize", str(tmp_path / "m.onnx"), "--precision", "int8", "--fuse", "never"]
        return CliRunner().invoke(main, [*words, *flags])

    failed = optimize("--max-error", "1e-6", "--json")
    assert failed.exit_code == 1 and "the budget allows no int8 at all" in failed.stderr
    assert json.loads(failed.stdout)["verification"]["status"] == "failed"
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    done = optimize("--report", str(tmp_path / "report.html"))
    for text in (done.stdout, (tmp_path / "report.html").read_text()):
        assert "3 in int8; the budget is --max-relative-error=0.04" in text
        assert "it needs its library" in text
        assert "made-up inputs alone" in text


def test_bad_options_are_refused():
    with pytest.raises(InputError, match="precision is one of fp16, bf16, int8, int4"):
        graphopt.optimize(branches(), precision="fp8")
    with pytest.raises(InputError, match="--target onnx rules out"):
        graphopt.optimize(branches(), precision="int8", target="onnx")


def test_it_is_never_the_default(tmp_path):
    feeds = draw(branches())
    got = run(saved(branches(), tmp_path, fuse="never"), feeds)
    assert error(got, run(branches(), feeds)) < 1e-6


@pytest.mark.parametrize(("bits", "most"), [(8, 0.007), (7, 0.0125), (4, 0.083)])
def test_rounding_errs_as_little_as_its_bits_allow(bits, most):
    columns = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    columns[0] = 0
    codes, scales, zeros = quantised(columns, blocks_for(256, 64, 4 if bits == 4 else 8), bits)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(64, 8, 32)
    assert codes.max() < 2**bits
    middle = 2.0 ** (bits - 1) if zeros is None else np.float32(zeros[..., None])
    restored = ((codes - middle) * scales[..., None]).reshape(64, 256)
    assert error([restored], [columns]) < most
