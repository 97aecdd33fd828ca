"""The commands where nobody reads their output, or where it can only be ASCII."""

import os
import subprocess
import sys

import onnx
import pytest

from tests.helpers import assert_same, draw, run
from tests.test_files import weighty

ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


def graphopt(words, folder, **options):
    command = [sys.executable, "-m", "graphopt", *words.split()]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(command, cwd=folder, **options)


@pytest.mark.parametrize(
    ("words", "stream"),
    [
        ("diff m.onnx m.onnx", "stdout"),
        ("diff m.onnx m.onnx --json", "stdout"),
        ("verify m.onnx m.onnx", "stdout"),
        ("--help", "stdout"),
        ("diff m.onnx missing.onnx", "stderr"),
    ],
)
def test_a_closed_pipe_ends_a_command_quietly_and_as_a_signal_would(tmp_path, words, stream):
    onnx.save(weighty(), tmp_path / "m.onnx")
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "w") as pipe:
        done = graphopt(words, tmp_path, **{stream: pipe})
    assert (done.returncode, done.stdout or done.stderr or b"") == (141, b"")


def test_names_beyond_ascii_in_a_locale_without_them(tmp_path):
    model = weighty()
    model.graph.input[0].name = model.graph.node[0].input[0] = "entrée"
    model.graph.node[0].name = "层"
    feeds, original = draw(model), model.SerializeToString()
    onnx.save(model, tmp_path / "été.onnx", save_as_external_data=True, location="poids é.bin")
    for words in (
        "optimize été.onnx --target onnx --report é.html --dump-dir é",
        "inspect été.opt.onnx",
        "inspect é --ir",
        "verify été.onnx été.opt.onnx",
        "diff été.onnx été.opt.onnx",
    ):
        done = graphopt(words, tmp_path, env=os.environ | ASCII)
        assert (done.returncode, done.stderr) == (0, b""), words
    assert_same(run(tmp_path / "été.opt.onnx", feeds), run(original, feeds))
