"""The table of reducers: associative operations with an identity, on a tuple of values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32, DType
from graphopt.ir.scalar import Expr

State: TypeAlias = tuple[Expr, ...]


@dataclass(frozen=True)
class Reducer:
    name: str
    start: Callable[[DType], tuple[sc.Number, ...]]
    combine: Callable[[State, State], State]
    update: Callable[[State, Expr], State] | None = None  # for one element, if that is no state
    finish: Callable[[State], Expr] = lambda state: state[0]

    def identity(self, dtype: DType) -> State:
        return tuple(sc.const(part, dtype) for part in self.start(dtype))

    def absorb(self, state: State, given: State) -> State:
        """Take in one element, or the state of a partial reduction."""
        if self.update is not None and len(given) < len(state):
            return self.update(state, given[0])
        return self.combine(state, given)


def _plain(
    name: str, start: Callable[[DType], sc.Number], combine: Callable[[Expr, Expr], Expr]
) -> Reducer:
    return Reducer(name, lambda dtype: (start(dtype),), lambda a, b: (combine(a[0], b[0]),))


SUM = _plain("sum", lambda _: 0, sc.add)
MMA = _plain("mma", lambda _: 0, sc.add)  # the sum of a matrix product, whose terms are a * b
PRODUCT = _plain("product", lambda _: 1, sc.mul)
MAX = _plain("max", lambda t: -math.inf if t.is_float else t.limits[0], sc.maximum)
MIN = _plain("min", lambda t: math.inf if t.is_float else t.limits[1], sc.minimum)


def _welford_update(state: State, x: Expr) -> State:
    mean, m2, count = state
    delta = x - mean
    share = sc.call("quick_reciprocal", count + 1) if x.dtype is FLOAT32 else 1 / (count + 1)
    moved = mean + delta * share
    return moved, m2 + delta * (x - moved), count + 1


def _welford_combine(a: State, b: State) -> State:
    count, delta = a[2] + b[2], b[0] - a[0]
    shift = delta * (b[2] / sc.maximum(count, 1))
    return a[0] + shift, a[1] + b[1] + delta * a[2] * shift, count


# sum((x - mean(x)) ** 2) in one pass, from (mean, M2, count).
WELFORD = Reducer("welford", lambda _: (0, 0, 0), _welford_combine, _welford_update, lambda s: s[1])


def softmax_exp(gap: Expr) -> Expr:
    """exp(x - max). The quick form errs no more than the subtraction has already."""
    return sc.call("quick_exp" if gap.dtype is FLOAT32 else "exp", gap)


def _softmax_combine(a: State, b: State) -> State:
    rises = a[0] < b[0]
    gap = sc.where(sc.eq(a[0], b[0]), 0, -sc.call("abs", a[0] - b[0]))  # not -inf - -inf
    lower, higher = sc.where(rises, a[1], b[1]), sc.where(rises, b[1], a[1])
    return sc.where(rises, b[0], a[0]), lower * softmax_exp(gap) + higher


# sum(exp(x - max(x))) in one pass, from (max, sum). An infinite max gives NaN, as two passes do.
ONLINE_SOFTMAX = Reducer(
    "online softmax",
    lambda _: (-math.inf, 0),
    _softmax_combine,
    lambda state, x: _softmax_combine(state, (x, sc.const(1, x.dtype))),
    lambda state: state[1] + (state[0] - state[0]),
)


def _attention_combine(a: State, b: State) -> State:
    peak = sc.maximum(a[0], b[0])
    left, right = softmax_exp(a[0] - peak), softmax_exp(b[0] - peak)
    return peak, a[1] * left + b[1] * right, a[2] * left + b[2] * right


def _attention(name: str, finish: Callable[[State], Expr]) -> Reducer:
    """sum(softmax(x) * v), from (max, sum of powers, sum of powers * v). The max is never -inf."""
    return Reducer(name, lambda dtype: (-dtype.largest, 0, 0), _attention_combine, finish=finish)


ATTENTION = _attention("attention", lambda state: state[2] / state[1])
# For a softmax whose NaNs are replaced by 0, as in a row with no finite score.
GUARDED_ATTENTION = _attention("attention", lambda s: sc.where(s[1] > 0, s[2] / s[1], 0))
# For one that gives 0 only in such a row, and lets any other NaN through.
SPARING_ATTENTION = _attention("attention", lambda s: sc.where(sc.eq(s[1], 0), 0, s[2] / s[1]))
ATTENTIONS = (ATTENTION, GUARDED_ATTENTION, SPARING_ATTENTION)
