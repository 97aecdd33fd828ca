"""A user's own files are not replaced by what graphopt writes beside its main output."""

import os
import shutil
from pathlib import Path

import pytest

from tests.explain.models import chain


@pytest.mark.parametrize(
    "words", ["diff pipe m.onnx --update", "optimize m.onnx --target onnx --report pipe"]
)
def test_a_special_file_is_not_replaced(cli, save, words):
    save(chain("Sin"))
    os.mkfifo("pipe")
    cli(words, 2)
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("name", ["feeds.npz", "m.opt.so", "m.opt.onnx.data"])
def test_the_report_cannot_be_another_file_of_the_run(cli, save, name):
    save(chain("Sin"))
    said = cli(f"optimize m.onnx --inputs feeds.npz --report {name}", 2).stderr
    assert "cannot be anything else" in said


def test_only_a_library_that_graphopt_wrote_is_replaced(cli, save):
    save(chain("Abs", "Softsign", "MatMul"))
    command, library = "optimize m.onnx --target cpu --no-verify", Path("m.opt.so")
    library.write_text("the user's own")
    assert "m.opt.so is in the way" in cli(command, 2).stderr
    assert library.read_text() == "the user's own"
    library.unlink()
    cli(command)
    shutil.rmtree("m.opt.kernels")
    cli(command)
