"""Every scheduler, on each device, at sizes that reach each of its variants."""

import numpy as np
import pytest

import graphopt
from benchmarks.planning import kernel_sizes, planned_kernels, taken
from graphopt.cpu.targets import targets
from graphopt.library.launchers import CpuLauncher
from tests.devices import CUDA_DEVICES, DEVICES, run_on
from tests.emulator import Gpu, emulate
from tests.helpers import assert_same, draw, operators, parse, run
from tests.kernels.cases import CASES, HALF, TYPED, Case, expected, grid


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "dtype"), TYPED)
def test_a_fusion_is_right_at_every_size(name, dtype, device, compiled):
    case = CASES[name]
    model = case.model(dtype)
    feeds = [draw(model, seed, **sizes) for seed, sizes in enumerate(case.sizes)]
    path = compiled(model)
    if device == "emulator":
        results, launches = zip(*emulate(path, feeds, gpu=Gpu(86, 99)), strict=True)
        launched = {kernel.rsplit("_", 2)[0] for each in launches for kernel in each}
        assert launched >= set(case.on_cuda.split())
    else:
        results = run_on(device, path, feeds)
    for each, result in zip(feeds, results, strict=True):
        assert_same(result, expected(case, each))


@pytest.mark.parametrize("name", CASES)
def test_the_sizes_reach_the_cpus_schedules(name):
    case = CASES[name]
    (kernel,) = planned_kernels(case.model("float"), fuse="always")
    choices = list(CpuLauncher(kernel, targets()[-1].lineage[-1]).choices(kernel.usual, usual=True))
    reached = {
        schedule.name.replace(" ", "_")
        for dims in case.sizes
        if "a" not in dims  # those are broadcast, and take the general plan
        for choice in choices
        for schedule in taken(choice, kernel_sizes(kernel, dims))
    }
    assert reached >= set(case.on_cpu.split()) > set()


@pytest.mark.parametrize("device", CUDA_DEVICES)
@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", "float16"), ("group normalisation", "float")]
)
def test_a_cluster_keeps_a_row_that_no_block_has_room_for(name, dtype, device, compiled):
    case = CASES[name]
    model, length = case.model(dtype), {"softmax": 20011, "group normalisation": 3001}[name]
    feeds = [draw(model, N=2, M=length * times) for times in (1, 3, 5)]  # 2, 4 and 8 blocks
    if device == "emulator":
        runs = emulate(compiled(model, arch="sm_90"), feeds, gpu=Gpu(90, 99))
        results, launches = zip(*runs, strict=True)
        assert all(kernels[0].startswith("shared_memory") for kernels in launches)
    else:
        results = run_on(device, compiled(model), feeds)
    for each, result in zip(feeds, results, strict=True):
        assert_same(result, expected(case, each))


def test_code_for_an_older_gpu_is_launched_without_clusters(compiled):
    case = CASES["softmax"]
    feeds = draw(case.model("float"), N=1, M=10007)
    ((result, (kernel,)),) = emulate(compiled(case.model("float")), [feeds], gpu=Gpu(120))
    assert kernel.startswith("shared_memory")
    assert_same(result, expected(case, feeds))


def test_the_reader_of_a_whole_tensors_reduction_joins_its_shares(compiled):
    model = CASES["rows scaled by the whole tensor's peak"].model("float")
    ((_, launches),) = emulate(compiled(model), [draw(model, N=128)])
    assert len(launches) == 2


@pytest.mark.parametrize("name", CASES)
def test_each_case_is_one_node_and_spills_nothing(name):
    result = graphopt.optimize(
        CASES[name].model("float"), fuse="always", verify=False, arch="sm_80"
    )
    assert sum(n for op, n in operators(result.model).items() if op != "Shape") == 1
    functions = result.stats["kernels"][0]["cuda"]["sm_80"].values()
    assert functions
    assert not any(function["spill_bytes"] for function in functions)


@pytest.mark.parametrize("name", ["pointwise", "softmax", "transpose"])
def test_tensors_need_not_be_aligned(name, compiled):
    model = CASES[name].model("float")
    feeds = draw(model, N=20, M=64)
    ((result, _),) = emulate(compiled(model), [feeds], misaligned=True)
    assert_same(result, expected(CASES[name], feeds))


@pytest.mark.parametrize("cap", ["baseline", "avx2"])
@pytest.mark.parametrize("name", HALF)
def test_every_instruction_set_is_right(name, cap, compiled, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_MAX_ISA", cap)
    model = CASES[name].model("float16")
    feeds = [draw(model, **sizes) for sizes in CASES[name].sizes]
    for each, result in zip(feeds, run_on("cpu", compiled(model), feeds), strict=True):
        assert_same(result, expected(CASES[name], each))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [37, 70001])
def test_softmax_on_masked_and_extreme_rows(length, device, compiled):
    case = CASES["softmax"]
    a = draw(case.model("float"), N=6, M=length)["a"]
    a[0, :-1], a[1], a[2, 5], a[3, 7], a[4] = -np.inf, -np.inf, np.inf, np.nan, a[4] * 1e30
    with np.errstate(invalid="ignore"):
        powers = np.exp(a.astype(float) - a.max(1, keepdims=True))
    (result,) = run_on(device, compiled(case.model("float")), [{"a": a, "b": np.zeros_like(a)}])
    assert_same(result, [np.float32(powers / powers.sum(1, keepdims=True))])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [8, 24000])
def test_a_large_mean_does_not_cancel_the_variance(length, device, compiled):
    case = CASES["group normalisation"]
    feeds = draw(case.model("float"), N=1, M=length)
    feeds["a"] += 1000
    (result,) = run_on(device, compiled(case.model("float")), [feeds])
    assert_same(result, expected(case, feeds), 2e-3)


@pytest.mark.parametrize(
    ("axes", "shapes"),
    [
        ([1, 2], [(1, 1, 900_000), (20, 3, 70_001), (17, 9000, 20), (16, 1, 8000)]),
        ([1], [(1, 60_000, 1), (20, 60_000, 5), (1, 300_000, 17), (40, 900, 33)]),
        ([0, 2], [(5000, 16, 17), (2, 17, 50_000)]),
    ],
)
def test_a_long_sum_is_accurate_whatever_the_batch(axes, shapes, compiled):
    """A lane that added all its terms to one float32 would be off in the third or fourth digit."""
    model = parse(f"""(float[N,M,K] a, float[N,M,K] b) => (float[?,?,?] y)
        {{ axes = Constant<value_ints = {axes}>() p = Mul(a, b) y = ReduceSum(p, axes) }}""")
    feeds = [
        {"a": np.full(shape, 0.7, np.float32), "b": np.ones(other, np.float32)}
        for shape in shapes
        for other in (shape, (1, 1, 1))  # the usual plan, and the general one
    ]
    feeds.append({name: x.copy() for name, x in feeds[-2].items()})
    feeds[-1]["a"][0, 0, 0] = np.inf
    for each, result in zip(
        feeds, run_on("cpu", compiled(model, target="cpu"), feeds), strict=True
    ):
        assert_same(result, [np.float32(each["a"].sum((*axes,), float, keepdims=True))], 2e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_float16_is_summed_in_float32(device, compiled):
    path = compiled(CASES["outer reduction"].model("float16"))
    feeds = {"a": np.full((8, 3), 20000, np.float16), "b": np.ones((8, 3), np.float16)}
    assert_same(run_on(device, path, [feeds])[0], [feeds["a"][0]], 0)


@pytest.mark.parametrize("device", DEVICES)
def test_many_wide_accumulators_fit_in_shared_memory(device, compiled):
    variances = (
        f"{v} = {op}(d) m{v} = ReduceMean({v}, first) c{v} = Sub({v}, m{v}) "
        f"q{v} = Mul(c{v}, c{v}) v{v} = ReduceMean(q{v}, first)"
        for v, op in zip("pqr", ("Abs", "Relu", "Floor"), strict=True)
    )
    body = f"d = Cast<to = 11>(a) {' '.join(variances)} s = Sum(vp, vq, vr) y0 = CastLike(s, a)"
    model = Case("T[N,M] a", "2", body, []).model("float16")
    feeds = [draw(model, **sizes) for sizes in grid((40, 64), (600, 9))]
    for each, result in zip(feeds, run_on(device, compiled(model), feeds), strict=True):
        assert_same(result, run(model, each))


@pytest.mark.parametrize("device", DEVICES)
def test_a_tensor_that_is_never_stored_may_outgrow_32_bits(device, compiled):
    model = parse("""(float[N,1] a, float[1,N] b, int64[M] i) => (float[M] y)
        <int64[1] flat = {-1}> { s = Add(a, b) r = Reshape(s, flat) y = Gather(r, i) }""")
    feeds = draw(model, N=70000) | {"i": np.int64([5, 2**31 + 7, 2**32 + 9, -1])}
    rows, columns = np.divmod(feeds["i"], 70000)
    (result,) = run_on(device, compiled(model), [feeds])
    assert_same(result, [feeds["a"][rows, 0] + feeds["b"][0, columns]], 0)
