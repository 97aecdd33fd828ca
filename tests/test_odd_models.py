"""Files that onnxruntime or onnx loads, though they are text or break a rule of the standard."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphopt
from graphopt.cli import main
from tests.helpers import assert_same, draw, parse, run
from tests.test_files import weighty

FEEDS = {"x": np.float32([1, -2])}
SUFFIXES = ["onnxtxt", "textproto", "pbtxt", "json"]


def graph(body, inputs="", **options):
    return parse(f"(float[2] x{inputs}) => (float[2] y) {body}", **options)


def pair(first):
    return f"Constant<value = float[2] {{{first}, 2}}>()"


def without_the_standard_domain():
    model = graph("{ t = Softmax(x) u = Neg(t) v = Neg(u) y = com.microsoft.Gelu(v) }")
    model.opset_import[0].CopyFrom(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def with_unread_weights():
    model = graph("{ y = Neg(x) }")
    model.graph.initializer.add(name="short", data_type=1, dims=[3])
    lost = model.graph.initializer.add(name="lost", data_type=1, dims=[3], data_location=1)
    lost.external_data.add(key="location", value="lost.bin")
    return model


MODELS = {
    "contrib operators, not imported": graph("{ t = com.microsoft.Gelu(x) y = Neg(t) }"),
    "ml operators, not imported": graph(
        "{ y = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(x) }"
    ),
    "standard operators, not imported": without_the_standard_domain(),
    "a repeated Constant": graph(f"{{ k = {pair(1)} t = Add(x, k) k = {pair(1)} y = Mul(t, k) }}"),
    "the last of a name": graph(f"{{ k = {pair(1)} t = Add(x, k) k = {pair(7)} y = Mul(t, k) }}"),
    "a Constant over a weight": graph(f"<float[2] k = {{5, 6}}> {{ k = {pair(1)} y = Add(x, k) }}"),
    "a Constant as a default": graph(f"{{ k = {pair(1)} y = Add(x, k) }}", ", float[2] k"),
    "a Constant of a later opset": graph(
        "{ k = Constant<value_float = 3.0>() y = Add(x, k) }", opset=9
    ),
    "a list in a Constant's value": graph("{ k = Constant<value = [3.0, 4.0]>() y = Add(x, k) }"),
    "a body's weight among its inputs": graph("""<int64 n = {40}> { y = Loop(n, "", x) <body = b (
        int64 i, bool c, float[2] s, float[2] w = {1, 2}) => (bool go, float[2] t) {
        go = Identity(c) t = Add(s, w) }> }"""),
    "damaged weights that nothing reads": with_unread_weights(),
}


def assert_optimises(path, feeds=FEEDS):
    result = graphopt.optimize(path, target="onnx", inputs=feeds)
    assert result.stats["verification"]["status"] == "passed"
    onnx.checker.check_model(result.model, full_check=True)
    assert_same(run(result.model, feeds), run(path, feeds))
    return result.model


@pytest.mark.parametrize("name", MODELS)
def test_what_onnxruntime_loads_comes_out_valid_and_the_same(name, tmp_path):
    onnx.save(MODELS[name], tmp_path / "m.onnx")
    assert_optimises(tmp_path / "m.onnx")


def test_inner_names_and_notes_in_latin_1(tmp_path):
    model = graph("<float[2] QQk = {1, 2}> { [QQn] QQt = Add(x, QQk) y = Neg(QQt) }")
    model.doc_string = model.graph.name = model.graph.node[0].doc_string = "cafQQ"
    model.graph.node[0].metadata_props.add(key="QQ", value="QQ")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(b"QQ", b"\xe9s"))
    result = assert_optimises(tmp_path / "m.onnx")
    assert (result.doc_string, result.graph.node[0].name) == (r"caf\xe9s", r"\xe9sn")


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda words: CliRunner().invoke(main, words.split(), catch_exceptions=False)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_command_reads_text(command, suffix):
    model, name = graph("<float[2] k = {0.5, 3}> { t = Identity(x) y = Mul(t, k) }"), f"m.{suffix}"
    onnx.save(model, name)
    onnx.save(model, "binary.onnx")
    Path(name).write_text(Path(name).read_text(), "utf-8-sig", newline="\r\n")
    stats = json.loads(command(f"optimize {name} --target onnx --json").stdout)
    assert (stats["files"], stats["verification"]["status"]) == ({"model": "m.opt.onnx"}, "passed")
    for words in ("verify m.opt.onnx", "diff binary.onnx", "inspect", "bench --seconds 0"):
        done = command(f"{words} {name}")
        assert (done.exit_code, done.stderr) == (0, ""), words
    assert_same(graphopt.load(name).run(None, FEEDS), run(model, FEEDS))


def test_a_text_model_with_external_weights(tmp_path):
    onnx.save(weighty(), tmp_path / "m.json", save_as_external_data=True, location="weights.bin")
    feeds = draw(weighty())
    assert_same(run(assert_optimises(tmp_path / "m.json", feeds), feeds), run(weighty(), feeds))


def test_an_output_with_the_name_of_a_text_format_is_read_back(command):
    onnx.save(weighty(), "m.onnx")
    assert command("optimize m.onnx -o out.json --target onnx").exit_code == 0
    assert command("diff m.onnx out.json --ignore metadata").exit_code == 0


@pytest.mark.parametrize("text", [b'{"hidden_size": 8}', b"<html>" * 9999, b"\xff\xfe{\0"], ids=len)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_other_text_is_refused_in_a_few_lines(command, suffix, text):
    Path(f"m.{suffix}").write_bytes(text)
    done = command(f"inspect m.{suffix}")
    assert (done.exit_code, len(done.stderr) < 600) == (2, True)
    assert f"m.{suffix} is not an ONNX model in the " in done.stderr
