"""The typed scalar builder, which simplifies as it builds.

Floats are only ever rewritten exactly: `x + 0.0` and `x * 0.0` stay, for -0.0 and NaN.
`//` and `%` floor; `div` of tensor integers truncates, as ONNX's does.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from functools import reduce

from graphopt.ir.dtypes import BOOL, INDEX, INT64, DType
from graphopt.ir.scalar import indexing
from graphopt.ir.scalar.expr import (
    FALSE,
    ONE,
    TRUE,
    Expr,
    Number,
    Operand,
    by_rank,
    const,
    intern,
)
from graphopt.ir.scalar.functions import FUNCTIONS

_PLAIN = ("symbol", "sum")
_SMALL = 1 << 24  # beside which no index of 32 bits overflows


def _alike(what: str, a: Operand, b: Operand) -> tuple[Expr, Expr]:
    """Both as expressions of one type; a Python number takes the type of the other."""
    if isinstance(a, Expr) and isinstance(b, Expr) and a.dtype is b.dtype:
        return a, b
    dtype = a.dtype if isinstance(a, Expr) else b.dtype if isinstance(b, Expr) else INDEX
    for literal in (a, b):
        if isinstance(literal, float) and not dtype.is_float:
            raise TypeError(f"{what} of {dtype} and the float {literal}")
    left, right = (x if isinstance(x, Expr) else const(x, dtype) for x in (a, b))
    if left.dtype is not right.dtype:
        raise TypeError(f"{what} of {left.dtype} and {right.dtype}")
    return left, right


def _numbers(what: str, a: Operand, b: Operand) -> tuple[Expr, Expr]:
    left, right = _alike(what, a, b)
    if left.dtype is BOOL:
        raise TypeError(f"{what} of bool")
    return left, right


def _expect(what: str, dtype: DType, *operands: Expr) -> None:
    for operand in operands:
        if operand.dtype is not dtype:
            raise TypeError(f"{what} takes {dtype}, not {operand.dtype}")


def _lift(operand: Operand | None) -> Expr:
    if operand is None:
        raise TypeError("both operands are absent")
    return operand if isinstance(operand, Expr) else const(operand)


def _binary(op: str, fold: Callable[[Number, Number], Number], a: Expr, b: Expr) -> Expr:
    if a.is_const and b.is_const:
        return const(fold(a.number, b.number), a.dtype)
    return intern(op, a.dtype, (a, b))


def _is(expr: Expr, value: Number) -> bool:
    return expr.is_const and expr is const(value, expr.dtype)


def add(a: Operand | None, b: Operand | None) -> Expr:
    if a is None or b is None:
        return _lift(b if a is None else a)
    a, b = _numbers("add", a, b)
    if a.dtype is INDEX:
        return indexing.add(a, b)
    neutral = -0.0 if a.dtype.is_float else 0
    return b if _is(a, neutral) else a if _is(b, neutral) else _binary("add", operator.add, a, b)


def sub(a: Operand, b: Operand) -> Expr:
    a, b = _numbers("sub", a, b)
    if a.dtype is INDEX:
        return indexing.sub(a, b)
    return a if _is(b, 0) else _binary("sub", operator.sub, a, b)


def mul(a: Operand | None, b: Operand | None) -> Expr:
    if a is None or b is None:
        return _lift(b if a is None else a)
    a, b = _numbers("mul", a, b)
    if a.dtype is INDEX:
        return indexing.mul(a, b)
    if a.dtype.is_integer and (_is(a, 0) or _is(b, 0)):
        return const(0, a.dtype)
    return b if _is(a, 1) else a if _is(b, 1) else _binary("mul", operator.mul, a, b)


def div(a: Operand, b: Operand) -> Expr:
    a, b = _numbers("div", a, b)
    if a.dtype is INDEX:
        raise TypeError("an index is divided with //")
    if b.is_const and a.dtype.is_float:
        fraction, exponent = math.frexp(b.number)
        if abs(fraction) == 0.5 and abs(exponent) < 100:  # a power of two has an exact inverse
            return mul(a, 1 / b.number)
        if a.is_const and b.number:
            return const(a.number / b.number, a.dtype)
    return a if _is(b, 1) else intern("div", a.dtype, (a, b))


def floordiv(a: Operand, b: Operand) -> Expr:
    a, b = _alike("//", a, b)
    _expect("//", INDEX, a)
    return indexing.floordiv(a, b)


def mod(a: Operand, b: Operand) -> Expr:
    a, b = _alike("%", a, b)
    _expect("%", INDEX, a)
    return indexing.mod(a, b)


def ceil_div(a: Operand, b: Operand) -> Expr:
    """For a positive divisor."""
    return floordiv(add(a, b) - 1, b)


def neg(a: Expr) -> Expr:
    _numbers("neg", a, a)
    if a.dtype is INDEX:
        return a * -1
    if a.is_const:
        return const(-a.number, a.dtype)
    return a.args[0] if a.op == "neg" else intern("neg", a.dtype, (a,))


def _extreme(op: str, a: Operand | None, b: Operand | None) -> Expr:
    if a is None or b is None:
        return _lift(b if a is None else a)
    a, b = _alike(op, a, b)
    if a.dtype is INDEX:
        return indexing.extreme(op, a, b)
    if a.dtype is BOOL:
        return and_(a, b) if op == "min" else or_(a, b)
    pick = min if op == "min" else max
    return a if a is b else _binary(op, lambda x, y: y if y != y else pick(x, y), a, b)


def minimum(a: Operand | None, b: Operand | None) -> Expr:
    """NaN if either operand is."""
    return _extreme("min", a, b)


def maximum(a: Operand | None, b: Operand | None) -> Expr:
    """NaN if either operand is."""
    return _extreme("max", a, b)


def clamp(value: Operand, low: Operand | None, high: Operand | None) -> Expr:
    return minimum(maximum(value, low), high)


def _as_index(number: Expr) -> Expr | None:
    """An int64 that is a small constant, an index, or a sum or a difference of those."""
    if number.dtype is not INT64:
        return None
    if number.is_const:
        return const(number.number) if abs(number.number) < _SMALL else None
    if number.op == "cast":
        return (
            number.args[0]
            if number.args[0].dtype is INDEX and number.args[0].op in _PLAIN
            else None
        )
    if number.op not in ("add", "sub"):
        return None
    left, right = map(_as_index, number.args)
    return (
        None if left is None or right is None else (add if number.op == "add" else sub)(left, right)
    )


def _compare(op: str, a: Expr, b: Expr) -> Expr:
    if a.is_const and b.is_const:
        return const(getattr(operator, op)(a.number, b.number), BOOL)
    if a is b and not a.dtype.is_float:
        return const(op != "lt", BOOL)
    left, right = _as_index(a), _as_index(b)
    if left is not None and right is not None:  # as a mask's positions are, which vectors like
        return {"lt": lt, "le": le, "eq": eq}[op](left, right)
    return intern(op, BOOL, (a, b))


def lt(a: Operand, b: Operand) -> Expr:
    a, b = _numbers("<", a, b)
    return indexing.is_negative(a - b) if a.dtype is INDEX else _compare("lt", a, b)


def le(a: Operand, b: Operand) -> Expr:
    a, b = _numbers("<=", a, b)
    return indexing.is_negative(a - b - 1) if a.dtype is INDEX else _compare("le", a, b)


def eq(a: Operand, b: Operand) -> Expr:
    a, b = _alike("==", a, b)
    if a.dtype is BOOL:
        return (a & b) | (~a & ~b)
    return indexing.is_zero(a - b) if a.dtype is INDEX else _compare("eq", a, b)


def not_(a: Expr) -> Expr:
    _expect("not", BOOL, a)
    if a.is_const:
        return const(not a.number, BOOL)
    if a.op == "negative":
        return a.args[0] >= 0
    return a.args[0] if a.op == "not" else intern("not", BOOL, (a,))


def _connect(op: str, neutral: Expr, operands: Iterable[Expr | None]) -> Expr:
    given = [operand for operand in operands if operand is not None]
    _expect(op, BOOL, *given)
    members = {m for p in given for m in (p.args if p.op == op else (p,))} - {neutral}
    if any(m.is_const or not_(m) in members for m in members):
        return not_(neutral)
    ordered = tuple(sorted(members, key=by_rank))
    return intern(op, BOOL, ordered) if len(ordered) > 1 else ordered[0] if ordered else neutral


def and_(*operands: Expr | None) -> Expr:
    return _connect("and", TRUE, operands)


def or_(*operands: Expr | None) -> Expr:
    return _connect("or", FALSE, operands)


def conjuncts(predicate: Expr) -> tuple[Expr, ...]:
    return predicate.args if predicate.op == "and" else () if predicate is TRUE else (predicate,)


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    _expect("the condition of where", BOOL, condition)
    a, b = _alike("where", a, b)
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if a.dtype is BOOL:
        return (condition & a) | (~condition & b)
    if a.dtype is INDEX and condition is eq(a, b):
        return b
    return intern("where", a.dtype, (condition, a, b), None, (min(a.lo, b.lo), max(a.hi, b.hi)))


def cast(a: Expr, dtype: DType) -> Expr:
    if a.dtype is dtype:
        return a
    if dtype is BOOL:
        return ~eq(cast(a, a.dtype.computed_as), 0)
    if a.is_const and (not a.dtype.is_float or dtype.is_float):
        return const(a.number, dtype)
    if a.op == "cast" and a.args[0].dtype is dtype and a.dtype is dtype.computed_as:
        return a.args[0]  # widened, then narrowed again
    return intern("cast", dtype, (a,))


def call(function: str, *args: Expr) -> Expr:
    """One of `FUNCTIONS`, which the builder does not look into."""
    if not FUNCTIONS[function].accepts(types := [arg.dtype for arg in args]):
        raise TypeError(f"{function} of {', '.join(map(str, types))}")
    return intern(function, FUNCTIONS[function].result or args[0].dtype, args)


def wrap_index(index: Expr, size: Expr) -> Expr:
    """A tensor's element as a position: negative counts from the end; out of range gives 0."""
    return intern("wrap_index", INDEX, (index, size), None, (0, max(size.hi - 1, 0)))


def product(factors: Iterable[Expr]) -> Expr:
    return reduce(indexing.mul, factors, ONE)


def named(name: str, size: Expr) -> Expr:
    """`size` as one atom, which is shown by its name and computed once."""
    if size.size <= 2 or size.op == "named":
        return size
    return intern("named", INDEX, (size,), name, (size.lo, size.hi))


def pow2(exponent: Expr) -> Expr:
    if exponent.is_const:
        return const(1 << exponent.lo)
    return intern("pow2", INDEX, (exponent,), None, (1, 1 << min(exponent.hi, 62)))


def ceil_log2(size: Expr) -> Expr:
    """The least `k >= 0` with `2**k >= size`."""
    if size.op == "named" and size.args[0].op == "pow2":
        size = size.args[0]
    lowest, highest = (max(bound - 1, 0).bit_length() for bound in (size.lo, size.hi))
    if size.op == "pow2" or lowest == highest:
        return size.args[0] if size.op == "pow2" else const(lowest)
    return intern("ceil_log2", INDEX, (size,), None, (lowest, highest))


def xor(a: Expr, b: Expr) -> Expr:
    """Of indices that are not negative."""
    _expect("xor", INDEX, a, b)
    if a.is_const and b.is_const:
        return const(a.lo ^ b.lo)
    if _is(a, 0) or _is(b, 0):
        return a + b
    return intern("xor", INDEX, (a, b), None, (0, (1 << max(a.hi, b.hi).bit_length()) - 1))


def swizzle(row: Expr, column: Expr, width: int) -> Expr:
    """The place of (row, column) in a tile where neither rows nor columns share memory banks."""
    if width & (width - 1):
        raise ValueError(f"a swizzled tile's width must be a power of two, not {width}")
    return row * width + xor(column, row % width)
