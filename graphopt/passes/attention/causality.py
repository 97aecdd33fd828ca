"""Proving that a bias hides each query's future. The names of dims play no part in it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from graphopt.ir import scalar as sc
from graphopt.ir.node import Value
from graphopt.ir.operators import NotKnown, known
from graphopt.passes.attention.elements import Elements, Span, span_of
from graphopt.passes.attention.sizes import size_cases
from graphopt.passes.rewriter import need


@dataclass(frozen=True)
class Triangles:
    """What a bias holds for the keys up to a query's own, for its own, and for the later ones."""

    past: Span
    own: Span
    future: Span


def triangles(bias: Value, *, cached: bool) -> Triangles | None:
    """The queries are the last of the keys if `cached`, and otherwise the very same."""
    past, own, future = list[Span](), list[Span](), list[Span]()
    place, gap = sc.dim("place"), sc.dim("gap")
    try:
        for case in size_cases(known(bias.shape)[-2]):
            elements = Elements(case)
            if (queries := elements.sized(known(bias.shape)[-2])) is sc.ZERO:
                continue
            *lead, _, keys = elements.shape(bias)
            earlier = keys - queries if cached else sc.ZERO
            need(sc.is_nonnegative(earlier))
            regions = [(past, place + gap - earlier, place), (own, place, place + earlier)]
            if queries is not sc.ONE:
                regions.append((future, place, place + earlier + gap + 1))
            for spans, query, key in regions:
                index = (*map(elements.somewhere, lead), query, key)
                spans.append(span_of(elements.at(bias, index)))
    except (NotKnown, ZeroDivisionError):
        return None
    return Triangles(*(reduce(Span.join, each) for each in (past, own, future))) if future else None
