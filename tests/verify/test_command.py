import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.explain.models import chain
from tests.helpers import parse
from tests.verify.test_optimize import LOOKUP


def test_the_first_tensor_that_differs_is_named(cli, compare):
    layers = ["Neg", "Abs"] * 100  # more than one batch of tensors
    a, b = (chain(*layers, kind, "Sin", "Cos") for kind in ("Erf", "Tanh"))
    first = compare(a, b, 1)["first_divergence"]
    assert (first["tensor"], first["a"]["op"], first["b"]["op"]) == ("v201", "Erf", "Tanh")
    assert "First wrong  %v201" in cli("verify a.onnx b.onnx", 1).stdout
    assert "agree" in cli("verify a.onnx a.onnx").stdout


def test_renamed_tensors_are_paired_by_their_place(compare):
    b = chain("Sin", "Tanh", "Cos", "Exp")
    for node, reader in zip(b.graph.node, b.graph.node[1:], strict=False):
        node.output[0] = reader.input[0] = f"new {node.output[0]}"
    assert compare(chain("Sin", "Erf", "Cos", "Exp"), b, 1)["first_divergence"]["tensor"] == "v2"


def test_a_difference_that_cancels_is_not_blamed(compare):
    a, b = chain("Neg", "Abs", "Sin"), chain("Identity", "Abs", "Cos")
    assert compare(a, b, 1)["first_divergence"]["tensor"] == "v3"


def test_a_changed_weight_is_named_and_tolerances_apply(compare):
    text = "(float[N,2] x) => (float[N,2] y) <float[2] w = {1, %s}> { m = Mul(x, w) y = Abs(m) }"
    first = compare(text % 2, text % 2.01, 1)["first_divergence"]
    assert (first["tensor"], first["weights"]) == ("m", ["w"])
    assert compare(text % 2, text % 2.01, 0, "--rtol 0.01")["max_error"] > 0
    assert compare(text % 2, text % 2.01, 0, "--rtol 0 --atol 1")["status"] == "passed"


def test_outputs_go_by_name_and_sizes_suit_both(compare):
    a = "(float[N] x) => (float[N] s, float[N] c) { s = Sin(x) c = Cos(x) }"
    compare(a, "(float[9] x) => (float[9] c, float[9] s) { s = Sin(x) c = Cos(x) }", 0)
    found = compare(a, "(float[N] x) => (float[N] s) { s = Sin(x) }", 1)
    assert found["detail"] == "only the first has the output 'c'"


def test_a_tensor_that_cannot_be_computed_is_named(compare):
    text = """(float[N,6] x) => (float[?,?] y) <int64[2] k = {-1, %d}> {
        s = Sin(x) r = Reshape(s, k) y = Cos(r) }"""
    first = compare(text % 3, text % 5, 1)["first_divergence"]
    assert (first["tensor"], first["detail"][:21]) == ("r", "it cannot be computed")


def test_it_never_passes_on_inputs_that_prove_nothing(compare):
    other = LOOKUP.replace("{3, 4}", "{3, 5}")
    assert compare(LOOKUP, other, 2)["status"] == "inconclusive"
    np.savez("feeds.npz", i=np.int64([1000, 1500]))
    assert compare(LOOKUP, other, 1, "--inputs feeds.npz")["status"] == "failed"
    zero = "(float[N] x) => (float[N] y) { y = Sub(x, x) }"
    assert "--inputs" in compare(zero, zero, 2)["detail"]


def test_random_operators_get_one_seed(compare):
    text = "(float[N] x) => (float[N] y) { r = RandomNormalLike(x) y = Add(r, x) }"
    assert compare(text, text, 0)["max_error"] == 0


def test_a_seed_that_a_model_gives_is_kept(compare):
    text = "(float[N] x) => (float[N] y) { r = RandomNormalLike<seed = %s>(x) y = Add(r, x) }"
    compare(text % 3.0, text % 3.0, 0)
    compare(text % 3.0, text % 4.0, 1)


@pytest.mark.parametrize(
    ("outputs", "end"),
    [("float[N] a, float[N] z", ""), ("seq(float[N]) y", "y = SequenceConstruct(z)")],
)
def test_an_output_that_is_all_nan_proves_nothing(compare, outputs, end):
    text = f"(float[N] x) => ({outputs}) {{ a = Abs(x) n = Neg(a) l = Log(n) z = %s(l) {end} }}"
    assert "NaN" in compare(text % "Sin", text % "Cos", 2)["detail"]


@pytest.mark.parametrize("branches", [("Cos", "Sin"), ("Sin", "Cos")])
def test_a_switch_is_tried_both_ways(compare, branches):
    text = """(float[4] x, bool on) => (float[4] y) { y = If(on) <
        then_branch = t () => (float[4] a) { a = %s(x) },
        else_branch = e () => (float[4] b) { b = %s(x) }> }"""
    same = text % ("Sin", "Sin")
    assert compare(same, text % branches, 1)["first_divergence"]["tensor"] == "y"
    assert compare(same, same, 0)["warnings"] == []


def test_a_switch_that_cannot_be_flipped_is_warned_of(compare):
    text = """(float[1] x, bool[1] on) => (float[1] y) {
        i = Cast<to = 7>(on) y = Gather(x, i) }"""
    assert compare(text, text, 0)["warnings"] == ["the first model ran with only one value of 'on'"]


def test_the_library_beside_a_model_is_used(cli, save, wrong_softsign):
    save(chain("Abs", "Softsign", "MatMul"))
    wrong_softsign()
    cli("optimize m.onnx --target cpu --no-verify")
    for order, fused in (("m.onnx m.opt.onnx", "b"), ("m.opt.onnx m.onnx", "a")):
        found = json.loads(cli(f"verify {order} --json", 1).stdout)
        assert found["libraries"] == ["m.opt.so"]
        assert found["first_divergence"][fused]["op"].startswith("AbsSoftsign_")
    Path("m.opt.so").write_bytes(b"something else")
    assert "m.opt.so is cut off, or is not a library" in cli("verify m.onnx m.opt.onnx").stderr
    assert "damaged: it is cut off" in cli("inspect m.opt.onnx").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("a.onnx absent.onnx", "is missing"),
        ("a.onnx c.onnx", "c.onnx: the value 'lost'"),
        ("a.onnx b.onnx", "cannot load the second model"),
        ("a.onnx a.onnx --inputs a.onnx", "not a file of arrays"),
    ],
)
def test_trouble_exits_2(cli, save, words, cause):
    save(chain("Sin"), "a.onnx")
    save(chain("NoSuchOperator"), "b.onnx")
    save("(float[N] x) => (float[N] y) { y = Sin(lost) }", "c.onnx")
    assert cause in cli(f"verify {words}", 2).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_path_that_is_not_utf8_is_verified(cli):
    model = parse("(float[N] x) => (float[N] y) { y = Mul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2]), "w"))
    Path("in").mkdir()
    onnx.save(model, "in/m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    folder = Path("in").rename("caf\udce9")
    assert "agree" in cli(f"verify {folder}/m.onnx {folder}/m.onnx").stdout
    assert "Verification  passed" in cli(f"optimize {folder}/m.onnx --target onnx").stdout


@pytest.mark.parametrize("command", ["inspect m.onnx", "diff m.onnx m.onnx"])
@pytest.mark.parametrize(("name", "code"), [(b"inner", 0), (b"width", 2)])
def test_a_string_that_is_not_utf8_is_refused_only_in_the_interface(cli, command, name, code):
    model = parse("""(float[4] x, bool on) => (float[width] y) { y = If(on) <
        then_branch = inner () => (float[4] a) { a = Sin(x) },
        else_branch = e () => (float[4] b) { b = Cos(x) }> }""")
    Path("m.onnx").write_bytes(model.SerializeToString().replace(name, b"caf\xe9s"))
    assert ("is not UTF-8" in cli(command, code).stderr) == bool(code)
