"""CUDA's quicker arithmetic: where it is used, and the errors that docs/optimisations.md states."""

import math

import numpy as np
import pytest

from benchmarks.planning import planned_kernels
from graphopt.library.sources import cuda_sources
from tests.devices import CUDA_DEVICES, run_on
from tests.helpers import assert_same, parse

RELATIVE_ERROR = 2**-17
FUNCTIONS = {
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Sin": np.sin,
    "Cos": np.cos,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}


def device_code(inputs, outputs, body):
    (kernel,) = planned_kernels(parse(f"({inputs}) => ({outputs}) {{ {body} }}"), fuse="always")
    return cuda_sources(kernel)[0]


@pytest.mark.parametrize("device", CUDA_DEVICES)
def test_every_float16_is_within_one_unit_of_the_last_place(device, compiled):
    outputs = ", ".join(f"float16[N] y{op}" for op in FUNCTIONS)
    body = " ".join(f"y{op} = {op}(x)" for op in FUNCTIONS)
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    path = compiled(parse(f"(float16[N] x) => ({outputs}) {{ {body} }}"))
    (results,) = run_on(device, path, [{"x": x}])
    for (name, function), got in zip(FUNCTIONS.items(), results, strict=True):
        with np.errstate(invalid="ignore"):
            exact = function(x.astype(float))
        special = ~np.isfinite(x) | (x == 0)
        assert_same([got[special]], [np.float16(exact[special])], 0)
        errors = abs(got - exact)[~special] / np.spacing(abs(got[~special]))
        assert errors.max() <= 0.52, (name, x[~special][errors.argmax()])


@pytest.mark.parametrize("device", CUDA_DEVICES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_error_before_rounding(name, device, compiled):
    """The kernel itself divides by the exact value, so that float16 can show what is left."""
    model = parse(f"""(float[N] x, float[N] exact) => (float16[N] error) <float one = {{1}},
        float scale = {{{1 / RELATIVE_ERROR}}}> {{ y = {name}(x) r = Div(y, exact) d = Sub(r, one)
        e = Mul(d, scale) error = Cast<to = 10>(e) }}""")
    sizes = np.geomspace(1e-30, 30 if name == "Sigmoid" else 1e30, 20001)
    near_zeros = np.arange(1, 90000, 7) * (np.pi / 2) * (name != "Sigmoid") + 1e-9
    x = np.float32([*sizes, *-sizes, *near_zeros, *np.linspace(-5, 5, 20000)])
    feeds = {"x": x, "exact": np.float32(FUNCTIONS[name](x.astype(float)))}
    ((error,),) = run_on(device, compiled(model), [feeds])
    assert 0 < abs(error).max() <= 1, x[abs(error).argmax()]


@pytest.mark.parametrize("device", CUDA_DEVICES)
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_a_gelu_far_below_zero_is_zero(approximate, device, compiled):
    body = f'n = Neg(x) y = Gelu<approximate = "{approximate}">(n)'
    path = compiled(parse(f"(float16[N] x) => (float16[N] y) {{ {body} }}", opset=20))
    ((y,),) = run_on(device, path, [{"x": np.float16(np.geomspace(7, 65504, 500))}])
    assert not y.any()


@pytest.mark.parametrize(
    ("dtype", "used", "unused"),
    [
        ("float16", "multiply_add quick_tanh quick_exp", ""),
        ("bfloat16", "multiply_add quick_tanh", "quick_exp"),
        ("float", "", "multiply_add quick_tanh quick_exp"),
    ],
)
def test_the_results_type_decides(dtype, used, unused):
    body = "p = Mul(x, z) s = Add(p, x) t = Tanh(s) y = Exp(t)"
    code = device_code(f"{dtype}[N] x, {dtype}[N] z", f"{dtype}[N] y", body)
    assert {name for name in f"{used} {unused}".split() if name in code} == set(used.split())


def test_what_decides_a_step_stays_exact():
    body = """p = Mul(x, x) s = Add(p, x) t = Tanh(s) m = ReduceMax(t) f = Floor(m) e = Erf(x)
        y = Mul(e, f)"""
    code = device_code("float16[N] x", "float16[N] y", body)
    assert "quick_erf" in code and "quick_tanh" not in code and "multiply_add" not in code


@pytest.mark.parametrize("device", CUDA_DEVICES)
def test_equal_products_still_cancel(device, compiled):
    model = parse("""(float[N] a, float[N] b, float[N] c) => (float16[N] y, float16[N] z) {
        p = Mul(a, b) q = Mul(c, b) n = Neg(q) d = Sub(p, q) s = Add(p, n)
        y = Cast<to = 10>(d) z = Cast<to = 10>(s) }""")
    a, b = np.random.default_rng(0).uniform(100, 1000, (2, 64)).astype(np.float32)
    (results,) = run_on(device, compiled(model), [{"a": a, "b": b, "c": a}])
    assert not np.any(results)
