import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.fusion.kernel import call_of
from graphopt.ir import scalar as sc
from graphopt.partition import partitioner
from graphopt.passes import layout
from tests.explain.models import HOSTILE, chain
from tests.helpers import operators, parse

BENIGN = ("Identity", "Sin", "Neg", "Neg", "Cos", "Tan")


def follow_advice(cli, line):
    """Fail, do as the message says, and return the fault."""
    result = cli(f"{line} --json", 1)
    stats, message = json.loads(result.stdout), result.stderr
    assert not Path("m.opt.onnx").exists() and "model" not in stats["files"]
    reproduce = re.search(r"This fails on it:\n +(.*)", message)[1]
    assert "verification failed" in cli(reproduce, 1).stderr
    advice = re.search(r"To avoid it +(.*)", message)[1]
    assert "passed" in cli(f"{line} {advice}").stdout
    assert stats["fault"]["advice_verified"]
    return stats["fault"]


def reproducer():
    return operators(onnx.load("m.opt.repro/model.onnx"))


def test_a_wrong_pass_is_found_among_right_ones(cli, save, wrong_rule):
    save(chain(*BENIGN, "Sinh", *BENIGN))
    wrong_rule("Sinh", rules=layout.RULES)
    fault = follow_advice(cli, "optimize m.onnx --target onnx")
    assert (fault["pass"], fault["advice"]) == ("layout", ["--skip", "layout"])
    assert fault["rewrites"] == [{"rule": "a wrong Sinh", "node": {"op": "Sinh", "names": ["n6"]}}]
    assert reproducer() == {"Sinh": 1}


def test_the_wrong_rewrite_is_told_from_right_ones_beside_it(cli, save, wrong_rule):
    save(chain("Sin", "Identity", "Abs", "Identity", "Exp"))
    wrong_rule("Abs")
    fault = follow_advice(cli, "optimize m.onnx --target onnx")
    assert [each["rule"] for each in fault["rewrites"]] == ["a wrong Abs"]


def test_a_reproducer_grows_until_the_rule_matches(cli, save, wrong_rule):
    save(chain(*BENIGN, "Sinh", "Erf", "Sin"))
    wrong_rule("Erf", lambda node, rw: rw.sole(node.operand(0), "Sinh").operand(0))
    follow_advice(cli, "optimize m.onnx --target onnx")
    assert reproducer() == {"Sinh": 1, "Erf": 1}


def test_the_advice_covers_a_second_fault(cli, save, wrong_rule):
    save(chain("Abs", "Sin", "Sinh", "Exp"))
    wrong_rule("Abs")
    wrong_rule("Exp", rules=layout.RULES)
    fault = follow_advice(cli, "optimize m.onnx --target onnx")
    assert fault["advice"] == ["--skip", "algebra", "--skip", "layout"]


def test_a_pass_that_makes_a_model_that_does_not_load(cli, save, wrong_rule):
    save(chain(*BENIGN, "Erf", "Sin"))
    wrong_rule("Erf", lambda node, rw: rw.make("Add", node.operand(0), rw.literal(1)))
    assert follow_advice(cli, "optimize m.onnx --target onnx")["tensor"] == "v7"
    assert reproducer() == {"Erf": 1}


def test_a_wrong_rewrite_in_a_loop(cli, save, wrong_rule):
    save("""(float[N] x) => (float[?] y) <int64 n = {40}> { s = Sin(x) l = Loop(n, , s) <
        body = b (int64 i, bool c, float[?] v) => (bool c, float[?] w) { ["inner"] a = Abs(v)
        w = Neg(a) }> y = Exp(l) }""")
    wrong_rule("Abs")
    fault = follow_advice(cli, "optimize m.onnx --target onnx")
    assert fault["rewrites"][0]["node"]["names"] == ["inner"]
    assert "Sin" not in reproducer()


@pytest.mark.parametrize("branches", [("Abs", "Sin"), ("Sin", "Abs")])
def test_a_wrong_rewrite_in_either_branch_of_a_switch(cli, save, wrong_rule, branches):
    text = """(float[9] x, bool on) => (float[9] y) { y = If(on) <
        then_branch = t () => (float[9] a) { n = Neg(x) a = %s(n) },
        else_branch = e () => (float[9] b) { c = Tan(x) b = %s(c) }> }"""
    save(text % branches)
    wrong_rule("Abs")
    assert follow_advice(cli, "optimize m.onnx --target onnx")["pass"] == "algebra"


def test_a_rewrite_that_is_wrong_only_at_a_size_of_one(cli, save, wrong_rule):
    save("""(float[N,9] x) => (float[N,9] y) <int64[1] one = {1}> {
        rows = Shape<end = 1>(x) single = Equal(rows, one) y = If(single) <
        then_branch = t () => (float[N,9] a) { n = Neg(x) a = Abs(n) },
        else_branch = e () => (float[N,9] b) { b = Sin(x) }> }""")
    wrong_rule("Abs")
    assert follow_advice(cli, "optimize m.onnx --target onnx")["pass"] == "algebra"


@pytest.mark.parametrize(
    "name", ["layer.{}/act", "-[{}]" + HOSTILE, ""], ids=["plain", "hostile", "none"]
)
def test_a_wrong_kernel_is_kept_out(cli, save, wrong_softsign, name):
    save(chain("Abs", "Softsign", "MatMul", "Abs", "Softsign", "MatMul", "Neg", "Tanh", name=name))
    wrong_softsign()
    fault = follow_advice(cli, "optimize m.onnx --target cpu")
    assert [[node["op"] for node in k["nodes"]] for k in fault["kernels"]] == [["Abs", "Softsign"]]
    assert reproducer() == {"Abs": 1, "Softsign": 1}
    assert [function.name[:7] for function in onnx.load("m.opt.onnx").functions] == ["NegTanh"]


def test_a_fusion_that_is_wired_wrongly(cli, save, monkeypatch):
    save("(float[N] a, float[N] b) => (float[N] y) { d = Sub(a, b) y = Exp(d) }")
    monkeypatch.setattr(
        partitioner, "call_of", lambda *args: call_of(*args[:2], args[2][::-1], args[3])
    )
    fault = follow_advice(cli, "optimize m.onnx --target cpu")
    assert (fault["tensor"], fault["advice"]) == ("y", ["--keep", "d", "--keep", "y"])


def test_a_wrong_fold_in_a_model_whose_inputs_no_npz_file_can_hold(cli, save, wrong_rule):
    save("""(seq(float[3]) list) => (float[3] y) <float[3] k = {-1, 2, 3}, int64 i = {0}> {
        a = Abs(k) x = SequenceAt(list, i) y = Mul(x, a) }""")
    wrong_rule("Abs")
    follow_advice(cli, "optimize m.onnx --target onnx --skip fold-constants")
    assert reproducer() == {"Abs": 1}


def test_one_pattern_serves_all_the_layers(cli, save, wrong_softsign):
    model = chain(*["Abs", "Softsign", "MatMul"] * 3)
    for index, node in enumerate(model.graph.node):
        node.name = f"l{index // 3}/{node.op_type}"
    save(model)
    wrong_softsign()
    advice = follow_advice(cli, "optimize m.onnx --target cpu")["advice"]
    assert advice == ["--keep", "l[0-9]*/Abs", "--keep", "l[0-9]*/Softsign"]


def test_a_kernel_that_is_wrong_only_on_the_users_data(cli, save, wrong_softsign):
    save(chain("Neg", "Tanh", "MatMul", "Exp", "MatMul", "Neg", "Softsign"))
    wrong_softsign(
        "0 far out", lambda x: sc.where(x < -50.0, x * 0.0, x / (sc.call("abs", x) + 1.0))
    )
    np.savez("feeds.npz", v0=np.full((1, 4, 4), 9, np.float32))
    fault = follow_advice(cli, "optimize m.onnx --target cpu --inputs feeds.npz")
    assert [kernel["name"].partition("_")[0] for kernel in fault["kernels"]] == ["NegSoftsign"]


def test_an_earlier_output_stays_and_the_dump_and_the_report_are_written(cli, save, wrong_rule):
    save(chain("Abs", "Exp"))
    cli("optimize m.onnx --target cpu")
    good = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    wrong_rule("Abs")
    cli("optimize m.onnx --target cpu --dump-dir dump --report r.html", 1)
    assert {path: path.read_bytes() for path in good} == good
    assert "a wrong Abs, at Abs n0" in cli("inspect dump").stdout
    assert "--skip algebra" in Path("r.html").read_text()


def test_a_folder_in_the_reproducers_way_is_left_alone(cli, save, wrong_rule):
    save(chain("Abs", "Exp"))
    wrong_rule("Abs")
    Path("m.opt.repro").mkdir()
    Path("m.opt.repro/model.onnx").write_text("mine")
    assert "is in the way" in cli("optimize m.onnx --target onnx", 1).stderr
    assert Path("m.opt.repro/model.onnx").read_text() == "mine"


def test_python_gets_the_fault_and_the_reproducer(tmp_path, wrong_rule):
    wrong_rule("Abs")
    with pytest.raises(graphopt.VerificationError) as caught:
        graphopt.optimize(parse("(float[N] x) => (float[N] y) { y = Abs(x) }"), target="onnx")
    assert caught.value.stats["fault"]["pass"] == "algebra"
    assert caught.value.reproducer.save(tmp_path).endswith("--target onnx --passes algebra")
    assert np.load(tmp_path / "inputs.npz")["x0"].min() < 0


def test_one_skip_is_advised_in_place_of_many_patterns(cli, save, wrong_softsign):
    save(chain(*["Abs", "Softsign", "MatMul"] * 4, "Neg", "Tanh"))
    wrong_softsign()
    assert follow_advice(cli, "optimize m.onnx --target cpu")["advice"] == ["--skip", "fuse"]
