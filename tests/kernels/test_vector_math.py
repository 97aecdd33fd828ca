"""The CPU's vector functions, to the errors that docs/optimisations.md states."""

import math

import numpy as np
import pytest

from tests.devices import run_on
from tests.helpers import assert_same, parse

FUNCTIONS = {
    "Exp": (np.exp, 1.5),
    "Log": (np.log, 1.5),
    "Sin": (np.sin, 3),
    "Cos": (np.cos, 3),
    "Tanh": (np.tanh, 6),
    "Erf": (np.vectorize(math.erf), 7),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), 2),
    "Softplus": (lambda x: np.logaddexp(x, 0), 4),
    "Sqrt": (np.sqrt, 0.5),
    "Floor": (np.floor, 0),
    "Ceil": (np.ceil, 0),
    "Round": (np.rint, 0),
}
CAPS = ["baseline", "avx2", "avx512"]


@pytest.mark.parametrize("cap", CAPS)
def test_errors_in_units_of_the_last_place(cap, compiled, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_MAX_ISA", cap)
    outputs = ", ".join(f"float[N] y{op}" for op in FUNCTIONS)
    model = parse(
        f"(float[N] x) => ({outputs}) {{ {' '.join(f'y{op} = {op}(x)' for op in FUNCTIONS)} }}"
    )
    every_exponent = np.arange(0, 2**32, 8191, dtype=np.uint64).astype(np.uint32).view(np.float32)
    special = [
        0,
        -0.0,
        1,
        -1,
        np.inf,
        -np.inf,
        np.nan,
        88.72,
        88.73,
        -103.9,
        -104.1,
        8191.9,
        2**23 + 1,
        0.49999997,
    ]
    near_zeros = np.arange(6000) * (np.pi / 2)
    x = np.concatenate(
        [every_exponent, np.float32([*special, *near_zeros, *np.linspace(-10, 10, 200001)])]
    )
    (results,) = run_on("cpu", compiled(model, target="cpu"), [{"x": x}])
    for (name, (function, allowed)), got in zip(FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            exact = function(x.astype(float))
            rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded) & (x != 0)
        assert_same([got[~finite]], [rounded[~finite]], 0)
        errors = abs(got[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))
        assert errors.max() <= allowed, (name, x[finite][errors.argmax()])


@pytest.mark.parametrize("cap", CAPS)
@pytest.mark.parametrize(("name", "code"), [("float16", 10), ("bfloat16", 16)])
def test_every_16_bit_float_converts_both_ways(name, code, cap, compiled, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_MAX_ISA", cap)
    model = parse(f"""({name}[N] h, float[M] x) => (float[N] wide, {name}[M] narrow) {{
        wide = Cast<to = 1>(h) narrow = Cast<to = {code}>(x) }}""")
    h = np.arange(2**16, dtype=np.uint16).view(name)
    with np.errstate(all="ignore"):
        exact = h.astype(np.float32)
        ties = exact[:-1] / 2 + exact[1:] / 2
        x = np.concatenate(
            [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [np.float32(65520)]]
        )
        ((wide, narrow),) = run_on("cpu", compiled(model, target="cpu"), [{"h": h, "x": x}])
        assert_same(
            [wide, narrow.astype(np.float32)], [exact, x.astype(name).astype(np.float32)], 0
        )
