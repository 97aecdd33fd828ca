"""The nested graphs of operators that graphopt does not know."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import graphopt
from graphopt.io import writing
from graphopt.io.runtime import CPU
from tests.helpers import assert_same, operators, parse, run
from tests.search_models import SEARCHES, search

PROMPTS = {"input_ids": np.int32([[1, 2, 3], [4, 5, 6]])}


def nested(model):
    return {a.name: a.g for node in model.graph.node for a in node.attribute if a.HasField("g")}


def boundaries(model):
    return {name: (graph.input[:], graph.output[:]) for name, graph in nested(model).items()}


def optimised(text):
    model = parse(text, domains=', "elsewhere": 1')
    result = graphopt.optimize(model, target="onnx", verify=False).model
    onnx.checker.check_model(result)
    return result


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_finds_the_same_tokens(name, shared):
    model = search(name, shared)
    result = graphopt.optimize(model, target="onnx", inputs=PROMPTS)
    assert result.stats["verification"]["status"] == "passed"
    assert operators(result.model).total() < operators(model).total()
    assert boundaries(result.model) == boundaries(model)
    served = onnxruntime.InferenceSession(result.model.SerializeToString(), providers=[CPU])
    assert_same(served.run(None, PROMPTS), run(model, PROMPTS))


def test_a_search_runs_kernels(compiled):
    model = search("beams")
    path = compiled(model, target="cpu")
    assert any(n.domain.startswith("graphopt.") for n in nested(onnx.load(path))["decoder"].node)
    for served in (graphopt.load(path).run(None, PROMPTS), run(path, PROMPTS)):
        assert_same(served, run(model, PROMPTS))


@pytest.mark.parametrize("external", [False, True])
def test_weights_stay_in_their_own_graph_wherever_they_are_stored(tmp_path, monkeypatch, external):
    monkeypatch.setattr(writing, "_SMALL_BYTES", 100)
    source, output = tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(search("beams"), source, save_as_external_data=external, size_threshold=200)
    result = graphopt.optimize(source, target="onnx", dump_dir=tmp_path / "dumps", dump_onnx=True)
    assert ("data" in result.save(output)) == external
    for path in (output, max((tmp_path / "dumps").glob("*.onnx"))):
        assert_same(run(path, PROMPTS), run(source, PROMPTS))
    tables = [t for t in nested(onnx.load(output))["decoder"].initializer if len(t.dims) == 2]
    assert [tensor.name for tensor in tables] == ["decoder_table", "decoder_words"]


def test_an_inner_name_never_hides_the_outer_value_that_was_meant():
    result = optimised("""(float[2] x) => (float[2] y) { outer = Identity(x)
        y = elsewhere.Apply<f = f (float[2] x) => (float[2] z) { z = Sub(x, outer) }>(x) }""")
    copy, _ = result.graph.node
    assert (copy.op_type, copy.input) == ("Identity", ["x"])
    assert nested(result)["f"].node[0].input == ["x", copy.output[0]]


def test_outputs_that_become_inputs_constants_or_each_other_keep_their_names():
    result = optimised("""(float[2] x) => (float[2] y) { t = elsewhere.Apply<
        f = f (float[2] v) => (float[2] same, float[2] k, float[2] a, float[2] b)
        <float[2] w = {1, 2}> { same = Identity(v) k = Neg(w) a = Exp(v) b = Exp(v) }>(x)
        a = Abs(t) y = Neg(a) }""")
    assert [info.name for info in nested(result)["f"].output] == ["same", "k", "a", "b"]
    assert (operators(result)["Exp"], len(result.graph.initializer)) == (1, 0)


def test_omitted_outputs_and_declared_types_outlast_a_change_inside():
    result = optimised("""(float[2] x) => (float[2] y) <float[2] t> { t, "", u = elsewhere.Apply<
        f = f (float[2] v) => (float[2] z) { n = Neg(v) z = Neg(n) }>(x) y = Add(t, u) }""")
    assert operators(result)["Neg"] == 0
    assert result.graph.node[0].output == ["t", "", "u"]
    assert [info.name for info in result.graph.value_info] == ["t"]


def test_a_list_of_graphs_is_carried_through_unless_it_reads_from_outside():
    def with_list(read):
        model = parse("(float x) => (float y) { y = elsewhere.Any(x) }", domains=', "elsewhere": 1')
        inner = parse(f"(float v) => (float z) {{ z = Neg({read}) }}").graph
        model.graph.node[0].attribute.append(helper.make_attribute("all", [inner]))
        return model

    assert graphopt.optimize(with_list("v"), verify=False).model.graph == with_list("v").graph
    with pytest.raises(graphopt.InputError, match="read values from outside"):
        graphopt.optimize(with_list("x"))
