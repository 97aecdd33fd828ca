"""--padding zero and --last-token, and the summary's advice on them."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphopt
from graphopt.cli import main
from tests.helpers import assert_same, operators, parse, run
from tests.padding.models import Transformer, feed
from tests.padding.test_skipping import planned

ENCODER, DECODER = Transformer("all", "repeated"), Transformer("logits", "causal", "endless")


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def test_padded_positions_become_zeros_and_are_skipped(tmp_path):
    original, optimised = tmp_path / "m.onnx", tmp_path / "m.opt.onnx"
    onnx.save(ENCODER.model, original)
    done = command("optimize", original, "--padding", "zero", "--target", "cpu", "--strict")
    assert done.exit_code == 0, done.output
    assert "skip the unread rows of [B, N]" in done.output and "Faster with" not in done.output
    feeds = feed(37)
    want = run(original, feeds)[0] * feeds["mask"][..., None].astype(np.float32)
    for library in (optimised.with_suffix(".so"), None):
        assert_same(run(optimised, feeds, library), [want], 1e-4)
    assert command("verify", original, optimised, "--padding", "zero").exit_code == 0
    assert command("verify", original, optimised).exit_code == 1


def test_the_last_token_alone_goes_through_the_last_layer():
    result = graphopt.optimize(DECODER.model, last_token="y", target="onnx", strict=True)
    assert result.model.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    assert result.model.graph.node[-1].op_type == "MatMul"
    feeds = feed(11)
    assert_same(run(result.model, feeds), [run(DECODER.model, feeds)[0][:, -1:]])
    assert not result.stats["suggestions"]


@pytest.mark.parametrize(
    ("case", "advice"),
    [
        (ENCODER, ["--padding zero"]),
        (DECODER, ["--last-token y"]),
        (Transformer("logits"), ["--padding zero"]),
        (Transformer("all", "causal alone"), []),
        (Transformer("mean"), []),
    ],
)
def test_an_option_is_suggested_where_it_would_save_work(case, advice, tmp_path):
    found = planned(case, tmp_path)["suggestions"]
    assert [f"{each['option']} {each['value']}" for each in found] == advice


@pytest.mark.parametrize(
    ("model", "options", "complaint"),
    [
        (ENCODER.model, {"last_token": "z"}, "the outputs are: y"),
        (Transformer("mean").model, {"last_token": "y"}, "has 2 axes"),
        (Transformer("mean").model, {"padding": "zero"}, r"starts with \[B, N\]"),
        (
            parse("(float[B,N] x) => (float[B,N] y) { y = Neg(x) }"),
            {"padding": "zero"},
            "found none",
        ),
        (ENCODER.model, {"padding": "drop"}, "keep, zero"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(model, options, complaint):
    with pytest.raises(graphopt.InputError, match=complaint):
        graphopt.optimize(model, **options)


def test_in_a_folder_each_applies_to_the_models_that_it_fits(tmp_path):
    (folder := tmp_path / "in").mkdir()
    onnx.save(ENCODER.model, folder / "encoder.onnx")
    onnx.save(parse("(float[B] x) => (float[B] z) { z = Neg(x) }"), folder / "other.onnx")
    graphopt.optimize(folder, padding="zero", last_token="y", target="onnx").save(tmp_path / "out")
    assert run(tmp_path / "out/encoder.onnx", feed(5))[0].shape[1] == 1
    assert operators(onnx.load(tmp_path / "out/other.onnx")) == {"Neg": 1}
