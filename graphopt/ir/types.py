"""The types of values: tensors with symbolic dims, sequences, and all the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import UNKNOWN, DType
from graphopt.ir.scalar import Expr

Shape: TypeAlias = tuple[Expr, ...]

MAX_RANK = 64  # NumPy's own
MAX_TRACKED_ELEMENTS = 64
_MAX_DIM_SIZE = 200
_serial = itertools.count()


@dataclass(frozen=True, slots=True)
class Type:
    """What is proved about a value. All of it may be unknown.

    `values` are the row-major elements of a small integer or bool tensor, in terms of dims.
    For a sequence, `dtype` is that of its tensors.
    """

    dtype: DType = UNKNOWN
    shape: Shape | None = None
    values: Shape | None = None
    is_sequence: bool = False

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        return None if self.shape is None else static(self.shape)

    def __str__(self) -> str:
        if self.is_sequence:
            return f"sequence({self.dtype})"
        dims = "*" if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.dtype}[{dims}]"


def static(exprs: Iterable[Expr]) -> tuple[int, ...] | None:
    """The expressions as integers, if all are constants."""
    exprs = tuple(exprs)
    return tuple(map(int, exprs)) if all(expr.is_const for expr in exprs) else None


def shape_of(sizes: Iterable[int]) -> Shape:
    return tuple(map(sc.const, sizes))


def fresh_dim() -> Expr:
    """A size that nothing else is known to equal."""
    return sc.dim(f"?{next(_serial):09}")


def fresh_shape(rank: int) -> Shape:
    return tuple(fresh_dim() for _ in range(rank))


def bounded(dim: Expr) -> Expr:
    """Forget a dim's formula once it is too long to be of use: graphs can be very deep."""
    return dim if dim.size <= _MAX_DIM_SIZE else fresh_dim()


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(sc.ONE,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(
        dims[0] if len(set(dims)) == 1 else sc.broadcast(*dims)
        for dims in zip(*padded, strict=True)
    )


def join(a: Type, b: Type) -> Type:
    """What holds of a value that has either type."""
    if a == b:
        return a
    dtype = a.dtype if a.dtype is not UNKNOWN else b.dtype
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Type(dtype, is_sequence=a.is_sequence or b.is_sequence)
    pairs = zip(a.shape, b.shape, strict=True)
    return Type(dtype, tuple(x if x is y else fresh_dim() for x, y in pairs))


def input_dim(label: str, number: int) -> Expr:
    """The size of one axis of one input.

    Each axis gets a symbol of its own: onnxruntime does not check that dims of one name agree.
    """
    return sc.dim(f"{label}#{number}")


def input_number(symbol: Expr) -> int | None:
    _, mark, number = symbol.name.rpartition("#")
    return int(number) if mark else None


def input_label(symbol: Expr) -> str:
    return symbol.name.rpartition("#")[0]


def likely(size: Expr) -> Expr:
    """A size as it would be if input dims of one name were equal, none 0, and none broadcast."""

    def doubt(member: Expr) -> tuple[bool, int, list[int]]:
        numbers = sorted(input_number(symbol) or 0 for symbol in member.free)
        return not all(map(input_label, member.free)), member.size, numbers

    def likeliest(expr: Expr) -> Expr:
        if expr.op == "broadcast":
            return min(expr.args, key=doubt)
        return expr.args[2] if expr.op == "where" and expr.args[0].op == "zero" else expr

    named = {symbol: sc.dim(label) for symbol in size.free if (label := input_label(symbol))}
    try:
        return sc.substitute(sc.Rewrite({}, likeliest)(size), named)
    except ZeroDivisionError:
        return size


def agreed(dims: Iterable[Expr]) -> Expr:
    """One of some dims that an operator requires to be equal.

    It is the one nearest the first input, so that all layers settle on the same expression.
    """

    def distance(dim: Expr) -> tuple[float, int]:
        numbers = [input_number(symbol) for symbol in dim.free]
        return min((math.inf if n is None else n for n in numbers), default=-1), dim.size

    return min(dims, key=distance)
