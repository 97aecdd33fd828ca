"""The canonical form of index expressions: a sum of products of atoms, with its range."""

from __future__ import annotations

import math
from collections.abc import Iterable

from graphopt.ir.dtypes import INDEX
from graphopt.ir.scalar.expr import Expr, Monomial, Terms, by_rank, const, intern


def terms_of(expr: Expr) -> Terms:
    """Coefficient by monomial; the constant term's monomial is empty. Do not modify it."""
    if expr.terms is not None:
        return expr.terms
    if expr.op == "const":
        return {(): expr.lo} if expr.lo else {}
    return {(expr,): 1}


def from_terms(terms: Terms) -> Expr:
    ordered = sorted((m for m, c in terms.items() if m and c), key=lambda m: [a.rank for a in m])
    offset = terms.get((), 0)
    if not ordered:
        return const(offset)
    products = tuple(_product(monomial) for monomial in ordered)
    scales = tuple(terms[monomial] for monomial in ordered)
    if scales == (1,) and not offset:
        return products[0]
    ends = [sorted((c * p.lo, c * p.hi)) for c, p in zip(scales, products, strict=True)]
    bounds = (offset + sum(lo for lo, _ in ends), offset + sum(hi for _, hi in ends))
    kept = dict(zip(ordered, scales, strict=True)) | ({(): offset} if offset else {})
    return intern("sum", INDEX, products, (*scales, offset), bounds, kept)


def _product(atoms: Monomial) -> Expr:
    if len(atoms) == 1:
        return atoms[0]
    lo = hi = 1
    for atom in atoms:
        corners = (lo * atom.lo, lo * atom.hi, hi * atom.lo, hi * atom.hi)
        lo, hi = min(corners), max(corners)
    return intern("product", INDEX, atoms, None, (lo, hi), {atoms: 1})


def total(parts: Iterable[Terms]) -> Terms:
    result: Terms = {}
    for part in parts:
        for monomial, coefficient in part.items():
            result[monomial] = result.get(monomial, 0) + coefficient
    return {monomial: c for monomial, c in result.items() if c}


def scaled(terms: Terms, factor: int) -> Terms:
    return {monomial: coefficient * factor for monomial, coefficient in terms.items()}


def times(left: Terms, right: Terms) -> Terms:
    return total(
        {tuple(sorted(a + b, key=by_rank)): c * d}
        for a, c in left.items()
        for b, d in right.items()
    )


def content(terms: Terms) -> int:
    """The greatest constant that divides the polynomial."""
    return math.gcd(*terms.values())


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial / factors`, if it divides."""
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def pull_multiples(numerator: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    """(q, r) with `numerator = q * divisor + r`, taking only multiples that are wholly there."""
    lead = max(divisor, key=len)
    quotient: Terms = {}
    rest = numerator
    for monomial in numerator:
        coefficient, factor = rest.get(monomial, 0), without(monomial, lead)
        if not coefficient or factor is None or coefficient % divisor[lead]:
            continue
        step = {factor: coefficient // divisor[lead]}
        multiple = times(step, divisor)
        if all(part in rest for part in multiple):
            quotient, rest = total((quotient, step)), total((rest, scaled(multiple, -1)))
    return quotient, rest


def coefficient_of(expr: Expr, variable: Expr) -> Expr | None:
    """`c` if `expr = c * variable + rest`, where neither c nor rest depends on the variable."""
    found: Terms = {}
    for monomial, coefficient in terms_of(expr).items():
        if any(variable in atom.free for atom in monomial):
            others = without(monomial, (variable,))
            if others is None or any(variable in atom.free for atom in others):
                return None
            found[others] = coefficient
    return from_terms(found)
