"""Which kernels a session gets, however it is made, and how a user can tell."""

import os
import subprocess
import sys

import onnx
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession

import graphopt
from graphopt.serving.header import has_fixed_shape, read_header
from tests.fuzz.batches import runnable_targets
from tests.helpers import assert_same, draw, parse, run
from tests.kernels.test_products import linear
from tests.test_deployment import PIP, ROOT

pytestmark = pytest.mark.every_target
PLAINLY = """import onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library("out/graphopt.so")
for _ in range(2):
    session = onnxruntime.InferenceSession("out/m.onnx", options, ["CPUExecutionProvider"])
import graphopt
use = graphopt.kernels_in_use(session)
print(use.plan, use.left_out)"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds `in/m.onnx` and its optimised folder, `out`."""
    folder = tmp_path_factory.mktemp("serving")
    (folder / "in").mkdir()
    onnx.save(linear(64, 64), folder / "in" / "m.onnx")
    graphopt.optimize(folder / "in", target="cpu", verify=False).save(folder / "out")
    return folder


def python(code, folder, *prefix, path=(), **environment):
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [*path, ROOT]))
    command = [*prefix, sys.executable, "-c", code]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


def plan_of(session):
    return (use := graphopt.kernels_in_use(session)) and use.plan


def test_enable_reaches_a_class_that_was_imported_before_and_ends_with_its_block(folder):
    path, feeds = folder / "out" / "m.onnx", draw(linear(64, 64), N=3)
    with graphopt.enable():
        with graphopt.enable():
            pass
        session = InferenceSession(path, providers=ort.get_available_providers())
    use = graphopt.kernels_in_use(session)
    assert (use.plan, use.instruction_set, use.left_out) == ("cpu", runnable_targets()[-1].name, 0)
    assert_same(session.run(None, feeds), run(linear(64, 64), feeds))
    assert plan_of(InferenceSession(path)) is None


def test_enable_swaps_an_original_for_its_result_and_nothing_else(folder, tmp_path):
    original, retrained = (folder / "in" / "m.onnx").read_bytes(), linear(64, 64)
    weight = retrained.graph.initializer[0]
    weight.raw_data = weight.raw_data[4:] + weight.raw_data[:4]
    onnx.save(retrained, tmp_path / "m.onnx")
    (tmp_path / "copy.bin").write_bytes(original)
    with graphopt.enable(folder / "out"):
        models = (original, str(tmp_path / "copy.bin"), tmp_path / "m.onnx")
        assert [plan_of(InferenceSession(each)) for each in models] == ["cpu", "cpu", None]
        with pytest.raises(Exception, match="NO_SUCHFILE"):
            InferenceSession(tmp_path / "missing.onnx")
        with pytest.warns(UserWarning, match="opened from bytes"):
            InferenceSession((folder / "out" / "m.onnx").read_bytes())
    with pytest.raises(graphopt.InputError, match="makes of a folder"):
        graphopt.enable(folder / "in")


def test_a_model_with_its_weights_outside_is_never_swapped(tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(linear(64, 64), tmp_path / "in" / "m.onnx", save_as_external_data=True)
    graphopt.optimize(tmp_path / "in", target="cpu", verify=False).save(tmp_path / "out")
    with graphopt.enable(tmp_path / "out"):
        assert plan_of(InferenceSession(tmp_path / "in" / "m.onnx")) is None


def test_serving_needs_only_what_onnxruntime_does(folder):
    code = """import sys
sys.modules.update(dict.fromkeys(
    "click cpuinfo filelock ml_dtypes onnx platformdirs psutil rich ziglang".split()))
import graphopt, onnxruntime
graphopt.enable("out")
for session in graphopt.load("out/m.onnx"), onnxruntime.InferenceSession("in/m.onnx"):
    print(graphopt.kernels_in_use(session).plan)"""
    assert python(code, folder)[0].split() == ["cpu", "cpu"]


def test_the_environment_overrules_the_guess_and_the_config_overrules_that(folder):
    assert python(PLAINLY, folder) == ("cpu 0", "")
    assert python(PLAINLY, folder, GRAPHOPT_CPU_ONLY="0") == ("shared 1", "")
    entry = 'options.add_session_config_entry("graphopt.cpu_only", "1")\noptions.register'
    told = PLAINLY.replace("options.register", entry)
    assert python(told, folder, GRAPHOPT_CPU_ONLY="0") == ("cpu 0", "")


@pytest.mark.skipif(not os.access("/usr/bin/qemu-x86_64", os.X_OK), reason="needs qemu-user")
def test_kernels_that_are_left_out_are_reported_once(folder):
    said, log = python(PLAINLY, folder, "qemu-x86_64", "-cpu", "SandyBridge")
    assert (said, log.count("graphopt: some products are left to onnxruntime")) == ("cpu 1", 1)


@pytest.mark.index
def test_a_build_that_lists_another_provider_gets_the_cpus_kernels(folder, tmp_path):
    options = ["--no-deps", "--no-compile", "--target", tmp_path]
    subprocess.run([*PIP, "install", *options, "onnxruntime-openvino"], check=True)
    code = f"{PLAINLY}\nprint(onnxruntime.get_available_providers()[0])"
    assert python(code, folder, path=[tmp_path])[0] == "cpu 0\nOpenVINOExecutionProvider"


@pytest.mark.parametrize(
    ("shape", "is_fixed"),
    [("[2,300]", True), ("", True), ("[2,N]", False), ("[0]", False), ("[]", False)],
)
def test_the_header_says_whether_a_shape_is_fixed(shape, is_fixed):
    model = parse(f"(float{shape} x) => (float{shape} y) {{ y = Relu(x) }}")
    assert list(map(has_fixed_shape, read_header(model.SerializeToString()).inputs)) == [is_fixed]
