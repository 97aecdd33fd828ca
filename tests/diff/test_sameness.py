"""What counts as a change, and what does not."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from graphopt.diff import comparison, snapshot
from tests.diff.models import changes, copy, disguised, graphs, layers, outline
from tests.helpers import parse

ARITIES = {"Neg": 1, "Abs": 1, "Elu": 1, "RandomUniformLike": 1, "Sub": 2, "Div": 2, "Sum": 3}


def vector(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [9])


@st.composite
def models(draw):
    """Few operators and constants, so that many nodes are alike. Every node is live."""
    count = iter(range(10**6))

    def graph(visible, inputs, depth):
        nodes, visible, unused = [], [*visible, *(info.name for info in inputs[-1:])], {}
        for _ in range(draw(st.integers(1, 8 if depth == 0 else 3))):
            name, extra = f"v{next(count)}", {}
            operator = draw(st.sampled_from([*ARITIES, *["If", "Loop"] * (depth < 2)]))
            operands = [draw(st.sampled_from(visible)) for _ in range(ARITIES.get(operator, 1))]
            if operator == "Elu":
                extra = {"alpha": draw(st.sampled_from([0.5, 2.0]))}
            elif operator == "If":
                extra = {f"{k}_branch": graph(visible, [], depth + 1) for k in ("then", "else")}
                operands = ["flag"]
            elif operator == "Loop":
                names = [f"{name}{suffix}" for suffix in "ics"]
                types = zip(names, (TensorProto.INT64, TensorProto.BOOL), strict=False)
                given = [helper.make_tensor_value_info(n, type, []) for n, type in types]
                body = graph(visible, [*given, vector(names[2])], depth + 1)
                body.output.insert(0, given[1])
                operands, extra = ["", "flag", *operands], {"body": body}
            nodes.append(helper.make_node(operator, operands, [name], **extra))
            unused = {each: None for each in (*unused, name) if each not in operands}
            visible.append(name)
        result = f"v{next(count)}"
        nodes.append(helper.make_node("Max", list(unused), [result]))
        return helper.make_graph(nodes, "g", inputs, [vector(result)])

    flag = helper.make_tensor_value_info("flag", TensorProto.BOOL, [])
    main = graph(["z", "w0", "w1"], [flag, vector("z"), vector("x")], 0)
    main.initializer.extend(
        numpy_helper.from_array(np.full(9, i, np.float32), f"w{i}") for i in range(2)
    )
    return helper.make_model(main, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def edit(model, data):
    """Makes one edit, and says of what kind it is."""
    places = [(graph, node) for graph in graphs(model.graph) for node in graph.node]
    graph, node = data.draw(st.sampled_from(places))
    slots = [i for i, name in enumerate(node.input) if name not in ("", "flag")]
    weights = [t for t in model.graph.initializer if t.name in node.input]
    possible = ["insert"] + ["rewire", "operand"] * bool(slots) + ["weight"] * bool(weights)
    possible += ["operator"] * (not node.attribute) + ["attribute"] * (node.op_type == "Elu")
    match data.draw(st.sampled_from(possible)):
        case "insert":
            operator = data.draw(st.sampled_from(["Neg", "Abs"]))
            graph.node.append(helper.make_node(operator, ["before"], node.output))
            node.output[0] = "before"
        case "rewire":
            slot = data.draw(st.sampled_from(slots))
            node.input[slot] = "x" if node.input[slot] != "x" else "z"
        case "operand":
            slot = data.draw(st.sampled_from(slots))
            graph.node.append(helper.make_node("Neg", [node.input[slot]], ["between"]))
            node.input[slot] = "between"
        case "operator":
            node.op_type = "Min"
        case "attribute":
            node.attribute[0].f += 1
            return "attributes"
        case "weight":
            raw = bytearray(weights[0].raw_data)
            raw[data.draw(st.integers(0, 35))] ^= 1 << data.draw(st.integers(0, 7))
            weights[0].raw_data = bytes(raw)
            return "weights"
    return "operators"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The outline of a model, after it has been through a snapshot, and the snapshot's bytes."""
    path = tmp_path_factory.mktemp("snapshots") / "model.snapshot"

    def store(model):
        snapshot.write(outline(model), path)
        return snapshot.read(path), path.read_bytes()

    return store


@settings(max_examples=60)
@given(models(), st.integers(0, 99))
def test_renaming_and_reordering_never_count(stored, model, seed):
    other = disguised(model, seed)
    assert changes(model, other) == []
    before, text = stored(model)
    assert comparison.compare(before, outline(other)).changes == []
    assert stored(other)[1] == text


@settings(max_examples=150)
@given(models(), st.data())
def test_any_one_edit_counts(stored, model, data):
    edited = copy(model)
    kind = edit(edited, data)
    after = outline(disguised(edited))
    for before in (outline(model), stored(model)[0]):
        assert kind in {change.kind for change in comparison.compare(before, after).changes}


def small(body, header="(float[N,2] x) => (float[N,2] y)", **options):
    return parse(f"{header} {body}", **options)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{ y = Elu(x) }", "{ y = Elu<alpha = 1.0>(x) }"),
        ('{ y = Pad<mode = "constant">(x, x) }', "{ y = Pad(x, x) }"),
        ("{ y = Elu(x) }", "{ y = Elu(x) dead = Exp(x) }"),
        ("{ y = Clip(x) }", '{ y = Clip(x, "", "") }'),
        (
            "<float c = {2}> { y = Mul(x, c) }",
            "{ c = Constant<value_float = 2.0>() y = Mul(x, c) }",
        ),
        (
            "<float c = {2}> { y = Clip(x, c, c) }",
            "<float c = {2}, float d = {2}, float unused = {3}> { y = Clip(x, c, d) }",
        ),
        ("{ t = Neg(x) y = Abs(t) }", "<float[N,2] t> { t = Neg(x) y = Abs(t) }"),
        (
            "{ y = Elu<alpha = 2.0>(x) }",
            """{ y = mine.F<a = 2.0>(x) } <domain: "mine", opset_import: ["": 18]>
            F <a> (p) => (q) { q = Elu<alpha: float = @a>(p) }""",
        ),
    ],
)
def test_these_are_the_same(old, new):
    assert changes(small(old), small(new, domains=', "mine": 1')) == []


@pytest.mark.parametrize(
    ("old", "new", "summary"),
    [
        (
            "{ a = RandomNormalLike(x) y = Sub(a, a) }",
            "{ a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b) }",
            "RandomNormalLike added, as a duplicate",
        ),
        (
            "{ a = Exp(x) b = Exp(x) y = Sub(a, b) }",
            "{ a = Exp(x) y = Sub(a, a) }",
            "Exp removed, as a duplicate",
        ),
        ("{ y, b = Split(x) }", "{ y, b, c = Split(x) }", "outputs of Split: 2 -> 3"),
        ("{ y, b = Split(x) }", "{ b, y = Split(x) }", "output rewired"),
        ("{ y = Clip(x, x) }", '{ y = Clip(x, "", x) }', "Clip rewired"),
        ("{ y = Sum(x, x) }", "{ y = Sum(x, x, x) }", "Sum rewired"),
        ("{ y = Elu(x) }", "{ y = Elu<alpha = 1.0000001>(x) }", "alpha of Elu: 1.0 -> 1.0000001"),
        ("{ y = mine.F<a = 1>(x) }", "{ y = mine.F<a = 1.0>(x) }", "a of mine::F: 1 -> 1.0"),
        (
            '{ y = mine.F<a = ["p", "q"]>(x) }',
            '{ y = mine.F<a = ["p,q"]>(x) }',
            'a of mine::F: ["p","q"] -> ["p,q"]',
        ),
        (
            "<float c = {0.0}> { y = Div(x, c) }",
            "<float c = {-0.0}> { y = Div(x, c) }",
            "constant of Div: float32[]{0.0} -> float32[]{-0.0}",
        ),
        (
            "<float c = {1}> { y = Div(x, c) }",
            "<float[1,1,1] c = {1}> { y = Div(x, c) }",
            "constant of Div: float32[]{1.0} -> float32[1,1,1]{1.0}",
        ),
        (
            "<int64[2] c = {2, -1}> { y = Reshape(x, c) }",
            "<int64[2] c = {-1, 2}> { y = Reshape(x, c) }",
            "constant of Reshape: int64[2]{2,-1} -> int64[2]{-1,2}",
        ),
    ],
)
def test_these_differ_even_with_weights_ignored(old, new, summary, stored):
    old, new = (small(body, domains=', "mine": 1') for body in (old, new))
    for before in (outline(old), stored(old)[0]):
        found = comparison.compare(before, outline(new), ["weights"]).changes
        assert [change.summary for change in found] == [summary]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("(float[M] a, float[2] b) => (float[?] y)", [("dim-names", "input a changed")]),
        ("(float[3] a, float[2] b) => (float[?] y)", [("shapes", "input a changed")]),
        ("(float[N] a, float[2] b) => (double[?] y)", [("interface", "output y changed")]),
        ("(float[2] b, float[N] a) => (float[?] y)", [("interface", "inputs reordered")]),
        ("(float[N] a, float[2] b, bool c) => (float[?] y)", [("interface", "input c added")]),
        ("(float[N] a, float[2] b = {1, 2}) => (float[?] y)", [("interface", "input b changed")]),
        ("(float[N] a, float[2] b) => (float[?] y, float[2] b)", [("interface", "output b added")]),
    ],
)
def test_the_interface(header, expected):
    old = parse("(float[N] a, float[2] b) => (float[?] y) { y = Sub(a, b) }")
    found = changes(old, parse(f"{header} {{ y = Sub(a, b) }}"))
    assert [(change.kind, change.summary) for change in found] == expected


def test_a_renamed_interface_changes_no_node():
    new = parse("(float[N,2] p) => (float[N,2] q) { q = Neg(p) }")
    assert [change.summary for change in changes(small("{ y = Neg(x) }"), new)] == [
        "input x removed",
        "input p added",
        "output y removed",
        "output q added",
    ]


def test_an_inputs_default_is_compared():
    old, new = (
        small("{ y = Sub(x, b) }", f"(float[2] x, float[2] b = {{1, {i}}}) => (float[2] y)")
        for i in (2, 3)
    )
    assert [(change.kind, change.at) for change in changes(old, new)] == [("weights", "b")]


def test_another_opset_changes_only_the_nodes_whose_defaults_moved():
    old, new = (small("{ t = Reshape(x, x) y = Softmax(t) }", opset=n) for n in (12, 14))
    assert [change.summary for change in changes(old, new)] == [
        "opset ai.onnx changed",
        "axis of Softmax: 1 -> -1",
    ]


def test_metadata_counts_but_not_the_producer_or_doc_strings():
    new = layers(1)
    new.producer_name, new.producer_version, new.doc_string, new.graph.name = "a", "b", "c", "d"
    assert changes(layers(1), new) == []
    helper.set_model_props(new, {"labels": "cat dog"})
    assert [change.summary for change in changes(layers(1), new)] == ["metadata labels added"]


def test_a_function_that_is_not_inlined_is_compared():
    old, new = (
        small(
            f"""{{ y = com.microsoft.F(x) }} <domain: "com.microsoft", opset_import: ["": 18]>
            F (p) => (q) {{ q = {operator}(p) }}""",
            domains=', "com.microsoft": 1',
        )
        for operator in ("Abs", "Neg")
    )
    assert [c.summary for c in changes(old, new)] == ["function com.microsoft::F changed"]


def test_how_weights_are_stored_does_not_count(tmp_path):
    model = layers(2, width=200)
    typed = copy(model)
    for tensor in typed.graph.initializer:
        values = numpy_helper.to_array(tensor)
        tensor.CopyFrom(helper.make_tensor(tensor.name, 1, values.shape, values.ravel()))
    onnx.save(copy(model), tmp_path / "external.onnx", save_as_external_data=True)
    for other in (outline(typed), comparison.load(tmp_path / "external.onnx")):
        assert comparison.compare(outline(model), other).changes == []


@pytest.mark.parametrize("size", [3, 100])
@pytest.mark.parametrize(
    "type", ["BFLOAT16", "FLOAT16", "INT4", "FLOAT8E4M3FN", "UINT8", "COMPLEX64"]
)
def test_a_weight_of_any_type_is_measured(type, size):
    def model(last):
        made = small("{ y = MatMul(x, w) }")
        dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, type))
        values = np.array([1] * (size - 1) + [last]).astype(dtype)
        made.graph.initializer.append(numpy_helper.from_array(values, "w"))
        return made

    (change,) = changes(model(1), model(3))
    assert change.magnitude == pytest.approx((size, 1, 2, 2 / size**0.5))


def test_a_sparse_weight_is_its_dense_value():
    def model(size, name, value):
        made = small(f"{{ y = MatMul(x, {name}) }}")
        parts = (
            numpy_helper.from_array(np.float32([value]), name),
            numpy_helper.from_array(np.int64([7])),
        )
        made.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [size]))
        return made

    dense = small("{ y = MatMul(x, w) }")
    dense.graph.initializer.append(numpy_helper.from_array(np.eye(1, 5000, 7, np.float32)[0], "w"))
    assert [change.kind for change in changes(model(5000, "w", 1), dense)] == ["storage"]
    too_large_to_expand = model(2**40, "w", 1)
    assert changes(too_large_to_expand, model(2**40, "renamed", 1)) == []
    assert len(changes(too_large_to_expand, model(2**40, "w", 2))) == 1
