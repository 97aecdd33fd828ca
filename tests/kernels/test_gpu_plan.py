"""The kernels for the GPU alone: what follows a Conv, depthwise convolutions, and decoding."""

import json
import re
from collections import Counter

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphopt
from benchmarks.image_models import images, mobilenet
from benchmarks.language_models import Size, decoder, step
from benchmarks.planning import gpu_kernels
from graphopt.cli import main
from tests.devices import CUDA_DEVICES, run_on
from tests.emulator import Gpu, emulate
from tests.helpers import assert_same, draw, parse, run
from tests.kernels.weighted import final_graph, with_weights

# A Conv, its image and its weight.
DEPTHWISE = {
    "even bands": ("group = 5, pads = [1, 1, 1, 1]", "5,14,9", (5, 1, 3, 3)),
    "a ragged band": ("group = 3, pads = [2, 2, 2, 2]", "3,13,6", (3, 1, 5, 5)),
    "strided": ("group = 4, pads = [1, 0, 1, 1], strides = [2, 2]", "4,H,W", (4, 1, 3, 3)),
    "dilated": ("group = 2, pads = [2, 2, 2, 2], dilations = [2, 2]", "2,H,W", (2, 1, 3, 3)),
    "two to a channel": ('group = 3, auto_pad = "SAME_UPPER"', "3,H,7", (6, 1, 3, 2)),
    "windows apart": ("group = 2, strides = [2, 2]", "2,H,W", (2, 1, 2, 2)),
    "a signal": ("group = 6, pads = [3, 0]", "6,W", (6, 1, 4)),
}
SIZES = ({"N": 2, "H": 3, "W": 2}, {"N": 1, "H": 8, "W": 16}, {"N": 3, "H": 21, "W": 11})


def launched(kernels):
    return Counter(re.sub(r"_\d+_[0-9a-f]{16}", "", name) for name in kernels)


def in_halves(model):
    """The same model in float16, and that one's weights in the original."""
    narrow = onnx.ModelProto.FromString(model.SerializeToString())
    for wide, own in zip(model.graph.initializer, narrow.graph.initializer, strict=True):
        array = onnx.numpy_helper.to_array(wide).astype(np.float16)
        own.CopyFrom(onnx.numpy_helper.from_array(array, wide.name))
    for info in (*narrow.graph.input, *narrow.graph.output):
        info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return narrow


@pytest.mark.parametrize("device", CUDA_DEVICES)
@pytest.mark.parametrize("halves", [False, True], ids=["float32", "float16"])
def test_depthwise_convolutions_are_right(halves, device, compiled):
    inputs, outputs, nodes, weights = [], [], [], {}
    for n, (form, image, weight) in enumerate(DEPTHWISE.values()):
        inputs.append(f"float[N,{image}] x{n}")
        outputs.append(f"float[{','.join('?' * len(weight))}] y{n}")
        nodes.append(f"c{n} = Conv<{form}>(x{n}, w{n}, b{n}) y{n} = HardSwish(c{n})")
        weights |= {f"w{n}": weight, f"b{n}": weight[:1]}
    text = f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
    model = with_weights(text, **weights)
    model = in_halves(model) if halves else model
    path = compiled(model, fuse="auto", target="cuda")
    assert [node.op_type[:7] for node in onnx.load(path).graph.node] == ["GpuConv"] * len(DEPTHWISE)
    feeds = [draw(model, **sizes) for sizes in SIZES]
    for each, result in zip(feeds, run_on(device, path, feeds), strict=True):
        assert_same(result, run(model, each))
    if device == "emulator":
        assert launched(emulate(path, feeds[-1:])[0][1]) == {"stencil": 6, "pointwise": 1}


def small_mobilenet():
    return mobilenet("float32", stages=1, size=16)


@pytest.mark.parametrize("device", CUDA_DEVICES)
def test_each_conv_is_followed_by_one_kernel(device, compiled):
    model, feeds = small_mobilenet(), images(2, "float32", 16)
    held = {" ".join(kernel.operators) for kernel in gpu_kernels(model)}
    assert held == {"ConvBias Clip", "ConvBias Add", "Conv Clip"}
    assert_same(run_on(device, compiled(model, fuse="auto"), [feeds])[0], run(model, feeds), 1e-4)


@pytest.mark.parametrize("target", ["all", "cuda"])
def test_without_a_gpu_onnxruntime_has_the_graph_that_it_would_have_had(target, tmp_path):
    paths = [
        graphopt.optimize(small_mobilenet(), target=target, verify=False, arch="sm_80", skip=skip)
        .save(tmp_path / name / "model.onnx")["model"]
        for name, skip in (("fused", ()), ("plain", "fuse-cuda"))
    ]  # fmt: skip
    for cpu_only in (None, "0", "1"):
        fused, plain = (final_graph(path, tmp_path, cpu_only) for path in paths)
        renamed = [{re.sub("_.*", "", op) for op in graph[0]} for graph in (fused, plain)]
        assert (renamed[0], fused[0].total(), fused[1]) == (renamed[1], plain[0].total(), plain[1])


def test_what_the_cpu_would_do_lane_by_lane_is_fused_for_the_gpu():
    model = parse("(float[N,64] x) => (float[N,64] y) { a = Abs(x) y = Atan(a) }")
    assert [kernel.name[:11] for kernel in gpu_kernels(model)] == ["GpuAbsAtan_"]


def test_the_commands_show_which_kernels_are_the_gpus(tmp_path):
    onnx.save(small_mobilenet(), original := tmp_path / "model.onnx")
    made = CliRunner().invoke(main, ["optimize", str(original), "--arch", "sm_80", "--no-verify"])
    assert "On CUDA" in made.output and "On a CPU  100%" in made.output
    shown = CliRunner().invoke(main, ["inspect", str(tmp_path / "model.opt.onnx"), "--json"])
    depthwise = (k for k in json.loads(shown.output)["gpu_kernels"] if k["operators"][0] == "Conv")
    convolutions = (node for node in small_mobilenet().graph.node if node.op_type == "Conv")
    grouped = [n for n in convolutions if any(a.name == "group" and a.i > 1 for a in n.attribute)]
    assert sum(kernel["uses"] for kernel in depthwise) == len(grouped) > 0


def test_optimising_again_finds_each_conv_with_its_bias(compiled, tmp_path):
    onnx.save(small_mobilenet(), original := tmp_path / "original.onnx")
    path = compiled(original, fuse="auto")
    first = path.read_bytes()
    unfused = graphopt.optimize(path, target="onnx", verify=False).save(tmp_path / "unfused.onnx")
    simple = graphopt.optimize(original, target="onnx", verify=False).save(tmp_path / "simple.onnx")
    assert (
        CliRunner().invoke(main, ["diff", str(simple["model"]), str(unfused["model"])]).exit_code
        == 0
    )
    domains = {onnx.load_from_string(first).functions[0].domain}
    assert {onnx.load(compiled(onnx.load(path), fuse="auto")).functions[0].domain} == domains


# A batch, its cached tokens and its new ones; and what attention launches after the cache.
STEPS = {
    (1, 5, 1): "attention",
    (3, 0, 7): "attention",
    (2, 300, 2): "attention_split_by_keys outer_reduction",
    (1, 1100, 130): "FusedMatMul FusedMatMul",
}


@pytest.mark.parametrize("device", CUDA_DEVICES)
@pytest.mark.parametrize(("key_heads", "dtype"), [(1, "float32"), (2, "float16")])
def test_decoding_is_right_with_few_queries_and_with_many(key_heads, dtype, device, compiled):
    # The first MultiHeadAttention stays onnxruntime's, as its query is made beside the mask.
    size = Size(layers=key_heads, heads=2, key_heads=key_heads, hidden=64)
    model = decoder(size, dtype, cached=True)
    target = "all" if key_heads == 1 else "cuda"  # which builds sooner
    path = compiled(model, fuse="auto", target=target)
    feeds = [step(size, dtype, *each) for each in STEPS]
    if device == "emulator":
        results, launches = zip(*emulate(path, feeds, gpu=Gpu(86)), strict=True)
        for kernels, wanted in zip(launches, STEPS.values(), strict=True):
            assert Counter(wanted.split()) <= launched(kernels)
    else:
        results = run_on(device, path, feeds)
    for each, result in zip(feeds, results, strict=True):
        assert_same(result, run(model, each), 2e-2 if dtype == "float16" else 1e-4)


def cached_attention(depth, width, weights):
    return parse(f"""(float[B,2,Q,{depth}] q, float[B,2,Q,{depth}] k, float[B,2,Q,{width}] v,
        float[B,2,P,{depth}] pk, float[B,2,P,{width}] pv, bool[B,1,Q,T] seen)
        => (float[B,2,Q,{width}] y, float[B,2,T,{depth}] keys, float[B,2,T,{width}] values)
        <float hidden = {{-inf}}, float zero = {{0}}> {{
        keys = Concat<axis = 2>(pk, k)  values = Concat<axis = 2>(pv, v)
        t = Transpose<perm = [0,1,3,2]>(keys)  dots = MatMul(q, t)  capped = Tanh(dots)
        scores = Where(seen, capped, hidden)  p = Softmax(scores)  {weights}
        y = MatMul(w, values) }}""")


@pytest.mark.parametrize("device", CUDA_DEVICES)
@pytest.mark.parametrize(
    ("depth", "width", "weights"),
    [
        (80, 80, "n = IsNaN(p)  w = Where(n, zero, p)"),
        (5, 5, "w = Identity(p)"),
        (8, 3, "w = Identity(p)"),
    ],
)
def test_odd_heads_rows_without_keys_and_broadcast_masks(depth, width, weights, device, compiled):
    model = cached_attention(depth, width, weights)
    path = compiled(model, fuse="auto", target="cuda")
    assert [node.op_type[:9] for node in onnx.load(path).graph.node] == ["GpuMatMul"]
    feeds = [
        draw(model, B=2, Q=3, P=4, T=7),
        draw(model, B=1, Q=2, P=290, T=292),
        draw(model, B=2, Q=3, P=1, seen=[1, 1, 1, 4]),
        draw(model, B=2, Q=0, P=0, T=0),
    ]
    feeds[0]["seen"][0, 0, 1] = False
    for each, result in zip(feeds, run_on(device, path, feeds), strict=True):
        assert_same(result, run(model, each))
