"""A layer's masks as one additive bias that is safe to hand to any attention kernel.

Kernels disagree on a row in which every key is masked: they give NaN, zeros, or a softmax of
scores that the original lost to rounding. So where the original loses the scores, the row's bias
is shifted to peak at 0, and its query is zeroed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphopt.ir import dtypes
from graphopt.ir.attention import require
from graphopt.ir.dtypes import DType
from graphopt.ir.node import Value, upstream
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.scalar import Expr
from graphopt.passes.attention.causality import triangles
from graphopt.passes.attention.elements import NOUGHT, Elements, Span, span_of
from graphopt.passes.attention.layouts import SWAP, Operands
from graphopt.passes.attention.matching import Bias, Fill, Mask, MaskedAttention
from graphopt.passes.attention.padding import same_for_all_queries
from graphopt.passes.attention.sizes import is_unstretched
from graphopt.passes.rewriter import Rewriter

# CUDA's kernels multiply by log2(e), which must not overflow.
FLOORS = {dtypes.FLOAT16: -65504.0, dtypes.FLOAT32: -2e38}
_HIDING = -1e4  # a score that is this far below another gets no weight beside it
_HIDING_ANYTHING = {dtypes.FLOAT16: -65504.0, dtypes.FLOAT32: -1e30}  # such as a mark for no data
_SWALLOWING_FILL = -1e9  # in float32, adding this is as good as filling with it
_SWALLOWING_BIAS = 2.0**30  # from here on, a float32 rounds away any score under 64
_SCORE = 3.0  # a float16 row whose largest bias swallows this much has lost its scores


@dataclass(frozen=True)
class Prepared:
    """`bias` is [batch, heads, queries, keys], the others [batch, queries, heads, 1], or 1s."""

    bias: Value
    query_gain: Value
    has_keys: Value | None  # where it is false, the result is 0
    has_readers: Value | None  # [batch, keys, heads, 1]: false for a key that fills hide from all


def _bounds(value: Value) -> Span:
    return span_of(Elements().anywhere(value))


def _comes_from_a_product(term: Value) -> bool:
    """Such a bias is as large as the scores and is new in each layer: a fused Softmax suits it."""
    cone = upstream([term.node], lambda n: n.kind != "MatMul" and n.out.type.values is None)
    return term.kind == "MatMul" or any(v.kind == "MatMul" for node in cone for v in node.operands)


def _fits(number: float, dtype: DType) -> bool:
    return abs(number) <= float(np.finfo(dtype.numpy).max)


def _combined(masks: Sequence[Mask], dtype: DType, rw: Rewriter) -> Value:
    """What the masks make of scores that are all 0."""
    # A fill leaves no trace of a score. Adding it does the same only if it swallows the score,
    # or if there are no other masks, so that a row is filled wholly or has real scores.
    only_fills = all(isinstance(mask, Fill) and mask.number == masks[0].number for mask in masks)
    swallowing = _SWALLOWING_FILL if dtype is dtypes.FLOAT32 else -math.inf
    bias = zero = rw.literal(0, dtype)
    for mask in masks:
        fits = math.isinf(mask.number) or _fits(mask.number, dtype)
        require(fits, "a scale after a mask takes it past its type's range")
        if isinstance(mask, Bias):
            require(not _comes_from_a_product(mask.term), "a bias comes from a matrix product")
            term = rw.make("Mul", mask.term, rw.literal(mask.number, dtype))
            bias = term if bias == zero else rw.make("Add", bias, term)
            continue
        hides = mask.number <= (_HIDING if only_fills else swallowing)
        require(hides, f"its scores are filled or floored with {mask.number:g}, which is too mild")
        number = rw.literal(-math.inf if only_fills else mask.number, dtype)
        if isinstance(mask, Fill):
            bias = rw.make("Where", mask.condition, *(bias, number)[:: 1 if mask.kept else -1])
        else:
            bias = rw.make("Max", bias, number)
    return bias


@dataclass(eq=False)
class Masking:
    """`bias` is [batch, heads, queries, keys], or 1s."""

    bias: Value
    masks: Sequence[Mask]  # less those that are 0 everywhere
    zeroes_nan: bool
    hiding: float  # from here down, a bias leaves a key no weight
    rw: Rewriter

    @staticmethod
    def of(
        attention: MaskedAttention, has_own_keys: bool, queries: Expr, rw: Rewriter
    ) -> Masking | None:
        """Keys that a model does not project itself may hold any number."""
        if not attention.masks:
            return None
        masks = [m for m in attention.masks if not isinstance(m, Bias) or any(_bounds(m.term))]
        bias = _combined(masks or attention.masks, attention.value.source.dtype, rw)
        with suppress(NotKnown):
            bias = same_for_all_queries(bias, queries, rw)
        rank = known(bias.type.rank)
        axes = [1] if rank == 3 and len(attention.lead) == 1 else range(4 - rank)
        bias = rw.with_axes("Unsqueeze", bias, axes) if axes else bias
        hiding = _HIDING if has_own_keys else _HIDING_ANYTHING[bias.dtype]
        return Masking(bias, masks, attention.zeroes_nan, hiding, rw)

    def is_void(self, operands: Operands) -> bool:
        """Whether the masks change neither a score nor the number of rows."""
        pairs = zip(known(operands.query.shape)[:3], known(self.bias.shape), strict=False)
        return self._span == NOUGHT and all(is_unstretched(size, by) for size, by in pairs)

    @cached_property
    def _span(self) -> Span:
        return _bounds(self.bias)

    @cached_property
    def is_only_causal(self) -> bool:
        found = triangles(self.bias, cached=True)
        return found is not None and found.past == NOUGHT and found.future.high <= self.hiding

    @cached_property
    def hides_the_future(self) -> bool:
        """In every row. Under a finite mask, a query that sees no key attends to later ones too."""
        if (found := triangles(self.bias, cached=False)) is None:
            return False
        if found.future.high == -math.inf and not self._stays_finite:
            return True
        return found.future.high - found.own.low <= self.hiding

    @cached_property
    def _stays_finite(self) -> bool:
        """Whether it is plain that the original's softmax meets no infinity."""
        terms = [mask for mask in self.masks if isinstance(mask, Bias)]
        if len(terms) > 1 or (terms and self.masks[0] is not terms[0]):  # a sum may overflow
            return False
        bounds = [bound * term.number for term in terms for bound in _bounds(term.term)]
        numbers = (*bounds, *(mask.number for mask in self.masks))
        return all(_fits(number, self.bias.dtype) for number in numbers)

    def _has_readers(self) -> Value | None:
        rw, fills = self.rw, [mask.number for mask in self.masks if isinstance(mask, Fill)]
        if not fills:
            return None
        highest = rw.with_axes("ReduceMax", self.bias, [2], keepdims=1)
        by_key = rw.make("Transpose", highest, perm=(0, 3, 1, 2))
        return rw.make("Greater", by_key, rw.literal(max(fills), self.bias.dtype))

    @cached_property
    def prepared(self) -> Prepared:
        rw, bias, dtype = self.rw, self.bias, self.bias.dtype
        zero, one = rw.literal(0, dtype), rw.literal(1, dtype)
        peak = shift = rw.with_axes("ReduceMax", bias, [3], keepdims=1)
        if dtype is dtypes.FLOAT16:
            # Worked out at run time, since a provider may add float16 in float32 and lose nothing.
            left = rw.make("Sub", rw.make("Add", peak, rw.literal(_SCORE, dtype)), peak)
            is_live = rw.make("Greater", left, zero)
        else:
            fills = (-mask.number for mask in self.masks if not isinstance(mask, Bias))
            limit = min([_SWALLOWING_BIAS, *fills])
            is_live = rw.make("Less", rw.make("Abs", peak), rw.literal(limit, dtype))
            # A kernel that adds the same float32 rounds away the same digits of the scores.
            shift = rw.make("Where", is_live, zero, peak)
        level = rw.make("Where", rw.make("Equal", bias, shift), zero, rw.make("Sub", bias, shift))
        safe = rw.make("Max", level, rw.literal(FLOORS[dtype], dtype))

        def by_query(value: Value) -> Value:
            return rw.make("Transpose", value, perm=SWAP)

        gain, has_readers = by_query(rw.make("Where", is_live, one, zero)), self._has_readers()
        if self._stays_finite:
            return Prepared(safe, gain, None, has_readers)
        zero_or_nan = rw.make("Mul", peak, zero)  # NaN where the original's softmax is
        if self.zeroes_nan:
            return Prepared(safe, gain, by_query(rw.make("Equal", zero_or_nan, zero)), has_readers)
        return Prepared(
            safe, by_query(rw.make("Where", is_live, one, zero_or_nan)), None, has_readers
        )
