import difflib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from graphopt import InputError
from graphopt.diff import comparison, snapshot
from tests.diff.models import insert_after, layers, node, outline
from tests.helpers import parse

FORMAT_1 = Path(__file__).with_name("format-1.snapshot")
FORMAT_2 = Path(__file__).with_name("format-2.snapshot")


def varied():
    """The model in the snapshots. None of them may ever change: users commit such files."""
    model = parse(
        """(float[batch,4] x, bool "use it", int64 n = {3}, seq(float[?]) list)
            => (float[batch,?] y, float[4] z, int64 length)
        <float[4,4] w = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
         float[4] b = {0.1, -0.0, 1e-30, 16777216}, double[2] d = {0.1, 1e300},
         int64[2] sizes = {1, 3}, bool[2] flags = {1, 0}, string[2] texts = {"a b", "c"}> {
            product = Gemm<alpha = 1.0, beta = 0.1, transB = 1>(x, w, b)
            gated = graphopt.k0123.ErfMul_4567(product, x)
            left, right = Split<axis = 1>(gated, sizes)
            clipped = Clip(right, "", left)
            y, "", extra = com.microsoft.Odd<mode = "a=b", words = ["p", "q"], scales = [0.5, 2.0],
                like = float[1] {1.5}>(clipped, d, flags, texts, half, brain, nan, nibbles)
            length = SequenceLength(list)
            z = Loop(n, "use it", b) <
                body = l (int64 i, bool go, float[4] s) => (bool on, float[4] t) {
                on = Identity(go)
                t = If(go) <then_branch = p () => (float[4] r) { r = Add(s, extra) },
                            else_branch = q () => (float[4] r) { r = Neg(s) }>
            }>
        }
        <domain: "graphopt.k0123", opset_import: ["": 18]>
        ErfMul_4567 (p, q) => (r) { e = Erf(p) r = Mul(e, q) }""",
        domains=', "com.microsoft": 1, "graphopt.k0123": 1',
    )
    for name, type, values in (
        ("half", onnx.TensorProto.FLOAT16, [0.1, np.inf]),
        ("brain", onnx.TensorProto.BFLOAT16, [0.1]),
        ("nan", onnx.TensorProto.FLOAT, [np.nan]),
        ("nibbles", onnx.TensorProto.INT4, [1, -2, 3, 4]),
    ):
        array = np.array(values).astype(helper.tensor_dtype_to_np_dtype(type))
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    helper.set_model_props(model, {"caf\u00e9": "two\nlines", "long": "x" * 200})
    return model


def text_of(model, folder):
    snapshot.write(outline(model), folder / "written.snapshot")
    return (folder / "written.snapshot").read_text()


def differences(path):
    return comparison.compare(comparison.load(path), outline(varied())).changes


@pytest.mark.parametrize("path", [FORMAT_1, FORMAT_2])
def test_a_snapshot_of_each_format_matches_its_model_and_is_copied_as_it_is(path, tmp_path):
    assert differences(path) == []
    snapshot.write(comparison.load(path), tmp_path / "copy")
    assert (tmp_path / "copy").read_text() == path.read_text()


def test_the_same_model_is_still_written_the_same(tmp_path):
    assert text_of(varied(), tmp_path) == FORMAT_2.read_text()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.rstrip("\n"),
        lambda text: "\n" + text.replace("\n", " \t\n\n"),
        lambda text: text.replace("\n", "\n# approved, caf\u00e9\n", 1),
        lambda text: "# A line of a licence\n" * 20 + text,
    ],
    ids=["CRLF", "BOM", "no final newline", "blanks", "comment", "licence"],
)
def test_it_works_as_an_editor_saves_it(saved, tmp_path):
    (tmp_path / "s").write_bytes(saved(FORMAT_1.read_text()).encode())
    assert differences(tmp_path / "s") == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("snapshot 1", "snapshot 3", "of format '3'.*upgrade graphopt"),
        ("end\n", "", "is cut off"),
        ("version ir", "<<<<<<< HEAD\nversion ir", "merge conflict at line 2"),
        ("version ir", "verzion ir", "damaged at line 2"),
        ("ai.onnx 18", "ai.onnx x", "damaged at line 3"),
        ("Erf gemm", "Erf nothing", "damaged at line"),
        ("Erf gemm", "Erf\x1b[2J gemm", "damaged at line"),
        ("@output loop @name=z", "@output loop @name=other", "no line for the output z"),
    ],
)
def test_a_bad_one_is_refused_with_its_cause(old, new, message, tmp_path):
    (tmp_path / "s").write_text(FORMAT_1.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        comparison.load(tmp_path / "s")


def test_losing_any_line_is_refused_or_shows_as_a_change(tmp_path):
    lines = FORMAT_2.read_text().splitlines(keepends=True)
    unnoticed = []
    for i, line in enumerate(lines):
        (tmp_path / "s").write_text("".join(lines[:i] + lines[i + 1 :]))
        try:
            unnoticed += [line] * (not differences(tmp_path / "s"))
        except InputError:
            continue
    assert unnoticed == []


def test_an_edit_changes_only_the_lines_beside_it(tmp_path):
    edited = layers(30)
    insert_after(edited, "2/mask", "Neg")
    node(edited, "20/erf").op_type = "Tanh"
    before, after = (text_of(model, tmp_path).splitlines() for model in (layers(30), edited))
    assert [line for line in difflib.ndiff(before, after) if line[0] == "+"] == [
        "+ neg~2 = Neg add~2",
        "+ elu = Elu neg~2 alpha=0.5",
        "+ tanh = Tanh div",
        "+ mul = Mul tanh matmul",
    ]
