"""Convolutions in the CPU's kernels, the layout around them, and what onnxruntime makes of it."""

import itertools
from collections import Counter

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphopt
from benchmarks.planning import planned_kernels
from graphopt.cli import main
from graphopt.cpu.operands import Product
from graphopt.fusion.decompose.winograd import RESULTS, TAPS, Transforms
from tests.fuzz.batches import Batch, runnable_instruction_sets
from tests.fuzz.graphs import Case
from tests.helpers import assert_same, draw, operators, run
from tests.kernels.weighted import final_graph, saved, served, with_weights

pytestmark = pytest.mark.every_target

# An operator, the channels that it takes, and its weight.
PLANAR = {
    "pointwise": ("Conv", 24, (40, 24, 1, 1)),
    "stem": ("Conv<strides = [2, 2], pads = [3, 3, 3, 3]>", 3, (20, 3, 7, 7)),
    "uneven": ("Conv<strides = [1, 3], dilations = [2, 1], pads = [0, 2, 1, 0]>", 9, (7, 9, 2, 3)),
    "winograd": ("Conv<pads = [1, 1, 1, 1]>", 19, (21, 19, 3, 3)),
    "same": ('Conv<strides = [2, 2], auto_pad = "SAME_LOWER">', 8, (16, 8, 4, 3)),
    "groups": ("Conv<group = 2, pads = [1, 0, 0, 1]>", 10, (32, 5, 2, 2)),
    "depthwise": ("Conv<group = 21, strides = [2, 1], pads = [1, 1, 1, 1]>", 21, (21, 1, 3, 3)),
    "large depthwise": (
        "Conv<group = 19, strides = [1, 2], pads = [3, 2, 2, 2]>",
        19,
        (19, 1, 7, 5),
    ),
    "wider than its image": ("Conv<dilations = [6, 4], pads = [7, 3, 5, 6]>", 64, (16, 64, 3, 3)),
    "deep and dilated": (
        "Conv<dilations = [2, 3], pads = [2, 3, 2, 3], strides = [2, 1]>",
        400,
        (16, 400, 3, 3),
    ),
    "transposed": ("ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>", 9, (9, 18, 4, 4)),
    "transposed to one": ("ConvTranspose<strides = [2, 2]>", 24, (24, 1, 2, 2)),
    "transposed to three": (
        "ConvTranspose<strides = [2, 3], pads = [1, 2, 0, 1], output_padding = [1, 0]>",
        9,
        (9, 3, 4, 6),
    ),
    "a vector and a half": ("Conv<pads = [0, 0, 1, 1]>", 12, (24, 12, 2, 2)),
}
LINEAR = {
    "dilated": ("Conv<dilations = [5], pads = [15, 15]>", 130, (17, 130, 7)),
    "winograd of 5": ("Conv<pads = [4, 0]>", 32, (32, 32, 5)),
    "depthwise": ("Conv<group = 32, dilations = [3], pads = [3, 3]>", 32, (32, 1, 3)),
    "long depthwise": ("Conv<group = 128, pads = [66, 0]>", 128, (128, 1, 67)),
    "ragged transposed": ("ConvTranspose<strides = [3], pads = [1, 0]>", 8, (8, 16, 6)),
}


def side_by_side(cases, sizes):
    inputs, outputs, nodes, weights = [], [], [], {}
    for n, (node, channels, weight) in enumerate(cases.values()):
        inputs.append(f"float[N,{channels},{sizes}] x{n}")
        outputs.append(f"y{n}")
        nodes.append(f"y{n} = {node}(x{n}, w{n}, b{n})")
        weights |= {f"w{n}": weight, f"b{n}": (weight[node.startswith("ConvTranspose")],)}
    text = f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
    return onnx.shape_inference.infer_shapes(with_weights(text, **weights))


def network():
    """A stem, a block with a Split and a Concat, squeeze-and-excite, pools, and a way back up."""
    return with_weights(
        """(float[N,3,H,W] x) => (float[N,2,?,?] y, float[N,32] pooled)
        <float[4] twice = {1, 1, 2, 2}, int64[2] halves = {16, 16}> {
            s0 = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, stem)
            s1 = Sigmoid(s0) s = Mul(s0, s1) a, b = Split<axis = 1>(s, halves)
            c0 = Conv<pads = [1, 1, 1, 1]>(b, inner) c1 = Add(c0, b) c = Relu(c1)
            both = Concat<axis = 1>(a, c) m = Conv(both, mix)
            g0 = GlobalAveragePool(m) g1 = Conv(g0, gate) g = HardSigmoid(g1) e = Mul(m, g)
            p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(e)
            upper = MaxPool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER">(p)
            lower = AveragePool<kernel_shape = [2, 4], strides = [1, 2],
                auto_pad = "SAME_LOWER">(upper)
            q = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(lower)
            near = Resize(q, , twice) far = Resize<mode = "linear">(q, , twice) up = Add(near, far)
            y = Conv<pads = [1, 1, 1, 1]>(up, head)
            mean = GlobalAveragePool(q) pooled = Flatten(mean) }""",
        stem=(32, 3, 3, 3), inner=(16, 16, 3, 3), mix=(32, 32, 1, 1), gate=(32, 32, 1, 1),
        head=(2, 32, 3, 3),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("cases", "dims", "sizes"),
    [
        (PLANAR, "H,W", [(1, 3, 3), (2, 13, 17), (1, 30, 28), (3, 4, 41)]),
        (LINEAR, "W", [(1, 0, 1), (3, 0, 18), (1, 0, 701)]),
    ],
)
def test_each_form_is_right_on_each_target(cases, dims, sizes, tmp_path, monkeypatch):
    model = side_by_side(cases, dims)
    path = saved(model, tmp_path, fuse="always")
    assert not {"Conv", "ConvTranspose"} & set(operators(onnx.load(path)))
    for isa in runnable_instruction_sets():
        monkeypatch.setenv("GRAPHOPT_MAX_ISA", isa)
        assert ("Conv" in final_graph(path, tmp_path, "1")[0]) == (isa == "baseline")
        alone, together = served(path, threads=1), served(path, threads=3)
        for batch, height, width in sizes:
            feeds = draw(model, N=batch, H=height, W=width)
            assert_same(alone.run(feeds), run(model, feeds), 1e-4)
            if isa != "baseline":
                assert_same(together.run(feeds), alone.run(feeds), 0)


def test_every_convolution_but_the_small_depthwise_is_tiled():
    tiled = Counter()
    for kernel in planned_kernels(side_by_side(PLANAR, "H,W"), fuse="always"):
        products = (Product.of(nest, kernel.usual.program.sizes) for nest in kernel.usual.nests)
        for product in filter(None, products):
            assert product.tall
            tiled["winograd" if product.repeat else product.is_in_panels] += 1
    assert tiled == {True: len(PLANAR) - 4, False: 2, "winograd": 1}  # few channels are not packed


@pytest.mark.parametrize("taps", TAPS)
def test_winograds_transforms_convolve(taps):
    found, random = Transforms.of(taps), np.random.default_rng(0)
    weights, pixels = random.standard_normal(taps), random.standard_normal(taps + RESULTS - 1)
    results = np.dot(found.output, np.dot(found.filter, weights) * np.dot(found.image, pixels))
    np.testing.assert_allclose(results, np.correlate(pixels, weights), atol=1e-12)


MARKED = {
    "H,W": {
        "3 x 3": PLANAR["winograd"],
        "2 x 5": ("Conv<pads = [0, 3, 1, 1]>", 16, (80, 16, 2, 5)),
    },
    "W": {"5": LINEAR["winograd of 5"]},
}


@pytest.mark.parametrize("dims", MARKED)
def test_a_mark_for_no_data_reaches_only_the_windows_that_hold_it(dims, tmp_path):
    model, batch = side_by_side(MARKED[dims], dims), Batch(tmp_path)
    result = batch.optimize(Case(0, model, [], {"target": "cpu", "fuse": "always"}))
    assert all("sparse_reduction" in source for source in batch.cpu.values())
    library = batch.library(runnable_instruction_sets()[-1])
    for mark, channels, start, length in itertools.product(
        [np.nan, np.inf, -9999, 1e20, -1e30], [slice(None), 3], [0, 5, 6, 7, 8, 20], [1, 11]
    ):
        feeds = draw(model, N=2, H=5, W=21 + start % 4)
        for x in feeds.values():
            x[1, channels, ..., start : start + length] = mark
        for got, want in zip(run(result, feeds, library), run(model, feeds), strict=True):
            by_pixel = np.where(np.isfinite(want), abs(want), 0).max(1, keepdims=True) + 1
            assert_same([got / by_pixel], [want / by_pixel], 5e-5)


def test_a_region_keeps_its_channels_last_and_converts_at_its_edges(tmp_path):
    model = network()
    result = graphopt.optimize(model, target="cpu")
    assert result.stats["verification"]["status"] == "passed"
    path = result.save(tmp_path / "model.onnx")["model"]
    left = {op: count for op, count in operators(onnx.load(path)).items() if op[:3] != "Cpu"}
    assert left == {"Transpose": 1}
    held = {" ".join(kernel["operators"]) for kernel in result.stats["kernels"]}
    assert {"Conv Sigmoid Mul Split", "Conv Add Relu", "Concat Conv"} <= held
    for sizes in ({"N": 1, "H": 1, "W": 1}, {"N": 2, "H": 45, "W": 62}):
        feeds = draw(model, **sizes)
        assert_same(served(path).run(feeds), run(model, feeds), 1e-4)


@pytest.mark.parametrize("cpu_only", [None, "0"])
def test_onnxruntime_is_back_at_the_plan_for_all_devices(cpu_only, tmp_path):
    packed = saved(network(), tmp_path / "packed")
    plain = saved(network(), tmp_path / "plain", skip="fuse-products")
    assert final_graph(packed, tmp_path, cpu_only) == final_graph(plain, tmp_path, cpu_only)
    compared = ["diff", str(plain), str(packed), "--ignore", "fusions,storage"]
    assert CliRunner().invoke(main, compared).exit_code == 0


def test_the_interiors_path_reads_nothing_beyond_the_edge(tmp_path):
    model = with_weights(
        """(int64[N] ids) => (float[?,16] y) <int64[4] before = {2, 0, 0, 0},
        int64[4] around = {1, 0, 1, 0}, int64[4] after = {0, 0, 2, 0}> {
            x = Gather(table, ids) a = Pad(x, before) b = Pad(x, around) c = Pad(x, after)
            y = Sum(a, b, c) }""",
        table=(4, 16),
    )
    beside_wild_indices = np.array([99, 99, 1, 2, 3, 0, 99, 99])
    feeds = {"ids": beside_wild_indices[2:-2]}
    assert_same(served(saved(model, tmp_path)).run(feeds), run(model, feeds))


POOLS_AND_RESIZES = [
    "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)",
    "MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(c)",
    "MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(c)",
    "AveragePool<kernel_shape = [2, 2], strides = [2, 2], count_include_pad = 1>(c)",
    """AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1,
        count_include_pad = 1>(c)""",
    'Resize<mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel">(c, , halved)',
    'Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">(c, , halved)',
    'Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(c, , , sizes)',
]


def test_pools_and_resizes_stay_in_the_layout_at_any_size(tmp_path):
    outputs = ", ".join(f"float[?,?,?,?] y{n}" for n in range(len(POOLS_AND_RESIZES)))
    nodes = " ".join(f"y{n} = {node}" for n, node in enumerate(POOLS_AND_RESIZES))
    model = with_weights(
        f"""(float[1,8,H,W] x) => ({outputs})
        <float[4] halved = {{1, 1, 0.5, 0.5}}, int64[4] sizes = {{1, 16, 7, 11}}> {{
            c = Conv(x, w) {nodes} }}""",
        w=(16, 8, 1, 1),
    )
    batch = Batch(tmp_path)
    result = batch.optimize(Case(0, model, [], {"target": "cpu", "fuse": "always"}))
    assert {op for op in operators(result) if not op.startswith("Cpu")} <= {"Transpose"}
    library = batch.library(runnable_instruction_sets()[-1])
    for height, width in ((2, 3), (5, 4), (14, 33)):
        feeds = draw(model, H=height, W=width)
        assert_same(run(result, feeds, library), run(model, feeds))


def test_the_models_own_transpose_is_not_taken_for_the_layouts():
    model = with_weights(
        """(float[1,16,4,4] x) => (float[1,16,4,4] y, float[1,4,4,16] z) {
            y = Conv(x, v) c = Conv(x, w) z = Transpose<perm = [0, 2, 3, 1]>(c) }""",
        v=(16, 16, 1, 1), w=(16, 16, 1, 1),
    )  # fmt: skip
    held = sorted(kernel.operators for kernel in planned_kernels(model, fuse="always"))
    assert [each for each in held if "Conv" in each] == [["Conv"], ["Conv", "Transpose"]]


def test_sums_of_whole_numbers_stay_exact():
    model = side_by_side({"counting": PLANAR["winograd"]}, "H,W")
    ones = onnx.numpy_helper.from_array(np.ones((21, 19, 3, 3), np.float32), "w0")
    model.graph.initializer[0].CopyFrom(ones)
    assert not planned_kernels(model)


@pytest.mark.parametrize(
    ("node", "channels", "weight"),
    [
        ("Conv<group = 2>", 8, (24, 4, 3, 3)),
        ("Conv", 8, (1, 8, 3, 3)),
        ("Conv", 8, (8, 8, 3, 3)),
        ("Conv<group = 64>", 64, (64, 1, 3, 3)),
        ("ConvTranspose<strides = [2, 2]>", 8, (8, 16, 3, 3)),
        ("ConvTranspose<strides = [2, 2], output_shape = [6, 6]>", 8, (8, 16, 2, 2)),
    ],
)
def test_what_would_not_pay_is_left_to_onnxruntime(node, channels, weight):
    assert not planned_kernels(side_by_side({"": (node, channels, weight)}, "3,3"), target="cpu")
