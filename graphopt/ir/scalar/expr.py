"""Interned scalar expressions: equal structure means the same object."""

from __future__ import annotations

import math
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from graphopt.ir.dtypes import BOOL, INDEX, DType

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Expr | Number"
Monomial: TypeAlias = "tuple[Expr, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

UNBOUNDED = 1 << 200
MAX_DIM = 1 << 48
# For a pure function of expressions. Kernels of one model repeat most of their index arithmetic.
remembered = lru_cache(maxsize=1 << 15)


class Expr:
    """An operation on scalars. Build one through `graphopt.ir.scalar`, which simplifies.

    An index expression lies in `lo..hi`. `free` holds the symbols that the value depends on;
    `rank` orders expressions in the same way in every process.
    """

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    value: object
    lo: int
    hi: int
    size: int
    free: frozenset[Expr]
    rank: tuple[int, str, int]
    terms: Terms | None  # of a sum or a product: coefficient by monomial

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    @property
    def number(self) -> Number:
        if self.op != "const":
            raise ValueError(f"{self} is not a constant")
        assert isinstance(self.value, bool | int | float)
        return self.value

    @property
    def name(self) -> str:
        return self.rank[1]

    @property
    def static(self) -> int | None:
        """The value of an index expression, if it has only one."""
        return self.lo if self.op == "const" and self.dtype is INDEX else None

    @property
    def operand(self) -> Expr:
        """Of an operation that has just one."""
        (only,) = self.args
        return only

    @property
    def buffer(self) -> Expr:
        """A load reads this at its `offset`, wherever its `guard` holds."""
        return self._of_load(0)

    @property
    def offset(self) -> Expr:
        return self._of_load(1)

    @property
    def guard(self) -> Expr:
        return self._of_load(2)

    def _of_load(self, place: int) -> Expr:
        if self.op != "load":
            raise ValueError(f"{self} is not a load")
        return self.args[place]

    def __int__(self) -> int:
        return int(self.number)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value: compare it with TRUE or FALSE")

    def __repr__(self) -> str:
        return text.show(self)

    def __add__(self, other: Operand) -> Expr:
        return builder.add(self, other)

    def __sub__(self, other: Operand) -> Expr:
        return builder.sub(self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return builder.sub(other, self)

    def __mul__(self, other: Operand) -> Expr:
        return builder.mul(self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return builder.div(self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return builder.div(other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return builder.floordiv(self, other)

    def __rfloordiv__(self, other: Operand) -> Expr:
        return builder.floordiv(other, self)

    def __mod__(self, other: Operand) -> Expr:
        return builder.mod(self, other)

    def __neg__(self) -> Expr:
        return builder.neg(self)

    def __invert__(self) -> Expr:
        return builder.not_(self)

    def __and__(self, other: Expr) -> Expr:
        return builder.and_(self, other)

    def __or__(self, other: Expr) -> Expr:
        return builder.or_(self, other)

    def __lt__(self, other: Operand) -> Expr:
        return builder.lt(self, other)

    def __le__(self, other: Operand) -> Expr:
        return builder.le(self, other)

    def __gt__(self, other: Operand) -> Expr:
        return builder.lt(other, self)

    def __ge__(self, other: Operand) -> Expr:
        return builder.le(other, self)

    __radd__ = __add__
    __rmul__ = __mul__


_interned: weakref.WeakValueDictionary[object, Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()
_NO_SYMBOLS: frozenset[Expr] = frozenset()


def intern(
    op: str,
    dtype: DType,
    args: tuple[Expr, ...] = (),
    value: object = None,
    bounds: tuple[int, int] = (-UNBOUNDED, UNBOUNDED),
    terms: Terms | None = None,
) -> Expr:
    """The one expression with these parts, as given."""
    # By text, floats tell 0.0 from -0.0 and a NaN finds itself.
    key = (op, dtype, args, repr(value) if isinstance(value, float) else value, bounds)
    if (found := _interned.get(key)) is not None:
        return found
    made = Expr()
    made.op, made.dtype, made.args, made.value, made.terms = op, dtype, args, value, terms
    made.lo, made.hi = bounds
    digest = zlib.crc32(f"{op}{dtype.code}{value!r}".encode())
    digest = hash((digest, *(arg.rank[2] for arg in args)))
    if op == "symbol":
        made.size, made.free = 1, frozenset((made,))
        made.rank = (1, str(value), digest)
    else:
        made.size = 1 + sum(arg.size for arg in args)
        made.free = _NO_SYMBOLS.union(*(arg.free for arg in args))
        made.rank = (made.size, args[0].rank[1] if args else "", digest)
    with _interning:
        return _interned.setdefault(key, made)


def by_rank(expr: Expr) -> tuple[int, str, int]:
    return expr.rank


@remembered
def _index(value: int) -> Expr:
    return intern("const", INDEX, value=value, bounds=(value, value))


def const(value: Number, dtype: DType = INDEX) -> Expr:
    """`value` rounded or wrapped into `dtype`."""
    if dtype is INDEX:
        return _index(int(value))
    if dtype is BOOL:
        return intern("const", BOOL, value=bool(value))
    if dtype.is_integer:
        lowest = dtype.limits[0]
        return intern("const", dtype, value=(int(value) - lowest) % (1 << dtype.bits) + lowest)
    with np.errstate(over="ignore"):
        rounded = float(np.array(value).astype(dtype.numpy))
    return intern("const", dtype, value=math.nan if math.isnan(rounded) else rounded)


def symbol(name: str, dtype: DType = INDEX, lo: int = -UNBOUNDED, hi: int = UNBOUNDED) -> Expr:
    return intern("symbol", dtype, value=name, bounds=(lo, hi))


def dim(name: str) -> Expr:
    """A size known only at run time. It can be 0."""
    return symbol(name, INDEX, 0, MAX_DIM)


def position(name: str, extent: Expr) -> Expr:
    """A symbol that ranges over `0 <= i < extent`."""
    if extent is ONE:
        return ZERO
    return intern("symbol", INDEX, (extent,), name, (0, max(0, extent.hi - 1)))


def is_position(expr: Expr) -> bool:
    return expr.op == "symbol" and bool(expr.args)


def is_dim(expr: Expr) -> bool:
    return expr.op == "symbol" and not expr.args and expr.hi == MAX_DIM


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Each distinct subexpression once, operands first."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, ready = stack.pop()
        if ready:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            if expr.op != "symbol":
                stack.extend((arg, False) for arg in reversed(expr.args))


ZERO, ONE = const(0), const(1)
FALSE, TRUE = const(False, BOOL), const(True, BOOL)

# The operators above delegate to modules that are themselves built on Expr.
from graphopt.ir.scalar import builder, text  # noqa: E402
