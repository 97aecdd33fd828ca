import json
import shlex
import shutil
from pathlib import Path

import pytest

from tests.explain.models import HOSTILE, SMALL, chain, hostile
from tests.explain.test_dumps import FORMAT_1

DUMP = "optimize m.onnx --target cpu --no-verify --keep kept --dump-dir dump"


def answer(cli, line):
    return json.loads(cli(f"inspect {line} --json").stdout)


@pytest.fixture(params=["format 2", "format 1", "format 1 from Windows"])
def dump(request, cli, save):
    if request.param == "format 2":
        save(SMALL)
        cli(DUMP)
    else:
        shutil.copytree(FORMAT_1, "dump")
    for path in Path("dump").iterdir() if "Windows" in request.param else ():
        path.write_text(path.read_text().rstrip(), encoding="utf-8-sig", newline="\r\n")


def test_a_dump_has_its_passes_kernels_and_refusals(cli, dump):
    found = answer(cli, "dump")
    counts = [(each["name"], each["nodes"]) for each in found["passes"]]
    assert counts == [("import", 6), ("algebra", 5), ("cse", 4), ("fuse", 2)]
    assert [kernel["name"].partition("_")[0] for kernel in found["kernels"]] == ["AbsAddExp"]
    assert [each["reason"] for each in found["refusals"]] == ["--keep names it"]
    assert "2  cse          4      -1         1" in cli("inspect dump").stdout
    assert cli("inspect dump --ir").stdout.endswith("Tanh(%c)  # kept\nreturn %y\n")


@pytest.mark.parametrize("step", ["cse", "2", "002-cse"])
def test_a_pass_has_a_diff(cli, dump, step):
    lines = cli(f"inspect dump --pass {step}").stdout.splitlines()
    assert lines[:3] == ["002-cse: 1 rewrite", "  f(x) is computed once", "    - Abs again"]
    assert [line for line in lines if line[:1] in ("+", "-")] == [
        "-%b2: float32[B#0, 64] = Abs(%x)  # again",
        '-%s: float32[B#0, 64] = Add(%b, %b2)  # "the sum"',
        '+%s: float32[B#0, 64] = Add(%b, %b)  # "the sum"',
    ]


def test_what_became_of_a_node(cli, dump):
    for name, outcome in {
        "scale": "scale was removed by algebra",
        "%b2": "again was removed by cse",
        "'the sum'": '"the sum" was fused into AbsAddExp_',
        "y": "kept was left as Tanh",
        "x": "x was left as input",
    }.items():
        assert cli(f"inspect dump --node {name}").stdout.splitlines()[-1].startswith(outcome)
    (_, removal) = answer(cli, "dump --node scale")["history"]
    assert removal["rewrites"][0]["rule"].startswith("x * 1 = x")


def test_a_node_that_another_absorbed(cli, save):
    save("""(float[2,3,4] x) => (float[?,?,?] y) {
        t = Transpose<perm = [1, 0, 2]>(x) y = Transpose<perm = [0, 2, 1]>(t) }""")
    outcome = answer(cli, "m.onnx --node t")["outcome"]
    assert outcome == "rewritten by layout, and is now part of Transpose"


def test_why_two_nodes_of_a_dump_are_apart(cli, dump):
    assert answer(cli, "dump --why first second")["fused"]
    assert answer(cli, "dump --why second kept")["reasons"] == ["kept: --keep names it"]
    assert answer(cli, "dump --why scale first")["reasons"] == ["scale was removed by algebra"]


APART = """(float[B,8,8] x, float[B,8,8] other) => (float[B,8,8] y, float[B,8,8] z) {
    a = Abs(x) b = Exp(a) m = MatMul(b, b) c = Tanh(m) d = Add(c, b) e = MatMul(d, d)
    f = Abs(e) y = Exp(f) g = Abs(other) z = Tanh(g) }"""


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("b m", "m: onnxruntime is as quick if the second operand is not a constant matrix"),
        ("d a", "so they would form a cycle"),
        ("c f", "they are not neighbours; between them: MatMul"),
        ("a z", "neither depends on the other"),
        ("a b --target onnx", "the pass fuse did not run"),
    ],
)
def test_why_two_nodes_of_a_model_would_be_apart(cli, save, words, reason):
    save(APART)
    assert reason in cli(f"inspect m.onnx --why {words}").stdout


def test_a_group_that_does_not_pay_is_explained(cli, save):
    save("(float[B,8] x) => (float[?] y) <int64[1] k = {-1}> { a = Abs(x) y = Reshape(a, k) }")
    assert "cost model" in cli("inspect m.onnx --why a y").stdout


def test_a_node_in_a_branch_is_followed(cli, save):
    save("""(float[B,8] x, bool c) => (float[B,8] y) { s = Abs(x) y = If(c) <
        then_branch = t () => (float[B,8] b) { a = Abs(s) b = Exp(a) },
        else_branch = e () => (float[B,8] n) { n = Neg(s) }> }""")
    assert answer(cli, "m.onnx --node a")["outcome"].startswith("fused into AbsExp")
    assert answer(cli, "m.onnx --why s a")["reasons"] == ["they are in different graphs"]
    cli("optimize m.onnx --target cpu --no-verify")
    assert [k["operators"] for k in answer(cli, "m.opt.onnx")["kernels"]] == [["Abs", "Exp"]]


def test_a_model_is_described_with_what_optimising_would_do(cli, save):
    save(APART)
    found = answer(cli, "m.onnx")
    assert found["inputs"][0] == {"name": "x", "type": "float32[B, 8, 8]"}
    assert (found["nodes"], found["operators"]["Abs"], found["optimised"]) == (10, 3, False)
    assert found["bytes"] == Path("m.onnx").stat().st_size
    assert "cycle" in found["plan"]["refusals"][0]["reason"]
    assert answer(cli, "m.onnx --no-plan")["plan"] is None
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_an_optimised_model_shows_its_fusions_and_its_library(cli, save):
    save(SMALL)
    cli(DUMP)
    found = answer(cli, "m.opt.onnx")
    assert [kernel["operators"] for kernel in found["kernels"]] == [["Abs", "Add", "Exp"]]
    assert (found["nodes"], found["library"], found["plan"]) == (2, "present", None)
    assert "    %c: float32[B#0, 64] = Exp(%s)  # second" in cli("inspect m.opt.onnx --ir").stdout
    Path("m.opt.so").unlink()
    assert "missing" in cli("inspect m.opt.onnx").stdout


def test_output_fits_80_columns_and_is_not_folded_in_a_pipe(cli, save):
    model = chain("Abs", "Exp")
    model.graph.input[0].name = model.graph.node[0].input[0] = "long/" * 30
    save(model)
    assert max(map(len, cli("inspect m.onnx", COLUMNS="80").stdout.splitlines())) <= 80
    piped = cli("inspect m.onnx", COLUMNS=None).stdout
    assert "long/" * 30 in piped and " \n" not in piped


def test_names_stay_text(cli, save):
    save(hostile())
    cli("optimize m.onnx --target cpu --no-verify --dump-dir dump")
    first, second = (shlex.quote(name + HOSTILE) for name in ("first", "second"))
    assert answer(cli, f"dump --why {first} {second}")["fused"]
    assert [each["nodes"] for each in answer(cli, "dump")["passes"]] == [6, 5, 4, 1]
    for words in ("m.onnx", "m.onnx --hashes", "dump --pass fuse", f"dump --node {first}"):
        shown = cli(f"inspect {words}", FORCE_COLOR="1").stdout
        assert "[31m[red]" in shown and "\x1b[31m[red]" not in shown
    assert len(Path("dump/000-import.ir").read_text().splitlines()) == 11


@pytest.mark.parametrize(
    ("words", "damage", "cause"),
    [
        (".", None, "holds no dump"),
        ("absent", None, "does not exist"),
        ("dump/dump.json", None, "not an ONNX model"),
        ("dump --pass layout", None, "those that changed something: 000-import, 001-algebra"),
        ("dump --node scael", None, "did you mean 'scale'?"),
        ("dump --node a --ir", None, "only one of"),
        ("dump", ("dump.json", '{"stages": ['), "is damaged"),
        ("dump", ("dump.json", "[]"), "is damaged"),
        ("dump", ("009-cse.ir", "# graphopt dump, format 3\n# after cse\n"), "a newer graphopt"),
    ],
)
def test_trouble_exits_2_with_its_cause(cli, save, words, damage, cause):
    save(SMALL)
    cli("optimize m.onnx --target onnx --no-verify --dump-dir dump")
    if damage:
        Path("dump", damage[0]).write_text(damage[1])
    assert cause in cli(f"inspect {words}", 2).stderr
