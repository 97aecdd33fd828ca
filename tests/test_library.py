"""The library as a server meets it, and its build."""

import ctypes
import gc
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphopt
from graphopt.cpu.targets import targets
from graphopt.errors import BuildError
from graphopt.gpu import nvrtc
from graphopt.io.runtime import CPU, CUDA, RuntimeFailure
from graphopt.library import generating, sources
from graphopt.library.toolchain import Compiler
from tests.devices import DEVICES, run_on
from tests.emulator import DeviceError, emulate
from tests.helpers import assert_same, draw, operators, parse, run
from tests.kernels.weighted import with_weights


def gate(activation="Tanh"):
    return parse(
        f"(float[N,64] a, float[N,64] b) => (float[N,64] y) {{ s = Add(a, b) y = {activation}(s) }}"
    )


def sabotage(path):
    """Make every function body give zeros, so that only kernels can be right."""
    model = onnx.load(path)
    for function in model.functions:
        for index, name in enumerate(function.output):
            function.node.append(onnx.helper.make_node("Sub", [name, name], [f"spoilt{index}"]))
            function.output[index] = f"spoilt{index}"
    onnx.save(model, path)


def test_one_file_runs_with_its_library_and_without(compiled):
    path, feeds = compiled(gate()), draw(gate())
    want = run(gate(), feeds)
    onnx.checker.check_model(path, full_check=True)
    assert_same(run(path, feeds), want, 0)
    sabotage(path)
    assert not run(path, feeds)[0].any()
    assert_same(graphopt.load(path, [CPU]).run(None, feeds), want)


def test_the_library_needs_nothing_of_nvidias_or_of_the_cxx_runtime(compiled):
    needs = subprocess.check_output(
        ["readelf", "-d", compiled(gate()).with_suffix(".so")], text=True
    )
    names = re.findall(r"NEEDED.*\[(?:lib)?(\w+)", needs)
    assert "c" in names
    assert set(names) <= {"c", "m", "dl", "pthread", "gcc_s", "ld"}


@pytest.mark.parametrize("device", DEVICES)
def test_shapes_that_cannot_be_right_are_an_error(device, compiled):
    with pytest.raises((RuntimeFailure, DeviceError), match="the shapes do not broadcast"):
        run_on(device, compiled(gate()), [draw(gate(), a=[3, 64], b=[2, 64])])


def test_load_warns_of_an_unusable_library_and_still_runs(compiled, tmp_path):
    other = shutil.copy(compiled(gate("Sigmoid")).with_suffix(".so"), tmp_path / "other.so")
    path, feeds = compiled(gate()), draw(gate())
    code = path.with_suffix(".so").read_bytes()
    for cause, spoil in {
        "cut off": lambda so: so.write_bytes(code[:-5000]),
        "does not load": lambda so: so.write_bytes(code[:18] + b"\x16" + code[19:]),  # for s390
        "stale": lambda so: shutil.copy(other, so),
        "missing": os.remove,
    }.items():
        spoil(path.with_suffix(".so"))
        with pytest.warns(UserWarning, match=cause):
            assert_same(graphopt.load(path, [CPU]).run(None, feeds), run(gate(), feeds))


def test_plain_onnxruntime_ignores_a_stale_library(compiled, tmp_path):
    other = shutil.copy(compiled(gate("Sigmoid")).with_suffix(".so"), tmp_path / "other.so")
    feeds = draw(gate())
    assert_same(run(compiled(gate()), feeds, other), run(gate(), feeds), 0)


def test_neither_runs_nor_errors_leak(compiled):
    model = parse(
        "(float[N,64] a, float[M,64] b) => (float[1,1] y) {s = Add(a, b) y = ReduceSum(s)}"
    )
    path, options = compiled(model, target="cpu"), ort.SessionOptions()
    options.enable_cpu_mem_arena, options.log_severity_level = False, 4  # an arena hides a leak
    session = graphopt.load(path, [CPU], options)
    good, bad = draw(model, N=300, M=300), draw(model, N=3, M=2)

    def allocated_after(runs):
        for _ in range(runs):
            session.run(None, good)
            with pytest.raises(Exception, match="do not broadcast"):
                session.run(None, bad)
        gc.collect()
        mallinfo = ctypes.CDLL(None).mallinfo
        mallinfo.restype = type(
            "Info", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_int * 10)]}
        )
        return mallinfo().n[7]  # the bytes in use

    runs = int(os.environ.get("GRAPHOPT_LEAK_RUNS", 10_000))
    before = allocated_after(1000)
    assert allocated_after(runs) - before < 16 * runs  # the smallest allocation takes 32 bytes


def test_optimising_again_does_not_disturb_a_loaded_library(compiled):
    options, feeds, sessions = ort.SessionOptions(), draw(gate()), {}
    for activation in ("Tanh", "Sigmoid", "Tanh"):
        path = compiled(gate(activation))
        sabotage(path)
        sessions[activation] = graphopt.load(path, [CPU], options)
    for activation, session in sessions.items():
        assert_same(session.run(None, feeds), run(gate(activation), feeds))


def test_models_of_one_architecture_share_session_options(tmp_path):
    options, models = ort.SessionOptions(), {}
    for seed in (0, 1):
        model = models[tmp_path / f"{seed}.onnx"] = gate()
        model.graph.initializer.append(onnx.numpy_helper.from_array(draw(model, seed)["b"], "b"))
        del model.graph.input[1]
    for path, model in models.items():
        graphopt.optimize(model, target="cpu", verify=False).save(path)
        sabotage(path)
        for _ in range(2):
            options.register_custom_ops_library(str(path.with_suffix(".so")))
    assert len({onnx.load(path).functions[0].domain for path in models}) == 1
    for path, model in models.items():
        for session in (ort.InferenceSession(path, options), graphopt.load(path, [CPU], options)):
            assert_same(session.run(None, draw(model)), run(model, draw(model)))


def test_optimising_again_changes_nothing(compiled):
    model = parse("""(float[N,64] a, float[64,64] w) => (float[N,64] y) {
        ["add1"] s = Add(a, a) ["act1"] t = Tanh(s) ["product"] p = MatMul(t, w)
        ["add2"] u = Add(p, p) ["act2"] y = Tanh(u) }""")
    path = compiled(model, target="cpu")
    first = [path.read_bytes(), path.with_suffix(".so").read_bytes()]
    assert len(onnx.load(path).functions) == 2  # the activation, and the product around it
    compiled(onnx.load(path), target="cpu")
    assert [path.read_bytes(), path.with_suffix(".so").read_bytes()] == first
    unfused = onnx.load(compiled(onnx.load(path), target="onnx"))
    assert (operators(unfused), unfused.opset_import) == (operators(model), model.opset_import)


@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)])
def test_repeated_and_concurrent_runs_give_the_same_bits(provider, compiled):
    model = parse("(float[N,64] a) => (float[1,1] y) { s = Sin(a) y = ReduceSum(s) }")
    path, feeds, results = compiled(model), draw(model, N=9001), set()
    for threads in (1, 3):
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        session = graphopt.load(path, [provider], options)
        with ThreadPoolExecutor(8) as pool:
            results |= set(
                pool.map(lambda _, s=session: s.run(None, feeds)[0].tobytes(), range(32))
            )
    assert len(results) == 1


@pytest.mark.gpu
def test_a_split_reduction_can_be_captured_in_a_cuda_graph(compiled):
    model = parse("(float[N,64] a) => (float[1,1] y) { s = Abs(a) y = ReduceMean(s) }")
    session = graphopt.load(compiled(model), [(CUDA, {"enable_cuda_graph": "1"})])
    a = ort.OrtValue.ortvalue_from_shape_and_type([9001, 64], np.float32, "cuda")
    y = ort.OrtValue.ortvalue_from_shape_and_type([1, 1], np.float32, "cuda")
    binding = session.io_binding()
    binding.bind_ortvalue_input("a", a)
    binding.bind_ortvalue_output("y", y)
    for seed in range(4):
        feeds = draw(model, seed, N=9001)
        a.update_inplace(feeds["a"])
        session.run_with_iobinding(binding)
        assert_same([y.numpy()], run(model, feeds), 1e-4)


def test_fusions_work_inside_loops_and_branches(compiled):
    model = parse("""(float[N,64] a, float[N,64] b, int64 n, bool f) => (float[?,?] y) {
        y = Loop(n, "", a) <body = l (int64 i, bool c, float[?,?] s) => (bool go, float[?,?] t) {
        go = Identity(c)
            t = If(f) <then_branch = p () => (float[?,?] u) { m = Add(s, b) u = Tanh(m) },
                       else_branch = q () => (float[?,?] v) { d = Sub(s, b) v = Abs(d) }> }> }""")
    path = compiled(model, target="cpu")
    onnx.checker.check_model(path, full_check=True)
    sabotage(path)
    for flag in (True, False):
        feeds = draw(model) | {"n": np.array(3), "f": np.array(flag)}
        assert_same(run_on("cpu", path, [feeds])[0], run(model, feeds))


def test_names_from_the_model_stay_text(compiled):
    model = gate()
    model.graph.node[0].name = 'a */ b \\\n#error "oops" ??/'
    model.graph.node[1].doc_string = "入力\\"
    path = compiled(model)
    folder = path.with_suffix(".kernels")
    (source,) = folder.glob("*[0-9a-f].cc")
    assert json.dumps(model.graph.node[0].name) in source.read_text()
    flags = ["-std=c++17", "-c", "-o", "text.o", *targets()[0].compiler_flags, "-Isupport"]
    Compiler.find().run([*flags, source], folder)


def test_a_second_build_generates_and_compiles_nothing(compiled, monkeypatch):
    first = compiled(gate()).with_suffix(".so").read_bytes()
    for owner, name in ((Compiler, "compile"), (nvrtc, "compile_cuda"), (sources, "cpu_source")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("it was not cached"))
    assert compiled(gate()).with_suffix(".so").read_bytes() == first


@pytest.mark.parametrize("unit_characters", [1, 1 << 30], ids=["apart", "together"])
def test_kernels_run_in_the_emulator_whatever_units_they_are_in(
    unit_characters, tmp_path, monkeypatch
):
    monkeypatch.setattr(generating, "_UNIT_CHARACTERS", unit_characters)
    model = parse("""(float[N,40] a, float[M] b) => (float[N,40] y, float[M] z) {
        n = Neg(a) y = Softmax(n) s = Abs(b) z = Tanh(s) }""")
    result, feeds = graphopt.optimize(model, fuse="always", arch="sm_80"), draw(model)
    result.save(tmp_path / "m.onnx")
    ((outputs, launches),) = emulate(tmp_path / "m.onnx", [feeds])
    assert_same(outputs, run(model, feeds))
    functions = [set(kernel["cuda"]["sm_80"]) for kernel in result.stats["kernels"]]
    assert [len(own.intersection(launches)) for own in functions] == [1, 1]


def test_aligned_rows_move_16_bytes_at_a_time(compiled):
    (source,) = compiled(gate()).with_suffix(".kernels").glob("*.cu")
    ptx = nvrtc.compile_cuda(source.read_text(), "gate", 90, sources.SUPPORT_FOLDERS).ptx.decode()
    tuned = next(entry for entry in ptx.split(".entry ") if entry.startswith("pointwise_0"))
    assert re.findall(r"\b(ld|st)\.global(?:\.nc)?\.(\w+)", tuned) == [("ld", "v4")] * 2 + [
        ("st", "v4")
    ]


def test_without_a_compiler_the_model_and_sources_are_still_written(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = graphopt.optimize(gate())
    assert set(result.save(tmp_path / "m.onnx")) == {"model", "kernels"}
    assert {".cc", ".cu"} <= {path.suffix for path in (tmp_path / "m.kernels").iterdir()}
    assert "install g++" in result.stats["warnings"][0]
    assert result.stats["verification"]["status"] == "passed"


def test_without_nvrtc_the_library_serves_the_cpu(monkeypatch):
    monkeypatch.setattr(nvrtc, "_library", lambda: None)
    stats = graphopt.optimize(gate()).stats
    assert "pip install" in stats["warnings"][0]
    assert (stats["cuda_architectures"], stats["verification"]["kernels_checked"]) == ([], 1)


def test_a_failing_compiler_is_reported(monkeypatch):
    monkeypatch.setenv("CXX", "g++ -include no-such-header.h")
    with pytest.raises(graphopt.BuildError, match=r"no-such-header\.h"):
        graphopt.optimize(gate(), target="cpu")


ON_A_SMALL_STACK = """
import threading, numpy, graphopt
session = graphopt.load("model.onnx", ["CPUExecutionProvider"])
feeds = dict(numpy.load("feeds.npz"))
threading.stack_size(64 << 10)
results = []
thread = threading.Thread(target=lambda: results.extend(session.run(None, feeds)))
thread.start(), thread.join()
numpy.savez("results.npz", *results)
"""


def test_a_thread_with_a_small_stack_can_serve(compiled):
    """Each kernel needs more memory of its own than the one before."""
    model = with_weights(
        """(float[1,1,S,512] x) => (float[1,1,S,512] y) {
        n = Softmax(x) p = MatMul(n, w) t = Transpose<perm = [0, 1, 3, 2]>(p) s = MatMul(p, t)
        a = Softmax(s) y = MatMul(a, x) }""",
        "bfloat16",
        w=(512, 512),
    )
    folder, feeds = compiled(model, target="cpu").parent, draw(model, S=60)
    np.savez(folder / "feeds.npz", **feeds)
    subprocess.run([sys.executable, "-c", ON_A_SMALL_STACK], cwd=folder, check=True)
    assert_same(list(np.load(folder / "results.npz").values()), run(model, feeds))


def test_a_fusion_is_cut_before_its_values_outgrow_the_stack(compiled, monkeypatch):
    monkeypatch.setenv("CXX", "g++")  # whose frames are the larger
    steps = (
        f"l{i} = Pad(x{i}, left) r{i} = Pad(x{i}, right) x{i + 1} = Add(l{i}, r{i})"
        for i in range(14)
    )
    model = parse(f"""(double[N,M] x0) => (double[?,?] x14)
        <int64[4] left = {{1, 0, 0, 1}}, int64[4] right = {{0, 1, 1, 0}}>
        {{ {" ".join(steps)} }}""")
    (result,) = run_on("cpu", compiled(model, target="cpu"), [draw(model)])
    assert_same(result, run(model, draw(model)))


@pytest.mark.parametrize("compiler", ["", "g++"], ids=["default", "g++"])
def test_a_large_frame_fails_the_build(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    source = tmp_path / "large.cc"
    source.write_text("void use(char*); void kernel() { char tile[32 << 10]; use(tile); }")
    with pytest.raises(BuildError, match="frame size"):
        Compiler.find().compile(source, tmp_path / "large.o")


def test_a_library_does_not_outlive_its_model(compiled):
    assert compiled(gate()).with_suffix(".so").exists()
    assert [path.name for path in compiled(gate(), target="onnx").parent.iterdir()] == [
        "model.onnx"
    ]
