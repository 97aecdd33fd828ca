"""The user's inputs: their types, and the files and folders that hold them."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphopt
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.verify.inputs.feeds import checked
from tests.helpers import parse


def converted(type, feed):
    model = import_model(Source(parse(f"({type} x) => ({type} y) {{ y = Identity(x) }}")))
    return checked(model, {"x": feed})["x"]


@pytest.mark.parametrize(
    ("type", "feed", "name"),
    [
        ("float", np.float64([0.1, -np.inf]), "float32"),
        ("float16", np.float32([0.1, np.nan]), "float16"),
        ("float", [1, 2], "float32"),
        ("float", np.array([1.5, 2], ">f4"), "float32"),
        ("int64", np.int32([-1, 7]), "int64"),
        ("int32", np.int64([-1, 7]), "int32"),
        ("int64", np.float64([1, 0]), "int64"),
        ("int64", [True, False], "int64"),
        ("bool", np.int64([1, 0]), "bool"),
    ],
)
def test_a_number_that_converts_without_harm_is_taken(type, feed, name):
    array = converted(f"{type}[2]", feed)
    assert (array.dtype.name, array.dtype.isnative) == (name, True)
    np.testing.assert_allclose(array.astype(float), np.asarray(feed, float), rtol=1e-3)


@pytest.mark.parametrize(
    ("type", "feed", "cause"),
    [
        ("int32", [1, 2**31], "cannot hold its 2147483648"),
        ("uint64", [1, -1], "cannot hold its -1"),
        ("int64", [1, 0.5], "cannot hold its 0.5"),
        ("int64", [1, np.nan], "cannot hold its nan"),
        ("bool", [1, 2], "cannot hold its 2"),
        ("float16", [1, 1e6], "cannot hold its 1000000"),
        ("float", [1, 2**24 + 1], "cannot hold its 16777217"),
        ("float", ["1", "2"], "other than real numbers"),
        ("float", [[1], [1, 2]], "is not an array"),
        ("string", [1, 2], "other than text"),
        ("string", [b"\xff", b"a"], "can't decode"),
    ],
)
def test_a_conversion_that_would_do_harm_is_refused(type, feed, cause):
    with pytest.raises(graphopt.InputError, match=cause):
        converted(f"{type}[2]", feed)


def test_the_items_of_a_sequence_are_converted():
    assert [item.dtype for item in converted("seq(float[2])", np.ones((3, 2)))] == ["float32"] * 3


@pytest.mark.parametrize("words", [["é", "b"], ["é".encode(), b"b"]])
def test_strings_come_from_an_npz_file(compare, words):
    text = """(string[N] s) => (float[N] y) {
        y = ai.onnx.ml.LabelEncoder<keys_strings = ["é"], values_floats = [%s]>(s) }"""
    a, b = (parse(text % value, domains=', "ai.onnx.ml": 2') for value in (1.0, 2.0))
    np.savez("feeds.npz", s=words)
    assert "'y'[0] is 2.0, not 1.0" in compare(a, b, 1, "--inputs feeds.npz")["detail"]


def test_bfloat16_comes_back_from_an_npz_file(tmp_path):
    array = converted("bfloat16[2]", [1.5, -3])
    np.savez(tmp_path / "feeds.npz", x=array)
    assert converted("bfloat16[2]", np.load(tmp_path / "feeds.npz")["x"]).tolist() == [1.5, -3]


RELU, ABS = (
    f"(float[N] x, float[N] k) => (float[N] y) {{ a = {kind}(x) y = Mul(a, k) }}"
    for kind in ("Relu", "Abs")
)


def write_protos(folder, *arrays, names=("", "")):
    Path(folder).mkdir(parents=True)
    for number, (array, name) in enumerate(zip(arrays, names, strict=False)):
        onnx.save_tensor(
            numpy_helper.from_array(np.float32(array), name), f"{folder}/input_{number}.pb"
        )


@pytest.mark.parametrize(
    "words", ["--inputs in/a.npz --inputs in/b.npz --inputs in/c.npz", "--inputs in"]
)
def test_every_file_is_used_and_the_one_that_fails_is_named(compare, words):
    Path("in").mkdir()
    for name, x in (("a", 1), ("b", -1), ("c", 2)):
        np.savez(f"in/{name}.npz", x=[x], k=[1])
    Path("in/README").write_text("not feeds")
    Path("in/._a.npz").write_text("left by macOS")
    found = compare(RELU, ABS, 1, words)
    assert "on in/b.npz, 'y'[0] is 1.0, not 0.0" in found["detail"]
    assert found["input_sets"] == ["in/a.npz", "in/b.npz", "in/c.npz"]


def test_test_data_sets_go_by_number_or_by_name(compare):
    write_protos("data/test_data_set_0", [2], [-1])
    write_protos("data/test_data_set_1", [-1], [2], names=("k", "x"))
    assert len(compare(RELU, ABS, 0, "--inputs data")["input_sets"]) == 2
    write_protos("data/test_data_set_2", [-1], [2])
    assert "test_data_set_2" in compare(RELU, ABS, 1, "--inputs data")["detail"]
    compare(RELU, ABS, 0, "--inputs data/test_data_set_1")


def test_a_test_data_set_may_hold_a_sequence(compare):
    text = "(seq(float[N]) s) => (float[M] y) { c = ConcatFromSequence<axis = 0>(s) y = %s(c) }"
    Path("set").mkdir()
    items = numpy_helper.from_list([np.float32([1, 2]), np.float32([-3])])
    Path("set/input_0.pb").write_bytes(items.SerializeToString())
    assert "'y'[2] is 3.0" in compare(text % "Relu", text % "Abs", 1, "--inputs set")["detail"]


def test_a_folder_that_is_no_use_is_refused_with_its_cause(cli, save):
    save(RELU)
    Path("empty").mkdir()
    write_protos("short", [1])
    write_protos("damaged", [1], [1])
    Path("damaged/input_1.pb").write_bytes(b"\xff\xff")
    write_protos("long", [1], [1], [1], names=("", "", ""))
    for folder, cause in (
        ("empty", "empty has no .npz file"),
        ("short", "short: the feeds lack the input 'k'"),
        ("damaged", "input_1.pb is not a value as onnx writes one"),
        ("long", "input_2.pb is one too many"),
    ):
        assert cause in cli(f"optimize m.onnx --target onnx --inputs {folder}", 2).stderr


def test_python_takes_several_sets_and_the_reproducer_has_the_one_that_fails(wrong_rule):
    wrong_rule("Abs")
    sets = [{"x": [1], "k": [1]}, {"x": [-5], "k": [1]}]
    with pytest.raises(graphopt.VerificationError, match=r"on inputs\[1\]") as caught:
        graphopt.optimize(parse(ABS), target="onnx", inputs=sets)
    assert caught.value.reproducer.feeds["x0"] == [-5]
