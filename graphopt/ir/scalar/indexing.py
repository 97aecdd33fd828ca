"""Index arithmetic that simplifies with known ranges and divisibility.

Division floors. A divisor is taken to be non-zero: graphopt divides by a dim only where a zero
makes the model fail or leaves a loop with nothing to do.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from graphopt.ir.dtypes import BOOL, INDEX
from graphopt.ir.scalar.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Terms,
    by_rank,
    const,
    intern,
    is_dim,
    is_position,
    remembered,
)
from graphopt.ir.scalar.polynomial import (
    content,
    from_terms,
    pull_multiples,
    scaled,
    terms_of,
    times,
    total,
    without,
)


def add_all(parts: Iterable[Expr]) -> Expr:
    terms = total(map(terms_of, parts))
    while (rejoined := _rejoin(terms)) is not None:
        terms = rejoined
    return from_terms(terms)


@remembered
def add(a: Expr, b: Expr) -> Expr:
    return add_all((a, b))


@remembered
def mul(a: Expr, b: Expr) -> Expr:
    return from_terms(times(terms_of(a), terms_of(b)))


@remembered
def sub(a: Expr, b: Expr) -> Expr:
    return add(a, mul(b, const(-1)))


def _rejoin(terms: Terms) -> Terms | None:
    """Undo one division: x%n + n*(x//n) = x, and x%n + n*(x//n % m) = x % (n*m)."""
    remainders = [(m, atom) for m in terms for atom in m if atom.op == "mod"]
    for monomial, low in remainders:
        x, n = low.args
        scale = {without(monomial, (low,)) or (): terms[monomial]}
        quotient = floordiv(x, n)
        candidates = [(quotient, x)] + [
            (high, mod(x, mul(n, high.args[1])))
            for _, high in remainders
            if high is not low and high.args[1].lo >= 0 and mod(quotient, high.args[1]) is high
        ]
        for high, whole in candidates:
            partner = times(scale, terms_of(mul(high, n)))
            if partner and all(terms.get(m) == c for m, c in partner.items()):
                gone = scaled(total(({monomial: terms[monomial]}, partner)), -1)
                return total((terms, gone, times(scale, terms_of(whole))))
    return None


def _coarsenings(terms: Terms, modulus: int) -> Iterator[tuple[int, Expr, Expr]]:
    """Each (g, q, r) with `terms = g*q + r`, `0 <= r < g`, and g > 1 dividing `modulus`."""
    ordered = sorted((m for m in terms if m), key=lambda m: abs(terms[m]))
    for cut in reversed(range(len(ordered))):
        grain = math.gcd(modulus, *(terms[m] for m in ordered[cut:]))
        if grain > 1:
            small = from_terms({m: terms[m] for m in ordered[:cut]} | {(): terms.get((), 0)})
            if (carry := small.lo // grain) == small.hi // grain:
                large = {m: terms[m] // grain for m in ordered[cut:]} | {(): carry}
                yield grain, from_terms(large), add(small, const(-carry * grain))


def _reduce(a: Expr, n: Expr) -> tuple[Expr, Expr]:
    """(q, r) with `a = q*n + r`, and r as simple as its range allows."""
    whole, rest = map(from_terms, pull_multiples(terms_of(a), terms_of(n)))
    if n.is_const and rest.lo // n.lo == rest.hi // n.lo:
        return add(whole, const(rest.lo // n.lo)), add(rest, const(-(rest.lo // n.lo) * n.lo))
    if rest.is_const and rest.lo == -1:
        return sub(whole, ONE), sub(n, ONE)
    if rest.lo < 0 <= a.lo:
        return ZERO, a  # a numerator that cannot be negative divides faster
    return whole, rest


def _is_remainder(rest: Expr, n: Expr) -> bool:
    return rest is ZERO or (is_nonnegative(rest) and is_nonnegative(sub(sub(n, ONE), rest)))


def _common_dims(rest: Expr, n: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """As `_coarsenings`, for a grain that is one of the dims of which `n` is a product."""
    for grain in next(iter(terms_of(n))) if len(terms_of(n)) == 1 and not is_dim(n) else ():
        if is_dim(grain):
            coarse, fine = map(from_terms, pull_multiples(terms_of(rest), terms_of(grain)))
            if coarse is not ZERO and _is_remainder(fine, grain):
                yield grain, coarse, fine


@remembered
def floordiv(a: Expr, n: Expr) -> Expr:
    if n is ZERO:
        raise ZeroDivisionError("an index is divided by zero")
    if n.is_const and n.lo < 0:
        return floordiv(mul(a, const(-1)), const(-n.lo))
    if n.lo < 0:
        reach = max(abs(a.lo), abs(a.hi))
        return intern("floordiv", INDEX, (a, n), None, (-reach, reach))
    whole, rest = _reduce(a, n)
    if _is_remainder(rest, n):
        return whole
    if rest.op == "floordiv" and rest.args[1].lo >= 0:
        return add(whole, floordiv(rest.args[0], mul(rest.args[1], n)))
    for grain, coarse, _ in _coarsenings(terms_of(rest), content(terms_of(n))):
        return add(whole, floordiv(coarse, floordiv(n, const(grain))))
    for size, coarse, _ in _common_dims(rest, n):
        return add(whole, floordiv(coarse, floordiv(n, size)))
    corners = [x // max(d, 1) for x in (rest.lo, rest.hi) for d in (n.lo, n.hi)]
    if min(corners) == max(corners):
        return add(whole, const(corners[0]))
    return add(whole, intern("floordiv", INDEX, (rest, n), None, (min(corners), max(corners))))


@remembered
def mod(a: Expr, n: Expr) -> Expr:
    if n is ZERO:
        raise ZeroDivisionError("an index is divided by zero")
    if n.lo < 0:
        return sub(a, mul(n, floordiv(a, n)))
    _, rest = _reduce(a, n)
    if _is_remainder(rest, n):
        return rest
    if rest.op == "mod" and not pull_multiples(terms_of(rest.args[1]), terms_of(n))[1]:
        return mod(rest.args[0], n)
    for low in (atom for atom in rest.args if atom.op == "mod" and atom.args[1] is n):
        if _reduce(sub(add(rest, low), low.args[0]), n)[1] is ZERO:
            return ZERO  # x - x % n is a multiple of n
    for grain, coarse, fine in _coarsenings(terms_of(rest), content(terms_of(n))):
        return add(mul(const(grain), mod(coarse, floordiv(n, const(grain)))), fine)
    for size, coarse, fine in _common_dims(rest, n):
        return add(mul(size, mod(coarse, floordiv(n, size))), fine)
    highest = min(n.hi - 1, rest.hi) if rest.lo >= 0 else n.hi - 1
    return intern("mod", INDEX, (rest, n), None, (0, max(0, highest)))


def _varies(expr: Expr) -> bool:
    return any(map(is_position, expr.free))


@remembered
def _ceiling(expr: Expr) -> Expr:
    """An upper bound of `expr` in terms of dims alone."""
    if not _varies(expr):
        return expr
    if is_position(expr):
        return sub(expr.args[0], ONE)
    if expr.op == "mod" and not _varies(expr.args[1]):
        return sub(expr.args[1], ONE)
    if expr.op == "floordiv" and expr.args[1].lo >= 0 and not _varies(expr.args[1]):
        return floordiv(_ceiling(expr.args[0]), expr.args[1])
    if expr.terms is None:
        return const(expr.hi)
    parts = []
    for monomial, coefficient in expr.terms.items():
        part = const(coefficient)
        if any(atom.lo < 0 for atom in monomial) and any(map(_varies, monomial)):
            part = const(from_terms({monomial: coefficient}).hi)
        else:
            for atom in monomial:
                least = const(atom.lo) if _varies(atom) else atom
                part = mul(part, _ceiling(atom) if coefficient > 0 else least)
        parts.append(part)
    return add_all(parts)


@remembered
def is_nonnegative(expr: Expr) -> bool:
    """Whether `expr >= 0` can be proved."""
    if expr.lo >= 0 or expr.hi < 0:
        return expr.lo >= 0
    if _varies(expr):
        return is_nonnegative(mul(_ceiling(mul(expr, const(-1))), const(-1)))
    # Try one step through an atom with a symbolic bound: min(a, b) <= a <= max(a, b), a//n <= a.
    for monomial, coefficient in terms_of(expr).items():
        if len(monomial) != 1:
            continue
        atom, bounds = monomial[0], list[Expr]()
        if atom.op == ("min" if coefficient < 0 else "max"):
            bounds = list(atom.args)
        elif atom.op == "floordiv" and coefficient < 0 and min(a.lo for a in atom.args) >= 0:
            bounds = [atom.args[0]]
        if bounds:
            steps = (mul(const(coefficient), sub(bound, atom)) for bound in bounds)
            return any(is_nonnegative(add(expr, step)) for step in steps)
    return False


@remembered
def is_negative(expr: Expr) -> Expr:
    """The predicate `expr < 0`, which is the one form of every ordering of indices."""
    if is_nonnegative(expr):
        return FALSE
    if is_nonnegative(sub(const(-1), expr)):
        return TRUE
    for _, coarse, _ in _coarsenings(terms_of(expr), 0):
        return is_negative(coarse)
    return intern("negative", BOOL, (expr,))


@remembered
def is_zero(expr: Expr) -> Expr:
    if expr is ZERO:
        return TRUE
    opposite = mul(expr, const(-1))
    if is_negative(expr) is TRUE or is_negative(opposite) is TRUE:
        return FALSE
    leading = next(iter(terms_of(expr).values()))
    return intern("zero", BOOL, (expr if leading > 0 else opposite,))


@remembered
def extreme(op: str, a: Expr, b: Expr) -> Expr:
    """`min` or `max`."""
    for small, large in ((a, b), (b, a)):
        if is_nonnegative(sub(large, small)):
            return small if op == "min" else large
    pick = min if op == "min" else max
    bounds = (pick(a.lo, b.lo), pick(a.hi, b.hi))
    return intern(op, INDEX, tuple(sorted((a, b), key=by_rank)), None, bounds)


def _is_capped(size: Expr, others: set[Expr]) -> bool:
    """min(512, n), as a table of positions is cut, broadcasts with n only where it equals n."""
    caps = [arg for arg in size.args if arg not in others]
    return size.op == "min" and len(caps) < len(size.args) and all(cap.lo > 1 for cap in caps)


def broadcast(*dims: Expr) -> Expr:
    """The size that these dims broadcast to. It is not their maximum: 0 and 1 give 0."""
    members = {m for d in dims for m in (d.args if d.op == "broadcast" else (d,))} - {ONE}
    ordered = tuple(sorted((m for m in members if not _is_capped(m, members)), key=by_rank))
    if len(ordered) < 2:
        return ordered[0] if ordered else ONE
    for member in ordered:
        if member.lo > 1 or member is ZERO:  # never 1, so never stretched
            return member
    bounds = (min(m.lo for m in ordered), max(m.hi for m in ordered))
    return intern("broadcast", INDEX, ordered, None, bounds)
