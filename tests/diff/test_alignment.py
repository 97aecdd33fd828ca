"""Each edit is told as itself, and not as everything downstream."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.diff.models import (
    changes,
    copy,
    delete,
    disguised,
    insert_after,
    layers,
    node,
    set_weight,
    told,
    weight,
)
from tests.helpers import parse


def replace(model, n):
    node(model, f"{n}/erf").op_type = "Tanh"
    return "Erf replaced by Tanh", f"{n}/erf"


def insert(model, n):
    insert_after(model, f"{n}/left", "Relu")
    return "Relu added", f"{n}/left/new"


def insert_its_like(model, n):
    insert_after(model, f"{n}/residual", "Add", "root2")
    return "Add added", f"{n}/residual/new"


def remove(model, n):
    delete(model, f"{n}/elu")
    return "Elu removed", f"{n}/elu"


def change_attribute(model, n):
    node(model, f"{n}/elu").attribute[0].f = 0.1
    return "alpha of Elu: 0.5 -> 0.1", f"{n}/elu"


def change_constant(model, n):
    model.graph.initializer.append(numpy_helper.from_array(np.float32(3), f"three{n}"))
    node(model, f"{n}/scale").input[1] = f"three{n}"
    return "constant of Div: float32[]{1.4142135} -> float32[]{3.0}", f"{n}/scale"


def swap(model, n):
    node(model, f"{n}/centre").input.reverse()
    return "operands of Sub swapped", f"{n}/centre"


def rewire(model, n):
    node(model, f"{n}/residual").input[1] = f"centred{n}"
    return "Add rewired", f"{n}/residual"


EDITS = [replace, insert, insert_its_like, remove, change_attribute, change_constant, swap, rewire]
EITHER = pytest.mark.parametrize("tied", [False, True], ids=["own weights", "tied weights"])


@EITHER
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("layer", [0, 5, 11])
def test_one_edit(edit, layer, tied):
    edited = layers(tied=tied)
    expected = edit(edited, layer)
    assert told(layers(tied=tied), edited) == [expected]


@EITHER
@pytest.mark.parametrize("first", range(len(EDITS)))
def test_far_apart_edits_among_identical_layers(first, tied):
    edited = layers(26, tied=tied)
    expected = [edit(edited, 1 + 3 * i) for i, edit in enumerate(EDITS[first:] + EDITS[:first])]
    assert told(layers(26, tied=tied), edited) == sorted(expected)


@EITHER
@pytest.mark.parametrize("edit", EDITS)
def test_one_edit_to_every_layer(edit, tied):
    edited = layers(tied=tied)
    expected = [edit(edited, n) for n in range(12)]
    assert told(layers(tied=tied), edited) == sorted(expected)


@pytest.mark.parametrize("other", [{"seed": 1}, {"width": 6}], ids=["retrained", "wider"])
def test_edits_are_found_when_every_weight_changed_and_no_name_is_left(other):
    edited = layers(26, **other)
    expected = [edit(edited, 1 + 3 * i)[0] for i, edit in enumerate(EDITS)]
    found = changes(layers(26), disguised(edited), ignore=["weights", "shapes"])
    assert sorted(change.summary for change in found) == sorted(expected)


def test_a_wider_model_differs_only_in_its_shapes():
    found = changes(layers(), layers(width=6))
    assert {change.kind for change in found} == {"shapes"}
    assert {change.summary for change in found} == {
        "input x0 changed",
        "output y changed",
        "weight of MatMul: float32[4,4] -> float32[6,6]",
    }


def test_removed_layers_are_known_by_their_weights():
    edited = layers()
    for n in (3, 8):
        delete(edited, f"{n}/residual", keeping=1)
    summary = "10 nodes (MatMul Div Erf MatMul ...) removed"
    assert told(layers(), edited) == [(summary, "3/left"), (summary, "8/left")]


def test_weights_that_change_places_are_two_changed_weights():
    edited = layers()
    weight(edited, "u2").name, weight(edited, "u9").name = "spare", "u2"
    weight(edited, "spare").name = "u9"
    assert [(c.kind, c.at) for c in changes(layers(), edited)] == [
        ("weights", "u2"),
        ("weights", "u9"),
    ]


def test_swapped_branches_of_one_structure_are_one_swap():
    def model(operands):
        return parse(f"""(float[2] x) => (float[2] y) <float[2] u = {{1, 2}}, float[2] v = {{3, 4}}>
            {{ p = Mul(x, u) q = Mul(x, v) y = Sub({operands}) }}""")

    assert told(model("p, q"), model("q, p")) == [("operands of Sub swapped", "y")]


def test_a_run_of_nodes_that_is_replaced_is_one_change():
    edited = layers()
    node(edited, "4/gate").CopyFrom(helper.make_node("Softplus", ["left4"], ["gated4"], "soft"))
    (change,) = changes(layers(), edited)
    assert change.summary == "Div Erf MatMul Mul replaced by Softplus"
    assert [line for line in change.lines if line[0] == "+"] == ["+ Softplus(MatMul)"]


def test_a_changed_weight_comes_with_the_size_of_the_change():
    original = layers(2, width=300)  # more than one block
    edited, values = copy(original), numpy_helper.to_array(weight(original, "v1")).copy()
    norm = np.linalg.norm(values)
    values[0, 0] += 3
    values[-1, -1] -= 4
    set_weight(edited, "v1", values)
    (change,) = changes(original, edited)
    assert (change.kind, change.at) == ("weights", "v1")
    assert change.magnitude == pytest.approx((90_000, 2, 4, 5 / norm), rel=1e-5)


def test_a_shared_weight_is_told_once():
    found = changes(layers(tied=True), layers(tied=True, seed=1))
    assert [change.at for change in found] == ["u0", "v0"]


def test_an_operand_more_of_a_wide_node():
    def model(constants):
        nodes = " ".join(
            f"c{i} = Constant<value_float = {i}.0>() v{i} = Mul(x, c{i})" for i in constants
        )
        listed = ", ".join(f"v{i}" for i in constants)
        return parse(f"(float[2] x) => (float[?] y) {{ {nodes} y = Concat<axis = 0>({listed}) }}")

    found = told(model(range(60)), model([100, *range(30), *range(31, 60), 101]))
    assert [at for _, at in found] in (["v101", "v100"], ["v100", "v101"], ["v100", "v101", "v30"])


def test_a_changed_result_shape_illustrates_its_cause():
    def model(order):
        return parse(f"(float[2,3,N] x) => (float[?,?,?] y) {{ y = Transpose<perm = {order}>(x) }}")

    (change,) = changes(model([1, 0, 2]), model([2, 1, 0]))
    assert change.lines == ["- result float32[3,2,?]", "+ result float32[?,3,2]"]


def test_a_deep_chain_does_not_recurse():
    def model(edited):
        nodes = (f"x{i + 1} = {'Abs' if i in edited else 'Neg'}(x{i})" for i in range(3000))
        return parse(f"(float[2] x0) => (float[2] x3000) {{ {' '.join(nodes)} }}")

    assert told(model(()), model((700, 2100))) == [
        ("Neg replaced by Abs", "x2101"),
        ("Neg replaced by Abs", "x701"),
    ]


NESTED = """(float[3,2] x, bool c, int64 n) => (float[2] y) {
    p = ReduceSum<keepdims = 0, axes = [0]>(x) q = Neg(p)
    ["loop"] looped = Loop(n, c, p) <
        body = l (int64 i, bool go, float[2] s) => (bool on, float[2] t) {
        on = Identity(go)
        ["if"] t = If(go) <
            then_branch = a () => (float[2] r) { ["sum"] u = Add(s, q) ["exp"] r = Exp(u) },
            else_branch = b () => (float[2] r) { ["less"] r = Sub(s, p) }>
    }>
    ["scan"] y = Scan(looped, x) <num_scan_inputs = 1,
        body = m (float[2] total, float[2] row) => (float[2] next) {
            ["step"] next = Sub(total, row) }>
}"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("Exp(u)", "Log(u)", ("Exp replaced by Log", "exp", "then_branch of If if")),
        ("Sub(s, p)", "Sub(s, q)", ("Sub rewired", "less", "else_branch of If if")),
        ("(total, row)", "(row, total)", ("operands of Sub swapped", "step", "body of Scan scan")),
        ("Identity(go)", "Not(go)", ("Identity replaced by Not", "on", "body of Loop loop")),
        ("Neg(p)", "Abs(p)", ("Neg replaced by Abs", "q", "")),
    ],
)
def test_an_edit_is_located_inside_its_nested_graph(old, new, expected):
    found = changes(parse(NESTED, opset=11), parse(NESTED.replace(old, new), opset=11))
    assert [(change.summary, change.at, change.inside) for change in found] == [expected]
