import math
import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import BOOL, FLOAT32, INT8, INT32

n, m = sc.dim("n"), sc.dim("m")
a, b, lane = sc.position("a", m), sc.position("b", n), sc.position("lane", sc.const(8))
x, k, p = sc.symbol("x", FLOAT32), sc.symbol("k", INT32), sc.symbol("p", BOOL)


@pytest.mark.parametrize(
    ("built", "simplest"),
    [
        (sc.const(2) + 3, sc.const(5)),
        (n + 0, n),
        (n * 1, n),
        (n * 0, sc.ZERO),
        (k * 0, sc.const(0, INT32)),
        (x * 1, x),
        (x + -0.0, x),
        (x / 4, x * 0.25),
        (sc.minimum(x, x), x),
        (sc.TRUE & p, p),
        (p & ~p, sc.FALSE),
        ((a * n + b) // n, a),
        ((a * n + b) % n, b),
        (sc.ceil_div(n * 8, 4), n * 2),
        ((a * 8 + lane) // 64, a // 8),
        ((a * 8 + lane) % 64, a % 8 * 8 + lane),
        (a * 8 + lane < 64, a < 8),
        (a // n * n + a % n, a),
        (a // 6 % 5 * 6 + a % 6, a % 30),
        (a // 2 // 3, a // 6),
        (sc.minimum(n, 2**63 - 1), n),
        (sc.minimum(n, 5) <= n, sc.TRUE),
        (sc.eq(n, -1), sc.FALSE),
        (sc.const(-7) // 2, sc.const(-4)),
        (sc.const(-7) % 2, sc.ONE),
        (sc.const(127, INT8) + 1, sc.const(-128, INT8)),
        (sc.broadcast(n, sc.ONE), n),
        (sc.broadcast(n, sc.const(3)), sc.const(3)),
        (sc.broadcast(sc.broadcast(n, m), n), sc.broadcast(m, n)),
    ],
    ids=str,
)
def test_the_builder_simplifies(built, simplest):
    assert built is simplest


@pytest.mark.parametrize("built", [x + 0.0, x * 0.0, x - x, x / 3, sc.eq(x, x)], ids=str)
def test_floats_are_not_simplified_inexactly(built):
    assert built is not x
    assert not built.is_const


def test_zeros_keep_their_sign_and_nan_finds_itself():
    assert sc.const(0.0, FLOAT32) is not sc.const(-0.0, FLOAT32)
    assert sc.const(math.nan, FLOAT32) is sc.const(float("nan"), FLOAT32)
    assert math.isnan(sc.maximum(sc.const(1, FLOAT32), math.nan).number)


def test_an_absent_operand_is_the_identity():
    for operation in (sc.add, sc.mul, sc.minimum, sc.maximum):
        assert operation(None, x) is operation(x, None) is x
    assert sc.and_(None, p) is p


def test_broadcasting_is_not_the_maximum():
    assert sc.evaluate(sc.broadcast(n, m), {n: 0, m: 1}) == 0


@pytest.mark.parametrize(
    "build",
    [
        lambda: x + k,
        lambda: p + p,
        lambda: k + 0.5,
        lambda: n / 2,
        lambda: x // x,
        lambda: sc.where(n, x, x),
        lambda: x & p,
        lambda: bool(p),
    ],
)
def test_operand_types_are_checked(build):
    with pytest.raises(TypeError):
        build()


def test_the_swizzle_spreads_rows_and_columns_over_all_banks():
    places = [[int(sc.swizzle(sc.const(r), sc.const(c), 32)) for c in range(32)] for r in range(32)]
    assert sorted(place for row in places for place in row) == list(range(1024))
    for line in (*places, *zip(*places, strict=True)):
        assert len({place % 32 for place in line}) == 32


OPERATIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (sc.minimum, min),
    (sc.maximum, max),
    (lambda u, v: sc.where(u < v, u, 3), lambda u, v: u if u < v else 3),
    (lambda u, v: sc.where(sc.eq(u, v), 1, v), lambda u, v: 1 if u == v else v),
    (lambda u, v: u * 8 + lane, None),
]
LEAVES = st.sampled_from([n, m, a, b, lane, *map(sc.const, (-3, -1, 0, 1, 2, 4, 6, 8, 24, 64))])
TREES = st.recursive(LEAVES, lambda t: st.tuples(st.sampled_from(OPERATIONS), t, t), max_leaves=8)


@settings(max_examples=1500)
@given(TREES, st.integers(1, 12), st.integers(1, 40), st.randoms(use_true_random=False))
def test_simplified_indices_keep_their_values_and_ranges(tree, n_size, m_size, random):
    values = {n: n_size, m: m_size, lane: random.randrange(8)}
    values |= {a: random.randrange(m_size), b: random.randrange(n_size)}

    def both(node):
        if isinstance(node, sc.Expr):
            return node, values[node] if node in values else int(node)
        (build, compute), (left, u), (right, v) = node[0], both(node[1]), both(node[2])
        assume(v != 0 or compute not in (operator.floordiv, operator.mod))
        return build(left, right), compute(u, v) if compute else u * 8 + values[lane]

    expr, value = both(tree)
    assert sc.evaluate(expr, values) == value
    assert expr.lo <= value <= expr.hi


def test_a_function_takes_only_the_operands_of_its_signature():
    x, n = sc.symbol("x", FLOAT32), sc.symbol("n", INT32)
    assert sc.call("pow", x, x).dtype is FLOAT32
    for name, operands in (("exp", [n]), ("pow", [x, n]), ("abs", [x, x])):
        with pytest.raises(TypeError, match=name):
            sc.call(name, *operands)
    with pytest.raises(KeyError):
        sc.call("expo", x)
