"""Files that are damaged, invalid, or far larger than they look."""

import json
import resource
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphopt
from graphopt.io import validity
from graphopt.passes import algebra
from tests.helpers import operators, parse

BRANCHES = """<then_branch = a (%s) => (float[2] t) { t = Relu(x) },
    else_branch = b () => (float[2] u) { u = Neg(x) }>"""
FUNCTION = '<domain: "l", opset_import: ["": 18, "l": 1]> F%d (a) => (b) { %s }'


def with_weight(**fields):
    model = parse("() => (float[?] y) { y = Cast<to = 1>(w) }", opset=21)
    model.graph.initializer.add(name="w", **fields)
    return model


def with_sparse(dims, indices, values=(5,)):
    model = parse("(int64[2] i) => (float[2] y) { y = Gather(s, i) }")
    parts = (
        numpy_helper.from_array(np.float32(values), "s"),
        numpy_helper.from_array(np.int64(indices)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dims))
    return model


def with_functions(count, body):
    """Each function's body is `body`, in which NEXT is the next function."""
    bodies = [body.replace("NEXT", f"l.F{i + 1}") for i in range(count - 1)] + ["b = Tanh(a)"]
    functions = "".join(FUNCTION % each for each in enumerate(bodies))
    return parse(f"(float[2] x) => (float[2] y) {{ y = l.F0(x) }} {functions}", domains=', "l": 1')


def nested_loops(depth):
    """The state grows in the innermost loop, and so changes shape in every one."""
    body = f"t{depth} = Concat<axis = 0>(s{depth}, s{depth})"
    for i in reversed(range(depth)):
        body = f"""t{i} = Loop(n, "", s{i}) <body = b (int64 i{i}, bool c{i}, float[?] s{i + 1})
            => (bool go{i}, float[?] t{i + 1}) {{ go{i} = Identity(c{i}) {body} }}>"""
    return parse(f"(float[1] s0, int64 n) => (float[?] t0) {{ {body} }}")


def nested_maps(depth):
    body = f"t{depth} = Tanh(s{depth})"
    for i in reversed(range(depth)):
        body = f"""m{i} = SequenceMap(list) <body = b (float[1] e{i}) => (float[?] t{i + 1}) {{
            s{i + 1} = Add(e{i}, s{i}) {body} }}> t{i} = ConcatFromSequence<axis = 0>(m{i})"""
    return parse(
        f"(float[1] s0, float[99] x) => (float[?] t0) {{ list = SplitToSequence(x) {body} }}"
    )


def repeated(interface, step):
    """Forty steps from t0 to t40; `step` makes {y} from {x}."""
    steps = " ".join(step.format(x=f"t{i}", y=f"t{i + 1}") for i in range(40))
    return parse(f"{interface} {{ {steps} }}")


def graph(body, inputs="float[2] x, bool c, int64 n"):
    return parse(f"({inputs}) => (float[2] y) {{ {body} }}")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (graph('y = Add(x, "")'), "lacks its input 1"),
        (graph("z, y = Relu(x)"), "cannot have 2 outputs"),
        (graph("y = Relu(x) y = Neg(x)"), "'y' is defined twice"),
        (graph("y, y = Split<num_outputs = 2>(x)"), "'y' is defined twice"),
        (graph("x = Cast<to = 1>(n) y = Neg(x)"), "'x' is defined twice"),
        (graph("y = Neg(x)", "float[2] x, float[3] x"), "'x' is defined twice"),
        (graph("y, z = If(c)" + BRANCHES % ""), "0 inputs and 1 outputs, not 0 and 2"),
        (graph("y = If(c)" + BRANCHES % "float q"), "1 inputs and 1 outputs, not 0 and 1"),
        (graph("y = Loop(n, c, x) <body = b (int64 i) => (bool c) {}>"), "not 3 and 2"),
        (graph("y = Scan(x) <num_scan_inputs = 7, body = b (float e) => (float e) {}>"), "scan 7"),
        (graph("t = Add(x, n) y = Tanh(t)"), "not valid.*Add.*float.*int64"),
        (with_weight(data_type=TensorProto.INT4, dims=[9], raw_data=b"a"), "holds 1 bytes"),
        (with_weight(data_type=TensorProto.STRING, dims=[9], string_data=[b"a"]), "1 strings"),
        (with_weight(data_type=TensorProto.INT64, dims=[0, 2**62, 2**62]), "cannot have the shape"),
        (with_weight(data_type=TensorProto.BOOL, dims=[1] * 99, raw_data=b"a"), "64 axes"),
        (with_sparse([3], [9]), "an index outside"),
        (with_sparse([3, 3], [[1, -1]]), "an index outside"),
        (with_sparse([-3], [1]), "cannot have the shape"),
        (with_sparse([9], [1, 2]), "an index for each value"),
        (with_functions(2, "b = l.F0(a)"), "nest more than 64 deep"),
        (with_functions(65, "b = NEXT(a)"), "nest more than 64 deep"),
        (with_functions(40, "t = NEXT(a) b = NEXT(t)"), "more than 2,000,000 nodes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_model_is_refused_with_its_cause(model, cause):
    with pytest.raises(graphopt.InputError, match=cause):
        graphopt.optimize(model, target="cpu", verify=False)


def test_a_node_with_very_many_operands_is_not_planned():
    model = graph(f"t = Sum({', '.join(['x'] * 99)}) y = Identity(t)")
    assert graphopt.optimize(model, target="cpu", fuse="always").stats["fusions"] == 0


def test_a_crash_is_not_blamed_on_a_valid_model(monkeypatch):
    monkeypatch.setattr(algebra, "either_way", None)
    with pytest.raises(TypeError, match="not callable"):
        graphopt.optimize(graph("y = Add(x, x)"), target="onnx")


def test_a_damaged_file_of_feeds_is_refused(tmp_path):
    path = tmp_path / "feeds.npz"
    np.savez_compressed(path, x=np.arange(999, dtype=np.float32))
    path.write_bytes(path.read_bytes()[:60] + b"\xff" * 40 + path.read_bytes()[100:])
    with pytest.raises(graphopt.InputError, match="not a file of arrays"):
        graphopt.optimize(graph("y = Neg(x)", "float[N] x"), inputs=path)


def test_a_model_at_the_limits_is_accepted(monkeypatch):
    deepest = with_functions(validity.MAX_NESTING, "b = NEXT(a)")
    assert operators(graphopt.optimize(deepest, target="onnx", verify=False).model) == {"Tanh": 1}
    monkeypatch.setattr(validity, "MAX_NODES", 2)
    graphopt.optimize(graph("t = Abs(x) y = Neg(t)"), target="onnx")
    with pytest.raises(graphopt.InputError, match="more than 2 nodes"):
        graphopt.optimize(graph("t = Abs(x) u = Sin(t) y = Neg(u)"), target="onnx")


def test_graphs_nested_beyond_protobuf_are_not_called_cut_off(tmp_path):
    model = graph("y = Neg(x)")
    inner = model.graph
    for _ in range(40):
        inner = inner.node.add(op_type="If").attribute.add(name="then_branch").g
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(graphopt.InputError, match="nests graphs deeper"):
        graphopt.optimize(tmp_path / "m.onnx")


SMALL_FILES = {
    "sparse": with_sparse([10**11], [1]),
    "filled": parse("() => (float[?] y) <int64[1] n = {100000000000}> { y = ConstantOfShape(n) }"),
    "one-hot": parse("""() => (float[?,?] y) <int64[1] i = {1}, float[2] v = {0, 1},
        float[1] depth = {2e8}> { y = OneHot(i, depth, v) }"""),
    "transform": parse(
        "() => (float[?,?,?] y) <float[1,2,1] k = {1, 2}, int64 n = {67108864}> { y = DFT(k, n) }"
    ),
    "doubling size": repeated(
        "() => (float[?] t40) <float[1] t0 = {1}>", "{y} = Concat<axis = 0>({x}, {x})"
    ),
    "doubling rank": repeated("(int64[1,1] t0) => (int64[] t40)", "{y} = Gather({x}, {x})"),
    **{
        f"squaring {size}": repeated(
            f"(float[{size},2] t0) => (float[?,?] t40)",
            "{y}a = Flatten<axis = 0>({x}) {y}b = Flatten<axis = 2>({x}) {y} = Concat<axis = 0>"
            "({y}c, {y}c) {y}c = MatMul({y}b, {y}a)",
        )
        for size in ("2", "N")
    },
    "nested loops": nested_loops(16),
    "nested maps": nested_maps(5),
}
CAPPED = """import graphopt, json, resource, sys
sizes = {p: graphopt.optimize(p, target="onnx", verify=False).stats["bytes"] for p in sys.argv[1:]}
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([sizes, int(peak.split()[1]) << 10]))"""


def test_a_small_file_takes_little_memory_and_stays_small(tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (120, 120))  # against a hang

    for name, model in SMALL_FILES.items():
        onnx.save(model, tmp_path / name, format="protobuf")
    command = [sys.executable, "-c", CAPPED, *(tmp_path / name for name in SMALL_FILES)]
    sizes, peak = json.loads(subprocess.check_output(command, preexec_fn=cap))
    assert peak < 300 << 20
    assert [path for path, size in sizes.items() if size["after"] > 1 << 20] == []
