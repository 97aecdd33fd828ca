import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.ir import dtypes
from graphopt.ir.hashing import graph_hashes
from graphopt.ir.text import listing
from tests.helpers import draw, operators, parse, simplify


def graph(text, **options):
    return import_model(Source(parse(text, **options))).graph


def hashes(body, inputs="float[N,4] a, float[N,4] b"):
    return graph_hashes(graph(f"({inputs}) => (float[?,?] y) {body}"))


def test_the_dag_hash_ignores_sizes_and_the_shape_hash_does_not():
    narrow = hashes("{ y = Sub(a, b) }")
    wide = hashes("{ y = Sub(a, b) }", "float[N,9] a, float[N,9] b")
    assert narrow.dag == wide.dag
    assert narrow.shape != wide.shape
    assert narrow.dag != hashes("{ y = Sub(a, b) }", "float[4] a, float[N,4] b").dag


def test_names_are_outside_the_hashes():
    renamed = hashes('{ ["n"] y = Sub(p, q) }', "float[rows,4] p, float[rows,4] q")
    assert renamed == hashes("{ y = Sub(a, b) }")


def test_operand_order_attributes_and_absent_operands_are_inside():
    bodies = [
        "{ y = Sub(a, b) }",
        "{ y = Sub(b, a) }",
        "{ y = Elu<alpha = 2.0>(a) }",
        "{ y = Elu<alpha = 3.0>(a) }",
        "<float c = {1}> { y = Clip(a, c) }",
        '<float c = {1}> { y = Clip(a, "", c) }',
        '<float c = {2}> { y = Clip(a, "", c) }',
    ]
    assert len({hashes(body).shape for body in bodies}) == len(bodies)


def test_hashes_are_the_same_in_another_process():
    code = "from tests.ir.test_nodes import hashes; print(hashes('{ y = Sub(a, b) }'))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == str(hashes("{ y = Sub(a, b) }"))


def test_types_are_computed_on_first_use_and_kept():
    (y,) = graph("(float[2] x) => (float[2] y) { t = Relu(x) y = Neg(t) }").outputs
    inner = y.node.operand(0).node
    assert y.node.known_types is None
    assert str(inner.out.type) == "float32[2]"
    assert y.node.known_types is None
    assert y.type is y.type


def test_provenance_survives_a_rewrite_and_shows_in_the_listing():
    model = parse("""(float[2,3,4] x) => (float[?,?,?] y) {
        ["first"] t = Transpose<perm = [1, 0, 2]>(x)
        ["second"] y = Transpose<perm = [0, 2, 1]>(t) }""")
    model.graph.node[1].doc_string = "model.py(12): forward\nmain.py(3): <module>"
    (node,) = simplify(model).graph.node
    assert (node.name, node.doc_string) == ("second", model.graph.node[1].doc_string)
    assert 'second "model.py(12): forward"' in listing(import_model(Source(model)).graph)


def test_nothing_recurses_along_the_graph():
    depth = 5 * sys.getrecursionlimit()
    kinds = ("Tanh", "Identity")
    nodes = [helper.make_node(kinds[i % 2], [f"v{i}"], [f"v{i + 1}"]) for i in range(depth)]
    ends = [
        [helper.make_tensor_value_info(f"v{i}", onnx.TensorProto.FLOAT, [2])] for i in (0, depth)
    ]
    model = parse("(float[2] x) => (float[2] y) { y = Relu(x) }")
    model.graph.CopyFrom(helper.make_graph(nodes[::-1], "deep", *ends))
    assert operators(simplify(model, draw(model))) == {"Tanh": depth // 2}


def test_a_listing_shortens_long_lists_of_attributes():
    text = f"""(float x) => (float y) {{
        y = Odd<few = [1, 2], words = ["a", "b"], many = {list(range(2000))}>(x) }}"""
    shown = listing(import_model(Source(parse(text))).graph)
    assert 'few=[1, 2], words=["a", "b"], many=[0, 1, 2, 3, 4, 5, 6, 7, and 1,992 more])' in shown


@pytest.mark.parametrize(
    "dtype", [dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32, dtypes.FLOAT64], ids=str
)
def test_the_largest_float_is_the_last_before_infinity(dtype):
    bits = np.array(np.inf, dtype.numpy).view(f"u{dtype.size}")
    assert dtype.largest == float((bits - bits.dtype.type(1)).view(dtype.numpy))
