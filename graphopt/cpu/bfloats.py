"""A product of floats as one of bfloat16 terms, for the instructions that multiply those.

Under `--precision bf16` a float is rounded to one term. Otherwise it is split into two, high and
low, and the product of the two low ones is left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphopt.cpu import schedules
from graphopt.cpu.operands import Product
from graphopt.cpu.targets import LANES
from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import Buffer, check, extent, is_in_memory, load
from graphopt.fusion.decompose.words import Word
from graphopt.fusion.plan.factors import Term
from graphopt.fusion.plan.nest import NestBuilder
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import BFLOAT16, FLOAT32, INT32
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr

_GROUP = LANES * Word.BFLOATS.elements
_HIGH, _LOW = range(2)
# Of a row's largest element. Beyond these, a term would be flushed to zero, or be infinite.
_LEAST_PEAK, _MOST_PEAK = 1e-20, 1e30


def can_convert(product: Product) -> bool:
    """Whether it multiplies rows that lie in memory, in whole groups, by a packed weight."""
    left, depth = product.term.left, product.nest.columns[-1]
    if product.term.word is not Word.FLOAT or product.is_depthwise or not product.is_in_panels:
        return False
    if not is_in_memory(left) or not extent(depth).is_const or product.repeat is not None:
        return False
    is_aligned = (left.offset - depth) % extent(depth) is sc.ZERO
    return is_aligned and extent(depth) % _GROUP is sc.ZERO and depth not in product.term.live.free


def _terms(product: Product, is_split: bool) -> Sequence[tuple[int, int]]:
    """Which term of the rows meets which of the weight."""
    if not is_split:
        return [(_HIGH, _HIGH)]
    is_exact = known(product.weight).dtype is BFLOAT16
    return [(_HIGH, _HIGH), (_LOW, _HIGH), *[(_HIGH, _LOW)] * (not is_exact)]


def _word(factor: Expr, depth: Expr, start: Expr, term: int) -> Expr:
    halves = [sc.substitute(factor, {depth: start + part * LANES}) for part in range(2)]
    kept = halves if term == _HIGH else [sc.call("bfloat_rest", half) for half in halves]
    return sc.call("bfloat_pair", *kept)


def in_bfloats(product: Product, is_split: bool) -> tuple[Schedule, Product]:
    """The launch that converts the rows, and the product of those."""
    (left, right, *_), nest, terms = product.term, product.nest, _terms(product, is_split)
    *outer, depth = nest.columns
    group, place = (
        sc.position("group", extent(depth) // _GROUP),
        sc.position("place", sc.const(LANES)),
    )
    which, start = sc.position("term", sc.const(len(terms))), group * _GROUP + place
    source, first = left.buffer, left.offset - depth
    words = Buffer(
        sc.symbol(f"{source.name}_bfloats", INT32), product.sizes[source] // 2 * len(terms)
    )

    def word_at(row_start: Expr, term: Expr | int) -> Expr:
        return (row_start // _GROUP * len(terms) + group * len(terms) + term) * LANES + place

    row = sc.position("row", product.sizes[source] // extent(depth))
    element = load(source, row * extent(depth) + depth)
    rows = NestBuilder([row], tuple(axis for axis in (group, place) if axis is not sc.ZERO))
    for number, (term, _) in enumerate(terms):
        rows.store(words, word_at(row * extent(depth), number), _word(element, depth, start, term))
    if is_split:
        _require_ordinary(rows, [sc.substitute(element, {depth: start + n}) for n in (0, LANES)])
    conversion = schedules.inner_reduction(rows.built())
    conversion.name, conversion.may_give_up = "rows in bfloat16", is_split

    weight = _word(right, depth, start, _HIGH)
    if terms[-1][1] == _LOW:
        weight = sc.where(which < len(terms) - 1, weight, _word(right, depth, start, _LOW))
    value = sc.call("bfloat_product", load(words.symbol, word_at(first, which)), weight)
    if product.term.live is not sc.TRUE:
        value = sc.call("zero_unless", value, product.term.live)
    columns = tuple(axis for axis in (*outer, group, which, place) if axis is not sc.ZERO)
    sums, *stores = nest.stages
    axes = (*(axis for axis in sums.axes if axis not in nest.columns), *columns)
    stages = (replace(sums, values=(value,), axes=axes, reduced=columns), *stores)
    converted = replace(nest, columns=columns, stages=stages)
    return conversion, replace(product, nest=converted, term=known(Term.of(value)), terms=which)


def _require_ordinary(rows: NestBuilder, elements: Sequence[Expr]) -> None:
    peak = rows.reduce("peak", reducers.MAX, sc.maximum(*(sc.call("abs", x) for x in elements)))
    is_ordinary = (peak < _MOST_PEAK) & ((peak > _LEAST_PEAK) | sc.eq(peak, 0))
    rows.by_row("is_ordinary", sc.cast(check(is_ordinary, sc.TRUE), FLOAT32))
