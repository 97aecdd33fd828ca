"""The generator of scalar expressions: the builder's against plain evaluation in Python and NumPy.

Each expression is built from earlier ones, so that the same parts meet again as they do in indices.
"""

import math
import operator
import random
from dataclasses import dataclass

import numpy as np

from graphopt.ir import dtypes
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import BOOL, INDEX

_POINTS, _STEPS, _MAX_SIZE = 12, 25, 60
_NUMBERS = [-8, -3, -1, 0, 1, 2, 2, 3, 4, 4, 6, 8, 8, 16, 24, 64]
_FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 4.0, 3.0, 0.1, 2.0**-130, 3e38, math.inf, -math.inf, math.nan]
_TYPES = [dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT8, dtypes.UINT8, dtypes.INT32, dtypes.INT64]


def _either(a, b):
    if a != b and 1 not in (a, b):
        raise ArithmeticError
    return b if a == 1 else a


def _defined(condition, value):
    if not condition:
        raise ArithmeticError
    return value


def _truncated(a, b):
    if isinstance(a, np.floating):
        return a / b
    return np.array(int(math.copysign(1, int(a) * int(b))) * (abs(int(a)) // abs(int(b)))).astype(
        a.dtype
    )[()]


def _same(function):
    return function, function


# By name: the kinds of the operands (i: index, p: predicate, t: typed), then the two meanings.
_OPERATIONS = {
    **{f.__name__: ("ii", *_same(f)) for f in (operator.add, operator.sub, operator.mul)},
    **{f.__name__: ("ii", *_same(f)) for f in (operator.floordiv, operator.mod)},
    **{f.__name__: ("ii", *_same(f)) for f in (operator.lt, operator.le, operator.ge)},
    "a*b+c": ("iii", *_same(lambda a, b, c: a * b + c)),
    "a//b*b+a%b": ("ii", *_same(lambda a, b: a // b * b + a % b)),
    "a//b%c*b+a%b": ("iii", *_same(lambda a, b, c: a // b % c * b + a % b)),
    "min": ("ii", sc.minimum, min),
    "max": ("ii", sc.maximum, max),
    "eq": ("ii", sc.eq, operator.eq),
    "ceil_div": ("ii", sc.ceil_div, lambda a, b: _defined(b > 0, -(-a // b))),
    "broadcast": ("ii", sc.broadcast, lambda a, b: _defined(min(a, b) >= 0, _either(a, b))),
    "xor": ("ii", sc.xor, lambda a, b: _defined(min(a, b) >= 0, a ^ b)),
    "pow2": ("i", sc.pow2, lambda a: 1 << _defined(0 <= a < 20, a)),
    "ceil_log2": ("i", sc.ceil_log2, lambda a: max(a - 1, 0).bit_length()),
    "named": ("i", lambda a: sc.named("size", a), lambda a: a),
    "where": ("pii", sc.where, lambda p, a, b: a if p else b),
    "and": ("pp", *_same(operator.and_)),
    "or": ("pp", *_same(operator.or_)),
    "not": ("p", operator.invert, operator.not_),
    "iff": ("pp", sc.eq, operator.eq),
}
_TYPED = {
    **{f.__name__: ("tt", *_same(f)) for f in (operator.add, operator.sub, operator.mul)},
    **{f.__name__: ("tt", *_same(f)) for f in (operator.lt, operator.le)},
    "div": ("tt", operator.truediv, _truncated),
    "neg": ("t", *_same(operator.neg)),
    "min": ("tt", sc.minimum, lambda a, b: b if b != b or b < a else a),
    "max": ("tt", sc.maximum, lambda a, b: b if b != b or b > a else a),
    "eq": ("tt", sc.eq, operator.eq),
    **{name: _OPERATIONS[name] for name in ("and", "or", "not", "iff")},
    "where": ("ptt", *_OPERATIONS["where"][1:]),
}
_ATOMS = {
    **{name: meanings[2] for name, meanings in (_OPERATIONS | _TYPED).items()},
    "and": lambda *members: all(members),
    "or": lambda *members: any(members),
    "product": lambda *factors: math.prod(factors),
    "negative": lambda a: a < 0,
    "zero": lambda a: a == 0,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


def _value(expr, point):
    """What a kernel would compute. `sc.evaluate` is the builder itself, and so proves less."""
    values = {}
    for part in sc.walk([expr]):
        if part.op in ("symbol", "const"):
            value = point[part] if part.op == "symbol" else part.number
            values[part] = value if part.dtype in (INDEX, BOOL) else part.dtype.numpy.type(value)
            continue
        args = [values[arg] for arg in part.args]
        if part.op == "sum":
            values[part] = sum(map(operator.mul, [*args, 1], part.value))
        else:
            values[part] = _ATOMS[part.op](*args)
    return values[expr]


@dataclass(frozen=True)
class _Term:
    text: str
    expr: sc.Expr
    values: list  # at each point


def _index_points(draw):
    n, m = sc.dim("n"), sc.dim("m")
    k = sc.dim("k")  # no position ranges over it, so it can be 0
    extents = {"a": m, "b": n, "c": n * 4, "lane": sc.const(8), "row": sc.const(3)}
    for _ in range(_POINTS):
        point = {n: draw.choice([1, 1, 2, 3, 8, 12]), m: draw.choice([1, 2, 3, 5, 40])}
        point |= {k: draw.choice([0, 0, 1, 2, 3, 9]), sc.symbol("s"): draw.randint(-20, 20)}
        for name, extent in extents.items():
            size = _value(extent, point)
            point[sc.position(name, extent)] = draw.choice([0, size - 1, draw.randrange(size)])
        yield point


def _start(draw):
    """The points, the constants and the operations of one seed."""
    if draw.random() < 0.8:
        return list(_index_points(draw)), map(sc.const, draw.sample(_NUMBERS, 5)), _OPERATIONS
    dtype = draw.choice(_TYPES)
    numbers = _FLOATS if dtype.is_float else [*_NUMBERS, *dtype.limits]
    constants = [sc.const(number, dtype) for number in numbers]
    symbols = [sc.symbol(name, dtype) for name in "xy"]
    points = [{symbol: draw.choice(constants).number for symbol in symbols} for _ in range(_POINTS)]
    return points, draw.sample(constants, 6), _TYPED


def _alike(a, b):
    return repr(float(a)) == repr(float(b)) if isinstance(b, np.floating) else a == b


def _mismatch(term, points):
    expr = term.expr
    for number, (point, want) in enumerate(zip(points, term.values, strict=True)):
        found = [_value(expr, point)]
        if expr.dtype is INDEX and not expr.lo <= want <= expr.hi:
            return f"{term.text} is {want} at {point}, outside {expr.lo}..{expr.hi}"
        if number < 2 and all(symbol.dtype is INDEX for symbol in point):
            found.append(sc.evaluate(expr, point))
        if not all(_alike(got, want) for got in found):
            return f"{term.text} is {want} at {point}, but it became {expr}, which is {found}"
    return None


def complaint(seed, counts):
    """The first expression of a seed that is built wrongly, if there is one."""
    draw = random.Random(seed)
    points, constants, operations = _start(draw)
    leaves = [*points[0], *constants, sc.TRUE]
    terms = [_Term(str(leaf), leaf, [_value(leaf, point) for point in points]) for leaf in leaves]
    for _ in range(_STEPS):
        name = draw.choice(list(operations))
        kinds, build, compute = operations[name]
        operands = []
        for kind in kinds:
            fitting = [term for term in terms if (term.expr.dtype is BOOL) == (kind == "p")]
            operands.append(draw.choice(fitting[-3:] if draw.random() < 0.4 else fitting))
        with np.errstate(all="ignore"):
            try:
                values = list(map(compute, *(operand.values for operand in operands)))
            except ArithmeticError:
                continue
            text = f"{name}({', '.join(operand.text for operand in operands)})"
            term = _Term(text, build(*(operand.expr for operand in operands)), values)
            counts["scalar expressions"] += 1
            if found := _mismatch(term, points):
                return found
        if term.expr.size < _MAX_SIZE:
            terms.append(term)
    return None
