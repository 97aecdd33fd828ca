"""Models in and out: what is kept, where weights go, and what is refused."""

import os
import resource
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.printer import to_text

import graphopt
from graphopt.io import writing
from graphopt.ir.tensor import FileRange
from tests.helpers import assert_same, draw, operators, parse, run, simplify
from tests.test_bad_models import with_sparse


def weighty():
    model = parse("(float[N,64] x) => (float[N,64] y) { t = MatMul(x, a) y = MatMul(t, b) }")
    for seed, name in enumerate("ab"):
        weight = np.random.default_rng(seed).standard_normal((64, 64), np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    return model


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "in" / "model.onnx"
    path.parent.mkdir()
    onnx.save(weighty(), path, save_as_external_data=True, location="weights.bin")
    return path


def saved(source, target):
    graphopt.optimize(source, target="onnx").save(target)
    onnx.checker.check_model(target, full_check=True)
    feeds = draw(weighty())
    assert_same(run(target, feeds), run(weighty(), feeds), 0)
    return sorted(path.name for path in target.parent.iterdir())


def test_the_interface_and_metadata_are_kept():
    model = parse("""(float["batch size",3] "a.b", int64[2] unused)
    => (float["batch size",3] "out/0") {
        ["the node"] "out/0" = Relu("a.b") }""")
    model.doc_string, model.producer_name, model.graph.doc_string = "about", "someone", "graph"
    helper.set_model_props(model, {"labels": "cat,dog"})
    result = simplify(model)
    del result.metadata_props[1:]  # graphopt's format version
    assert to_text(result.graph) == to_text(model.graph)
    assert (result.opset_import, result.graph.doc_string) == (model.opset_import, "graph")
    assert (result.doc_string, result.producer_name) == ("about", "someone")
    assert result.metadata_props == model.metadata_props


def test_outputs_that_are_inputs_constants_or_each_other_keep_their_names():
    model = parse("""(float[N] x) => (float[N] x, float[N] copy, float[2] k, float[2] k2,
    float[N] a, float[N] b)
        <float[2] k = {3, 4}> { copy = Identity(x) k2 = Abs(k) a = Relu(x) b = Relu(x) }""")
    result = simplify(model)
    assert result.graph.output == model.graph.output
    assert operators(result)["Relu"] == 1


def test_embedded_weights_stay_embedded(tmp_path):
    onnx.save(weighty(), tmp_path / "in.onnx")
    assert saved(tmp_path / "in.onnx", tmp_path / "out" / "m.onnx") == ["m.onnx"]


def test_external_weights_stay_external(external, tmp_path):
    assert saved(external, tmp_path / "out" / "m.onnx") == ["m.onnx", "m.onnx.data"]


def test_weights_go_outside_a_file_that_protobuf_could_not_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_PROTOBUF_LIMIT", 20_000)
    assert saved(weighty(), tmp_path / "m.onnx") == ["m.onnx", "m.onnx.data"]


def test_weights_are_not_read_until_they_are_written(external, monkeypatch):
    read, counts = FileRange.read, []
    monkeypatch.setattr(FileRange, "read", lambda *args: counts.append(args[2]) or read(*args))
    graphopt.optimize(external, target="onnx", verify=False)
    assert sum(counts) <= 512  # a sample of each, to see that they differ


def test_files_may_be_links_into_a_model_cache(external, tmp_path):
    snapshot = tmp_path / "snapshot é"
    snapshot.mkdir()
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to(external.with_name(name))
    assert saved(snapshot / "model.onnx", tmp_path / "out" / "m.onnx") == ["m.onnx", "m.onnx.data"]


def test_ir_3_weights_are_constants_and_leave_the_inputs():
    model = parse(
        "(float[2] x, float[2] w = {1, 2}) => (float[2] y) { k = Neg(w) y = Add(x, k) }", 8, 3
    )
    result = simplify(model)
    assert [info.name for info in result.graph.input] == ["x"]
    assert operators(result) == {"Add": 1}


def test_an_initializer_that_is_an_input_is_only_a_default():
    model = parse("(float[2] x, float[2] w = {1, 1}) => (float[2] y) { k = Neg(w) y = Mul(x, k) }")
    feeds = draw(model)
    assert operators(simplify(model, feeds, feeds | {"w": np.float32([5, 7])})) == {
        "Neg": 1,
        "Mul": 1,
    }


def test_local_functions_are_inlined_with_each_calls_attributes():
    model = parse(
        """(float[N] x) => (float[N] a, float[N] b) {
            a = local.Outer<slope = 0.5>(x)
            b = local.Outer(x) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Outer <slope: float = 0.25> (v) => (r) { r = local.Inner<gain: float = @slope>(v) }
        <domain: "local", opset_import: ["": 18]>
        Inner <gain> (v) => (r) {
            k = Constant<value_float: float = @gain>()
            t = LeakyRelu<alpha: float = @gain>(v)
            r = Add(t, k) }""",
        domains=', "local": 1',
    )
    result = graphopt.optimize(model, target="onnx", verify=False).model
    x = np.float32([-4, 2])
    assert_same(run(result, {"x": x}), [np.float32([-1.5, 2.5]), np.float32([-0.75, 2.25])])
    assert not result.functions


def test_operators_of_other_domains_are_carried_through_and_never_merged():
    model = parse(
        """(float[N] x) => (float[N] y) <float[N] a> {
            a = com.microsoft.QuickGelu<alpha = 2.0>(x)
            b = com.microsoft.QuickGelu<alpha = 2.0>(x)
            y = Add(a, b) }""",
        domains=', "com.microsoft": 1',
    )
    assert to_text(simplify(model).graph) == to_text(model.graph)


def test_an_opset_newer_than_any_known_is_left_alone():
    model = parse("(float[2] x) => (float[2] y) { t = Neg(x) y = Neg(t) }", opset=999)
    assert to_text(graphopt.optimize(model, verify=False).model.graph) == to_text(model.graph)


def test_a_newer_opset_may_give_an_operator_another_form():
    model = parse("(float[2] x) => (float[2] y) { k = Constant<novel = 1>() y = Neg(x, k) }", 999)
    assert to_text(graphopt.optimize(model, verify=False).model.graph) == to_text(model.graph)


@pytest.mark.parametrize("opset", range(7, 27))
def test_unsorted_nodes_with_missing_and_repeated_names_in_every_opset(opset):
    model = parse(
        """(float[N,3] x) => (float[N,3] y) { ["n"] y = Add(b, c) ["n"] b = Relu(a)
        c = Relu(x) a = Identity(x) }""",
        opset,
        ir=helper.find_min_ir_version_for([helper.make_opsetid("", opset)]),
    )
    result, feeds = graphopt.optimize(model, target="onnx", verify=False).model, draw(model)
    onnx.checker.check_model(result, full_check=True)
    assert_same(run(result, feeds), [2 * np.maximum(feeds["x"], 0)])


@pytest.mark.parametrize("code", sorted(helper.get_all_tensor_dtypes()))
def test_a_weight_of_any_type_is_carried_through(code):
    model = parse("() => (float[5] y) { y = elsewhere.Use(w) }", domains=', "elsewhere": 1')
    items = np.array(["1"] * 5 if code == onnx.TensorProto.STRING else [1] * 5)
    weight = numpy_helper.from_array(items.astype(helper.tensor_dtype_to_np_dtype(code)), "w")
    model.graph.initializer.append(weight)
    assert list(graphopt.optimize(model, verify=False).model.graph.initializer) == [weight]


def test_a_large_sparse_weight_stays_sparse():
    model = with_sparse([10**6], [7, 999_999], [5, 6])
    assert simplify(model, {"i": np.int64([7, 8])}).ByteSize() < 1000


def test_more_files_of_weights_than_may_usually_be_open(tmp_path):
    model = parse("() => (float[2] y) { y = Sum(w0) }")
    for index in range(400):
        model.graph.initializer.append(numpy_helper.from_array(np.float32([index, 1]), f"w{index}"))
        model.graph.node[0].input.append(f"w{index}")
    apart = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **apart)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        result = graphopt.optimize(tmp_path / "m.onnx", target="onnx", verify=False).model
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert run(result, {})[0].tolist() == [sum(range(400)), 401]


def test_strings_sparse_and_4_bit_tensors_survive():
    model = parse(
        """(int64[2] i) => (string[2] words, float[2] sparse, float[4] wide)
        <string[3] table = {"a", "é", "c"}, float scale = {0.5}> {
            words = Gather(table, i)  sparse = Gather(s, i)  wide = DequantizeLinear(q, scale) }""",
        opset=21,
    )
    values, places = (
        numpy_helper.from_array(np.float32([5]), "s"),
        numpy_helper.from_array(np.int64([1])),
    )
    model.graph.initializer.append(
        helper.make_tensor("q", onnx.TensorProto.INT4, [4], [-8, 7, 1, 0])
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3]))
    assert operators(simplify(model, {"i": np.int64([1, 2])})) == operators(model)


def _with_location(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def _linked_elsewhere(path):
    weights = path.with_name("weights.bin")
    weights.symlink_to(weights.rename(path.parent.with_name("elsewhere.bin")))


def _replaced_by(text):
    return lambda path: path.write_bytes(parse(text).SerializeToString())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "cut off"),
        (lambda path: path.write_text("<html>404</html>"), "not an ONNX model"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.write_bytes(b"\x14\0\0\0ORTM\0"), "onnxruntime's own format"),
        (lambda path: path.with_name("weights.bin").unlink(), "weights.bin.* is missing"),
        (lambda path: path.with_name("weights.bin").write_bytes(b"1234"), "has 4 bytes"),
        (lambda path: _with_location(path, "../weights.bin"), "outside the model's folder"),
        (_linked_elsewhere, "outside the model's folder"),
        (_replaced_by("(float x) => (float y) { t = Add(x, y) y = Neg(t) }"), "cycle"),
        (_replaced_by("(float x) => (float y) { y = Add(x, z) }"), "'z'.* is not defined"),
        (_replaced_by("(float x) => (float y) { y = Add(x) }"), "cannot take 1 inputs"),
        (_replaced_by("(float x) => (float y) { y = Cast<to = 1.0>(x) }"), "not of the type INT"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b"MatMul", b"MatMu\xff")),
            "UTF-8",
        ),
        (_replaced_by("(float x) => (float y) { y = Cast(x) }"), "lacks the attribute 'to'"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(external, spoil, cause):
    spoil(external)
    with pytest.raises(graphopt.InputError, match=cause):
        graphopt.optimize(external)


def test_the_original_is_never_overwritten(external):
    _with_location(external, "out.onnx.data")
    shutil.copy(external.with_name("weights.bin"), external.with_name("out.onnx.data"))
    result = graphopt.optimize(external, target="onnx")
    for target in (external, external.with_name("out.onnx")):
        with pytest.raises(graphopt.InputError, match="would overwrite the original"):
            result.save(target)


def test_an_output_that_is_not_a_plain_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    result = graphopt.optimize(weighty(), target="onnx", verify=False)
    for target in (tmp_path / "pipe", tmp_path, ""):
        with pytest.raises(graphopt.InputError, match="cannot be the output"):
            result.save(target)


def test_a_failed_write_leaves_the_earlier_output(external, tmp_path):
    target = tmp_path / "out" / "m.onnx"
    names = saved(external, target)
    before = target.read_bytes()
    result = graphopt.optimize(external, target="onnx", verify=False)
    external.with_name("weights.bin").write_bytes(b"")
    with pytest.raises(graphopt.InputError, match="became shorter"):
        result.save(target)
    assert target.read_bytes() == before
    assert sorted(path.name for path in target.parent.iterdir()) == names
