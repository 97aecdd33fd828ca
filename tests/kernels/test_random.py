"""Random operators inside kernels. No bound here is crossed by chance once in a billion runs."""

import itertools
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.cpu.targets import targets
from graphopt.fusion.kernel import cut_out
from graphopt.io.fused import import_with_calls
from graphopt.io.lowering import lower
from graphopt.io.reading import Source
from graphopt.io.runtime import CUDA, Session
from graphopt.ir.model import Device
from graphopt.ir.operators import is_pure
from graphopt.library import sources
from graphopt.verify.judging.reference import Criteria
from graphopt.verify.pair import verify_files
from graphopt.verify.running.pinning import philox, pinned
from tests import emulator
from tests.devices import DEVICES, run_on
from tests.helpers import assert_same, operators, parse, run

ROWS, COLUMNS = 131, 257
FEEDS = {"x": np.full((ROWS, COLUMNS), 0.25, np.float32)}
SIGMAS = 7
# One kernel, in which `u` is also read transposed, and in another launch.
EVERY_KIND = """(float[N,M] x) => (float[N,M] u, float[N,M] v, float[N,M] n, float[N,M] b,
                   float[N,M] d, bool[N,M] kept, float[M,N] turned, float[N,M] sum)
    <float ratio = {0.25}, bool training = {1}> {
    u = RandomUniformLike(x)
    v = RandomUniformLike<low = -1.0, high = 3.0>(u)
    n = RandomNormalLike<mean = 2.0, scale = 3.0>(v)
    b = Bernoulli(x)
    d, kept = Dropout(x, ratio, training)
    turned = Transpose(u)
    sum = Sum(n, b, d) }"""
# The key, the counter's halves and the result, of the known answers that Philox's authors give.
PUBLISHED = [
    (0, 0, 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    (2**64 - 1, 2**64 - 1, 2**64 - 1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        0x299F31D0A4093822,
        0x85A308D3243F6A88,
        0x0370734413198A2E,
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]
NOISY = "(float[N,M] x) => (float[N,M] y) { r = RandomNormalLike%s(x) y = Add(r, x) }"


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    path = tmp_path_factory.mktemp("random") / "model.onnx"
    graphopt.optimize(parse(EVERY_KIND), fuse="always", verify=False, arch="sm_80").save(path)
    assert len(onnx.load(path).graph.node) == 1
    return path


def assert_uniform(numbers):
    count = numbers.size
    assert abs(numbers.mean() - 1 / 2) < SIGMAS * math.sqrt(1 / 12 / count)
    assert abs(numbers.var() - 1 / 12) < SIGMAS * math.sqrt(1 / 180 / count)
    kolmogorov_smirnov = abs(np.sort(numbers, None) - np.arange(count) / count).max()
    assert kolmogorov_smirnov < SIGMAS / 2 / math.sqrt(count)


def assert_independent(*arrays):
    for a, b in itertools.combinations(arrays, 2):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < SIGMAS / math.sqrt(a.size)


def test_verification_has_the_published_generator():
    for key, low, high, answer in PUBLISHED:
        (words,) = philox(key, np.array([low], np.uint64), high)
        assert " ".join(f"{word:08x}" for word in words) == answer


def test_kernels_have_it_for_any_key_and_run(tmp_path):
    """Pinned draws, which the next test compares, have neither."""
    key, low, high, answer = PUBLISHED[-1]
    stream = f"{key}u, {high}u, ~0ull, {low >> 48}, {4 * (low % 2**48)}"
    source = f"""#include <stdio.h>
        #include "vector_random.h"
        int main() {{
          using namespace graphopt;
          for (int i = 0; i < 4; ++i)
            printf("%a %a ", uniform({stream} + i), uniform_lanes<16>({stream})[i]);
        }}"""
    flags = [*targets()[0].compiler_flags, *(f"-I{f}" for f in sources.SUPPORT_FOLDERS)]
    command = ["g++", "-std=c++17", *flags, "-xc++", "-", "-o", tmp_path / "draw"]
    subprocess.run(command, input=source, text=True, check=True)
    printed = subprocess.check_output([tmp_path / "draw"], text=True).split()
    fractions = [(int(word, 16) >> 8) / 2**24 for word in answer.split()]
    assert list(map(float.fromhex, printed)) == np.repeat(fractions, 2).tolist()


@pytest.mark.parametrize(
    ("device", "isa"),
    [
        *(("cpu", isa) for isa in ("baseline", "avx2", "avx512")),
        ("emulator", ""),
        pytest.param("cuda", "", marks=pytest.mark.gpu),
    ],
)
def test_each_target_has_that_generator(every_kind, device, isa, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_MAX_ISA", isa)
    model = lower(pinned(import_with_calls(Source(every_kind)), by_place=True)).whole()
    path = every_kind.with_name("pinned.onnx")
    onnx.save(model, path)
    for suffix in (".so", ".kernels"):
        if not path.with_suffix(suffix).exists():
            path.with_suffix(suffix).symlink_to(every_kind.with_suffix(suffix))
    feeds = [{"x": np.full(shape, 0.25, np.float32)} for shape in ((37, 41), (16, 64), (0, 3))]
    for got, each in zip(run_on(device, path, feeds), feeds, strict=True):
        want = run(model, each)
        assert_same(got, want)
        assert_same(got[:2], want[:2], tolerance=0)


@pytest.mark.parametrize("device", DEVICES)
def test_draws_are_independent_and_have_their_distributions(every_kind, device):
    first, second = run_on(device, every_kind, [FEEDS] * 2)
    (other_session,) = run_on(device, every_kind, [FEEDS])
    u, v, n, b, d, kept, turned, total = first
    assert u.min() >= 0 and u.max() < 1
    assert_uniform(u)
    assert_uniform((v + 1) / 4)
    assert_uniform(np.vectorize(math.erfc)((2 - n) / 3 / math.sqrt(2)) / 2)
    spread = SIGMAS * math.sqrt(0.25 * 0.75 / u.size)
    assert abs(kept.mean() - 0.75) < spread
    assert abs(b.mean() - run(parse(EVERY_KIND), FEEDS)[3].mean()) < 2 * spread
    assert_independent(u, v, n, b, kept, second[0], other_session[0])
    assert_independent(*(u.ravel()[lag : lag + 30_000] for lag in (0, 1, 2, 4, 16, COLUMNS)))
    # What is computed twice is one draw.
    np.testing.assert_array_equal(turned, u.T)
    assert_same([d, total], [kept * FEEDS["x"] / 0.75, n + b + d])


def test_concurrent_runs_draw_afresh(every_kind):
    session = Session(every_kind, every_kind.with_suffix(".so"))
    feeds = {"x": np.zeros((4, 16), np.float32)}
    with ThreadPoolExecutor(4) as pool:
        draws = set(pool.map(lambda _: session.run_here(feeds)[0].tobytes(), range(1000)))
    assert len(draws) == 1000


def test_a_replayed_graph_draws_afresh(every_kind):
    runs = emulator.replay(every_kind, {"x": np.zeros((64, 64), np.float32)}, times=2)
    assert_independent(*(outputs[0] for outputs in runs))


@pytest.mark.gpu
def test_a_cuda_graph_draws_afresh(compiled):
    import onnxruntime as ort

    session = graphopt.load(compiled(parse(NOISY % "")), [(CUDA, {"enable_cuda_graph": "1"})])
    x, y = (ort.OrtValue.ortvalue_from_numpy(FEEDS["x"], "cuda") for _ in range(2))
    binding, draws = session.io_binding(), []
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    for _ in range(6):
        session.run_with_iobinding(binding)
        draws.append(y.numpy())
    assert_independent(*draws)


def test_two_calls_of_a_kernel_with_no_operands_draw_apart(compiled):
    model = parse("""() => (float[9000] a, float[9000] b) {
        r = RandomUniform<shape = [9000]>() a = Neg(r)
        s = RandomUniform<shape = [9000]>() b = Neg(s) }""")
    path = compiled(model, target="cpu", verify=True)
    assert list(operators(onnx.load(path)).values()) == [2]
    session = graphopt.load(path)  # with onnxruntime's own CSE and constant folding
    assert_independent(*session.run(None, {}), *session.run(None, {}))
    assert not any(map(is_pure, import_with_calls(Source(path)).graph.operators()))


def test_a_kernel_key_tells_one_draw_from_two():
    def key(last):
        text = f"""(float[N] x) => (float[N] y) {{ a = RandomNormalLike(x) b = RandomNormalLike(x)
            s = Add(a, b) y = Mul(s, {last}) }}"""
        graph = import_with_calls(Source(parse(text))).graph
        return cut_out(list(graph.operators()), graph.outputs, Device.ALL)[0].key

    assert key("a") != key("b")


@pytest.mark.parametrize(
    "text",
    [
        NOISY % "<seed = 3.0>",
        (NOISY % "").replace("float", "double"),
        "(float[N,M] x) => (float[N,M] y) { y = RandomNormalLike(x) }",
        "(float[N,M] x) => (float[M,N] y) { r = RandomNormalLike(x) t = Transpose(r) y = Neg(t) }",
        "(float[M] x, float[N,M] z) => (float[N,M] y) { r = RandomNormalLike(x) y = Add(r, z) }",
    ],
    ids=["seeded", "float64", "alone", "transposed", "broadcast"],
)
def test_some_are_left_to_onnxruntime(text):
    result = graphopt.optimize(parse(text), target="cpu", verify=False)
    assert "RandomNormalLike" in operators(result.model)


def test_a_fusion_in_a_branch_is_verified(tmp_path):
    original, path = tmp_path / "original.onnx", tmp_path / "model.onnx"
    text = """(float[N,M] x, bool c) => (float[N,M] y) { y = If(c) <
        then_branch = a () => (float[N,M] p) { r = RandomNormalLike(x) p = Add(r, x) },
        else_branch = b () => (float[N,M] q) { q = Neg(x) }> }"""
    onnx.save(parse(text), original)
    result = graphopt.optimize(original, target="cpu")
    result.save(path)
    assert "RandomNormalLike" not in operators(result.model)
    assert result.stats["verification"]["status"] == "passed"
    assert verify_files(original, path, [], Criteria())["status"] == "passed"


def test_both_checks_see_a_wrong_kernel(tmp_path, monkeypatch):
    original, path = tmp_path / "original.onnx", tmp_path / "model.onnx"
    onnx.save(parse(NOISY % ""), original)
    result = graphopt.optimize(original, target="cpu")
    verification = result.stats["verification"]
    assert (verification["status"], verification["kernels_checked"]) == ("passed", 1)

    right = sources.cpu_source
    monkeypatch.setattr(sources, "cpu_source", lambda *args: right(*args).replace("cos(", "sin("))
    monkeypatch.setenv("GRAPHOPT_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(graphopt.VerificationError, match="a kernel differs from its nodes"):
        graphopt.optimize(original, target="cpu")
    graphopt.optimize(original, target="cpu", verify=False).save(path)
    report = verify_files(original, path, [], Criteria())
    assert report["status"] == "failed" and "with the library" in report["detail"]
