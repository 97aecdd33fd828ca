import json

import numpy as np
import onnx
import pytest
from onnx import version_converter

import graphopt
from graphopt.ir.tensor import FileRange
from tests.helpers import assert_same, draw, operators, parse, run
from tests.test_files import weighty

# Between 11 and 18, each of these operators changed its spelling or its meaning.
OLD = """(float[N,3,4] x, bool flag) => (float[N,3,4] y, float[?,?] z) {
    ["soft"] s = Softmax<axis = 1>(x)  u = Unsqueeze<axes = [0]>(s)
    ["sum"] r = ReduceSum<axes = [0], keepdims = 0>(u)  y = Mul(r, x)
    z = If(flag) <
        then_branch = a () => (float[?,?] p) { p = ReduceMax<axes = [1], keepdims = 0>(y) },
        else_branch = b () => (float[?,?] q) { q = ReduceSum<axes = [2], keepdims = 0>(y) }> }"""


def test_a_raised_opset_keeps_results_names_and_notes():
    model = parse(OLD, opset=11, ir=6)
    model.graph.node[2].metadata_props.add(key="made by", value="line 7")
    result = graphopt.optimize(model, opset=18, target="onnx", passes=[])
    onnx.checker.check_model(result.model, full_check=True)
    assert [(e.domain, e.version) for e in result.model.opset_import] == [("", 18)]
    assert result.model.ir_version == 8
    assert (result.model.graph.input, result.model.graph.output) == (
        model.graph.input,
        model.graph.output,
    )
    (node,) = (node for node in result.model.graph.node if node.name == "sum")
    assert node.metadata_props[0].value == "line 7"
    assert [step["name"] for step in result.stats["passes"]] == ["import", "opset"]
    assert result.stats["verification"]["status"] == "passed"
    for flag in (True, False):
        feeds = draw(model) | {"flag": np.array(flag)}
        assert_same(run(result.model, feeds), run(model, feeds))


def test_an_opset_can_be_lowered_and_is_then_fused():
    model = parse("(float[N,64] x) => (float[N,64] y) { a = Abs(x) y = Tanh(a) }", opset=21)
    result = graphopt.optimize(model, opset=17, target="cpu")
    assert {f.opset_import[0].version for f in result.model.functions} == {17}
    assert result.stats["verification"]["kernels_checked"] == 1


def test_large_weights_are_not_read_for_the_converter(tmp_path, monkeypatch):
    onnx.save(weighty(), tmp_path / "m.onnx")
    read, counts = FileRange.read, []
    monkeypatch.setattr(FileRange, "read", lambda *args: counts.append(args[2]) or read(*args))
    result = graphopt.optimize(tmp_path / "m.onnx", opset=21, target="onnx", verify=False)
    assert sum(counts) <= 512
    assert result.model.graph.input == weighty().graph.input
    assert_same(run(result.model, draw(weighty())), run(weighty(), draw(weighty())), 0)


@pytest.mark.parametrize(
    ("opset", "cause"), [(17, "cannot convert opset 20 to 17.*Gelu"), (3, "from 7 to")]
)
def test_what_cannot_be_converted_is_refused(opset, cause):
    with pytest.raises(graphopt.InputError, match=cause):
        graphopt.optimize(parse("(float[2] x) => (float[2] y) { y = Gelu(x) }", 20), opset=opset)


def test_a_wrong_conversion_is_blamed_on_the_converter(cli, save, monkeypatch):
    def relabel(model, version):
        model.opset_import[0].version = version
        return model

    monkeypatch.setattr(version_converter, "convert_version", relabel)
    text = "(float[N,3,4] x) => (float[N,3,4] y) { a = Abs(x) s = Softmax<axis = 1>(a) y = Neg(s) }"
    save(parse(text, opset=11))
    failed = cli("optimize m.onnx --opset 13 --target onnx --json", 1)
    fault = json.loads(failed.stdout)["fault"]
    assert (fault["pass"], fault["tensor"]) == ("opset", "s")
    assert "onnx's version converter" in failed.stderr
    assert operators(onnx.load("m.opt.repro/model.onnx")) == {"Softmax": 1}
