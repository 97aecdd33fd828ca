"""No fusion adds a copy between the host and a GPU, or takes work off the GPU."""

import pytest

import graphopt
from graphopt.io.runtime import CUDA
from graphopt.partition.reasons import Reason
from tests.devices import kernels_missed
from tests.helpers import parse
from tests.kernels.test_partitioner import as_served, partition

SIZES = """<int64 i0 = {0}, int64 i1 = {1}, int64 cap = {512}, float half = {0.5}>
    { s = Shape(x) n = Gather(s, i0) m = Gather(s, i1)"""
ROOT = "f = Cast<to = 1>(m) root = Sqrt(f)"
# Each graph's result, its nodes, the groups of several nodes, and a reason that must be given.
CASES = {
    "sizes by way of floats": (
        "float[?,?]",
        """f = Cast<to = 1>(s) h = Mul(f, half) c = Ceil(h) t = Cast<to = 7>(c) e = Exp(x)
        a = Abs(e) zero = Sub(t, t) y = Slice(a, zero, t)""",
        ["Exp Abs"],
        Reason.ON_HOST,
    ),
    "an input takes part": (
        "int64[?]",
        "total = Add(past, n) end = Min(total, cap) y = Range(i0, end, i1)",
        [],
        Reason.ON_HOST,
    ),
    "a size that is an output": (
        "int64",
        "total = Add(past, n) y = Min(total, cap)",
        [],
        Reason.ON_HOST,
    ),
    "a branch's condition": (
        "float[N,M]",
        """total = Add(past, n) fits = Less(total, cap) y = If(fits) <
            then_branch = a () => (float[N,M] p) { p = Neg(x) },
            else_branch = b () => (float[N,M] q) { q = Abs(x) }>""",
        [],
        Reason.ON_HOST,
    ),
    "a scale that the device needs": (
        "float[N,M]",
        f"{ROOT} t = Tanh(x) d = Div(t, root) y = Relu(d)",
        ["Cast Sqrt Tanh Div Relu"],
        None,
    ),
    "a scale that the host needs too": (
        "float[?,?]",
        f"""{ROOT} t = Tanh(x) d = Div(t, root) r = Relu(d) count = Cast<to = 7>(root)
        rows = Range(i0, count, i1) floats = Cast<to = 1>(rows)
        y = Einsum<equation = "ab,c->ab">(r, floats)""",
        [],
        Reason.LANDS_ON_HOST,
    ),
    "a diagonal from the host": (
        "float[N,M]",
        "k = Add(past, n) e = Exp(x) a = Abs(e) y = Trilu(a, k)",
        ["Exp Abs"],
        Reason.NEEDS_COPY,
    ),
    "sizes that are on the device": (
        "float[N,3]",
        """three = Constant<value = int64 {3}>() end = Add(n, three) r = Range(n, end, i1)
        f = Cast<to = 1>(r) p = Mul(x, f) y = Exp(p)""",
        ["Mul Exp"],
        Reason.NEEDS_COPY,
    ),
}


def model_of(name):
    result, nodes, *_ = CASES[name]
    return parse(f"(float[N,M] x, int64 past) => ({result} y) {SIZES} {nodes} }}")


@pytest.mark.parametrize("name", CASES)
def test_what_is_fused(name):
    *_, fused, reason = CASES[name]
    groups, partitioner = partition(model_of(name))
    assert [sorted(group.split()) for group in groups if " " in group] == [
        sorted(group.split()) for group in fused
    ]
    assert reason is None or reason in partitioner.refusals.values()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, tmp_path):
    model = model_of(name)
    result = graphopt.optimize(model, verify=False)
    stock, fused = (
        as_served(*side, tmp_path, CUDA) for side in ((model, None), (result.model, result.library))
    )
    assert all(fused[copy] <= stock[copy] for copy in ("MemcpyFromHost", "MemcpyToHost"))
    if result.library is not None:
        assert not kernels_missed(result.save(tmp_path / "m.onnx")["model"], CUDA)
