import json
import subprocess
import sys

import onnx
import pytest
from click.testing import CliRunner

from graphopt.cli import main
from graphopt.io.runtime import CPU, CUDA, providers
from graphopt.passes import algebra
from graphopt.passes.rewriter import Rule
from tests.helpers import operators, parse

MODEL = """(float[B,64] "in:0", float[M] other) => (float[B,64] y) <float one = {1}> {
    ["scale"] a = Mul("in:0", one) ["first"] b = Abs(a) ["second"] y = Exp(b) }"""


@pytest.fixture
def graphopt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(MODEL), "my model.onnx")
    return lambda *words: CliRunner().invoke(
        main, ["optimize", "my model.onnx", *words], catch_exceptions=False
    )


def written():
    return onnx.load("my model.opt.onnx")


def test_the_summary_says_what_happened_and_its_lines_serve_the_model(graphopt, tmp_path):
    result = graphopt("--arch", "sm_80", "sm_90")
    assert result.exit_code == 0
    assert sorted(path.suffix for path in tmp_path.glob("my model.opt.*")) == [
        ".kernels",
        ".onnx",
        ".so",
    ]
    for fact in ("100% of the work is in 1 call", "3 -> 1", "compiled for sm_80, sm_90", "passed"):
        assert fact in result.stdout
    lines = [
        line.strip()
        for line in result.stdout.partition("To serve it:")[2].partition("\n\n")[0].splitlines()
    ]
    code = "\n".join(["import onnxruntime", *lines, "print(session.get_outputs()[0].name)"])
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "y\n"
    assert "('CUDAExecutionProvider', {'sdpa_kernel': '631'})" in code


def test_json_is_all_that_is_printed(graphopt):
    stats = json.loads(graphopt("--json", "--target", "cpu", "-o", "out/m.onnx").stdout)
    assert (stats["format"], stats["fusions"], stats["cuda_architectures"]) == (1, 1, [])
    assert stats["nodes"] == {"before": 3, "simplified": 2, "after": 1}
    assert stats["files"] == {
        "model": "out/m.onnx",
        "library": "out/m.so",
        "kernels": "out/m.kernels",
    }


@pytest.mark.parametrize(
    ("words", "left"),
    [
        ("--target onnx", "Abs Exp"),
        ("--fuse never", "Abs Exp"),
        ("--keep sec*", "Abs Exp"),
        ("--skip algebra,fuse", "Abs Exp Mul"),
        ("--passes cse", "Abs Exp Mul"),
    ],
)
def test_options_decide_what_is_done(graphopt, words, left):
    assert graphopt(*words.split()).exit_code == 0
    assert sorted(operators(written())) == left.split()
    assert not written().functions


@pytest.mark.parametrize(
    "words",
    ["--input-shape in:0:2,64 other:5", "--input-shape in:0:2,64 --dim M=5", "--dim B=2 M=5"],
)
def test_shapes_are_spelled_as_onnxsim_spells_them(graphopt, words):
    assert graphopt(*words.split(), "--target", "onnx").exit_code == 0
    assert [info.type.tensor_type.shape.dim[0].dim_value for info in written().graph.input] == [
        2,
        5,
    ]


def test_a_failed_check_exits_1_and_writes_no_model(graphopt, tmp_path):
    result = graphopt("--target", "cpu", "--rtol", "0", "--atol", "0", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["verification"]["status"] == "failed"
    assert {path.name for path in tmp_path.iterdir()} == {"my model.onnx", "my model.opt.repro"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--skip", "nothing"], "there is no pass 'nothing'"),
        (["--arch", "sm_7"], "no kernels for sm_7"),
        (["--input-shape", "in:0:a,b"], "is not like"),
        (["--input-shape", "1,64"], "say which input"),
        (["--dim", "B"], "is not like"),
        (["--inputs", "absent.npz"], "absent.npz"),
        (["--rtol", "nan"], "nan is not a number"),
        (["--dump-onnx"], "needs --dump-dir"),
        (["--report", "my model.onnx"], "would overwrite the original"),
        (["--report", "my model.opt.onnx"], "is the output"),
        (["-o", "my model.onnx"], "would overwrite the original"),
        (["-o", "my model.onnx/inside.onnx", "--target", "onnx"], "my model.onnx"),
    ],
)
def test_bad_usage_exits_2_with_its_cause(graphopt, words, cause):
    result = graphopt(*words)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_a_crash_exits_2_and_says_how_to_get_past_it(graphopt, monkeypatch):
    monkeypatch.setitem(algebra.RULES._by_kind, "Abs", [Rule("crashes", lambda *_: 1 / 0)])
    result = graphopt()
    assert result.exit_code == 2
    for fact in ("ZeroDivisionError", "--skip algebra", "a fault in graphopt"):
        assert fact in result.stderr


def test_passes_are_listed_in_order():
    names = [line.split()[0] for line in CliRunner().invoke(main, ["passes"]).stdout.splitlines()]
    assert names[0] == "pool-constants"
    assert names[-4:] == ["fuse", "fuse-products", "skip-padding", "fuse-cuda"]


def test_onnxruntime_keeps_no_record_of_a_run(tmp_path):
    onnx.save(parse(MODEL), tmp_path / "model.onnx")
    command = [sys.executable, "-m", "graphopt", "optimize", "model.onnx", "--target", "onnx"]
    home = {"HOME": str(tmp_path / "home")}
    (tmp_path / "home").mkdir()
    subprocess.run(command, cwd=tmp_path, env=home, capture_output=True, check=True)
    assert not list((tmp_path / "home").rglob("*onnxruntime*"))


def test_cudas_libraries_are_loaded_from_pip_without_a_word_on_stdout(monkeypatch, capsys):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["Other", CUDA, CPU])
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: print("no cuDNN"))
    assert providers() == [CUDA, CPU]
    assert capsys.readouterr() == ("", "no cuDNN\n")


def test_help_does_not_import_onnx():
    command = [sys.executable, "-X", "importtime", "-m", "graphopt", "optimize", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--dump-dir" in done.stdout
    assert "onnx" not in done.stderr
