"""A folder of models, as an exporter writes one."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphopt
from graphopt.ir.text import declared
from tests.explain.conftest import cli, wrong_rule
from tests.helpers import assert_same, draw, run
from tests.test_files import weighty
from tests.test_interruptions import contents, names
from tests.test_library import gate, sabotage

__all__ = ["cli", "wrong_rule"]

MODELS = {"encoder.onnx": gate(), "decoder.onnx": gate("Sigmoid"), "onnx/deep/twin.onnx": gate()}
OTHERS = {"config.json": b"{}", "tokenizer/vocab.txt": b"a\nb\n", ".gitattributes": b"*.onnx lfs"}
PLAIN = "optimize export -o out --target onnx"


@pytest.fixture(autouse=True)
def export(tmp_path):
    folder = tmp_path / "export"
    files = {name: model.SerializeToString() for name, model in MODELS.items()}
    for name, data in (files | OTHERS | {".git/HEAD": b"main"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    onnx.save(
        weighty(), folder / "onnx/head.onnx", save_as_external_data=True, location="head_data"
    )
    (folder / "config.json").symlink_to((folder / "config.json").rename(tmp_path / "blob"))
    return folder


def test_one_library_serves_every_model_and_the_rest_is_copied(cli):
    said = cli("optimize export --target cpu --skip fuse-products").stdout
    out = Path("export.opt")
    written = {path.as_posix() for path in contents(out) if path.parts[0] != "graphopt.kernels"}
    ours = {"graphopt.so", "graphopt.json", "onnx/head.onnx", "onnx/head.onnx.data"}
    assert written == {*MODELS, *OTHERS, *ours}
    assert {name: (out / name).read_bytes() for name in OTHERS} == OTHERS
    assert not (out / "config.json").is_symlink()
    assert "2 kernels for" in said and "onnx/deep/twin.onnx" in said
    assert said.count("To serve it") == 1
    assert (
        "export.opt/graphopt.so" in cli("verify export/encoder.onnx export.opt/encoder.onnx").stdout
    )
    options = ort.SessionOptions()
    options.register_custom_ops_library(str(out.absolute() / "graphopt.so"))
    for name, model in MODELS.items():
        sabotage(out / name)
        for session in (ort.InferenceSession(out / name, options), graphopt.load(out / name)):
            assert_same(session.run(None, draw(model)), run(model, draw(model)))
    feeds = draw(weighty())
    assert_same(graphopt.load(out / "onnx/head.onnx").run(None, feeds), run(weighty(), feeds), 0)


def test_an_optimised_folder_or_one_of_its_models_can_be_optimised_again(export, tmp_path):
    options = {"target": "cpu", "skip": "fuse-products", "verify": False}
    graphopt.optimize(export, **options).save(tmp_path / "once")
    graphopt.optimize(tmp_path / "once", **options).save(tmp_path / "twice")
    assert contents(tmp_path / "once") == contents(tmp_path / "twice")
    alone = tmp_path / "alone" / "m.onnx"
    graphopt.optimize(tmp_path / "once/onnx/deep/twin.onnx", **options).save(alone)
    sabotage(alone)
    assert_same(graphopt.load(alone).run(None, draw(gate())), run(gate(), draw(gate())))


def test_options_go_to_the_models_that_have_what_they_name(cli):
    Path("feeds/onnx").mkdir(parents=True)
    np.savez("feeds/onnx/head.npz", x=np.zeros((2, 64), "f"))
    words = "--input-shape x:2,64 --inputs feeds --dump-dir dumps --report r.html --json"
    stats = json.loads(cli(f"{PLAIN} {words}").stdout)
    assert declared(onnx.load("out/onnx/head.onnx").graph.input[0].type) == "float32[2, 64]"
    assert onnx.load("out/encoder.onnx").graph.input == gate().graph.input
    assert stats["nodes"]["before"] == sum(m["nodes"]["before"] for m in stats["models"].values())
    assert stats["files"] == {"folder": "out", "report": "r.*.html", "dumps": "dumps"}
    assert Path("r.onnx.deep.twin.html").exists() and Path("dumps/decoder/000-import.ir").exists()
    np.savez("feeds/onnx/head.npz", x=np.zeros((2, 3), "f"))
    assert "head.npz: the feed 'x' is float32[2, 3]" in cli(f"{PLAIN} --inputs feeds", 2).stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("export -o export", "must lie apart"),
        ("export -o export/onnx/out", "must lie apart"),
        ("export/onnx -o export", "must lie apart"),
        ("export -o blob", "not a folder"),
        ("export/tokenizer", "has no .onnx file"),
        ("export --dim M=1", "no model in export has the dim 'M'"),
        ("export --inputs export/tokenizer", "inputs for none of the models"),
        ("export -o out --report out/r.html", "replaced whole"),
        ("export/encoder.onnx -o export", "cannot be the output"),
    ],
)
def test_bad_requests_change_nothing(cli, tmp_path, words, cause):
    before = contents(tmp_path)
    assert cause in cli(f"optimize {words}", 2).stderr
    assert contents(tmp_path) == before


def test_an_earlier_output_is_replaced_unless_a_file_was_added_to_it(cli, export):
    cli(PLAIN)
    (export / "decoder.onnx").unlink()
    cli(PLAIN)
    assert not Path("out/decoder.onnx").exists()
    Path("out/onnx/notes.txt").write_text("mine")
    assert "out/onnx/notes.txt is in the way" in cli(PLAIN, 2).stderr
    assert Path("out/onnx/notes.txt").read_text() == "mine"


def test_trouble_with_one_model_names_it_and_leaves_the_earlier_output(
    cli, export, tmp_path, wrong_rule, monkeypatch
):
    cli(PLAIN)
    earlier = contents(tmp_path / "out")

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", full_disk)
        assert "No space left" in cli(f"{PLAIN} --dim N=2", 2).stderr
    wrong_rule("Sigmoid")
    failed = cli(f"{PLAIN} --json", 1)
    assert json.loads(failed.stdout)["model"] == "decoder.onnx"
    assert "export/decoder.onnx" in failed.stderr and "the pass algebra" in failed.stderr
    (export / "onnx/head_data").write_bytes(b"")
    assert "export/onnx/head.onnx" in cli(PLAIN, 2).stderr
    assert contents(tmp_path / "out") == earlier
    assert names(tmp_path) == ["blob", "export", "out", "out.repro"]
