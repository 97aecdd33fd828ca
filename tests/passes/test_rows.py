"""A choice of rows moves up above the work whose other rows nobody reads."""

import numpy as np
import onnx
import pytest

import graphopt
from tests.helpers import assert_same, draw, parse, run, simplify
from tests.padding.models import Transformer, feed


def rows_multiplied(model, feeds):
    """How many each MatMul by a weight gives, in order."""
    probe, weights = onnx.ModelProto(), {tensor.name for tensor in model.graph.initializer}
    probe.CopyFrom(model)
    del probe.graph.output[:]
    for node in probe.graph.node:
        if node.op_type in ("Gemm", "MatMul") and node.input[1] in weights:
            probe.graph.output.add(name=node.output[0])
    return [each.size // each.shape[-1] for each in run(probe, feeds)]


@pytest.mark.parametrize("reading", ["first", "final", "loudest by pairs", "loudest of all rows"])
@pytest.mark.parametrize(("kept", "softmax"), [("repeated", "endless"), ("causal", "lowest")])
def test_the_last_layer_has_all_its_keys_and_one_query(reading, kept, softmax):
    model = Transformer(reading, kept, softmax).model
    stretched = [feed(7) | {name: feed(7)[name][:1]} for name in ("x", "mask")]
    result = simplify(model, *map(feed, (1, 2, 19)), *stretched, tolerance=1e-4)
    counts = sorted(rows_multiplied(result, feed(19)))
    assert counts == [5] * 3 + [95] * 7


def linear(body, inputs="float[B,N,8] x", outputs="float[?,?,?] y"):
    model = parse(f"""({inputs}) => ({outputs})
        <int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] three = {{3}},
        int64[1] end = {{9223372036854775807}}> {{ h = MatMul(x, w) {body} }}""")
    weight = np.random.default_rng(0).standard_normal((8, 8), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("s = Softmax<axis = 1>(h) y = Slice(s, one, two, one)", "float[?,?,?] y"),
        ("s = CumSum(h, one) y = Slice(s, one, two, one)", "float[?,?,?] y"),
        ("y = Slice(h, one, two, one)", "float[?,?,?] y, float[?,?,?] h"),
        ("y = Slice(h, one, end, one)", "float[?,?,?] y"),
        ("y = Slice(h, one, two, two)", "float[?,?,?] y"),
    ],
)
def test_it_stays_below_what_needs_the_other_rows(body, outputs):
    model = linear(body, outputs=outputs)
    feeds = draw(model, B=2, N=6)
    assert rows_multiplied(simplify(model, feeds), feeds) == [12]


def test_an_operand_that_may_be_stretched_has_no_third_row():
    model = linear("s = Add(h, z) y = Slice(s, two, three, one)", "float[B,N,8] x, float[B,M,8] z")
    simplify(model, draw(model, N=5, M=1), draw(model, N=1, M=5), draw(model, N=5, M=5))


def test_the_bounds_of_a_slice_may_be_data():
    model = linear("s = Relu(h) y = Slice(s, start, end, one)", "float[B,N,8] x, int64[1] start")
    feeds = draw(model, B=2, N=6) | {"start": np.array([-2])}
    assert rows_multiplied(simplify(model, feeds, feeds | {"start": np.array([9])}), feeds) == [4]


def test_a_kept_node_keeps_all_its_rows():
    model = linear("y = Slice(h, one, two, one)")
    model.graph.node[0].name = "projection"
    feeds = draw(model, B=2, N=6)
    assert rows_multiplied(simplify(model, feeds), feeds) == [2]
    assert rows_multiplied(simplify(model, feeds, keep="projection"), feeds) == [12]


@pytest.mark.parametrize(("flags", "rows"), [("", 2), ("is_causal = 1,", 12)])
def test_it_reaches_an_operators_queries_unless_their_order_counts(flags, rows):
    body = f"""a = Attention<{flags} q_num_heads = 2, kv_num_heads = 2>(h, x, x, m)
        y = Gather<axis = 1>(a, two)"""
    model = linear(body, "float[2,6,8] x, float[6,6] m")
    model.opset_import[0].version, model.ir_version = 23, 11
    result, feeds = graphopt.optimize(model, target="onnx").model, draw(model)
    assert_same(run(result, feeds), run(model, feeds))
    assert rows_multiplied(result, feeds) == [rows]
