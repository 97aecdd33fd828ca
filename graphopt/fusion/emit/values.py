"""Scalar and vector expressions as C++.

A value gets a name if it is loaded, used twice, or constant over a loop or the lanes, and is then
computed in the outermost scope that it can be. What depends on dims alone is left to the host.
"""

from __future__ import annotations

import abc
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from graphopt.fusion.decompose.primitives import extent
from graphopt.fusion.emit.scopes import Scope, Scopes
from graphopt.fusion.emit.syntax import c_type, distinct, spelled, tight
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import BOOL, INDEX
from graphopt.ir.scalar import Expr, text

_LONGEST_INLINE = 72


class LaneSpan(NamedTuple):
    """A guard that holds for the lanes `first <= lane < last`, provided that `uniform` does."""

    uniform: Expr
    first: Expr
    last: Expr


class ValuePrinter(abc.ABC):
    def __init__(self, lane: Expr, roots: Sequence[Expr]) -> None:
        self.lane, self.width = lane, extent(lane)
        self.scopes = Scopes()
        self.hosted: dict[tuple[Expr, bool], str] = {}  # by value, and whether it is a divisor
        self.arrays: set[Expr] = set()  # the locals that have more than one slot
        self._serial = itertools.count(1)
        self._uses = Counter(roots)
        for expr in sc.walk(roots):
            for arg in expr.args:  # each lane is a use of what they all share
                shared = arg.dtype is not INDEX and self.varies(expr) and not self.varies(arg)
                self._uses[arg] += int(self.width) if shared else 1

    @abc.abstractmethod
    def vector_type(self, expr: Expr) -> str: ...

    @abc.abstractmethod
    def lanewise(self, expr: Expr, element: str) -> str:
        """A vector like `expr`, from code for one element in terms of `lane`."""

    @abc.abstractmethod
    def vector_access(self, buffer: Expr, base: Expr, span: LaneSpan, stride: Expr) -> str | None:
        """What follows the name `load_lanes` or `store_lanes`, up to the value, if they apply."""

    def whole_vector(self, expr: Expr) -> str | None:
        """Code that computes all lanes of `expr` at once, where the device has such operations."""
        return None

    def operation(self, expr: Expr, operands: list[str]) -> str | None:
        """The device's own spelling of a scalar operation."""
        return None

    def varies(self, expr: Expr) -> bool:
        return self.lane in expr.free

    def fresh_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._serial)}"

    def _from_host(self, value: Expr, divides: bool = False) -> str:
        name = str(value) if value.op in ("symbol", "named") else f"n{len(self.hosted)}"
        name = distinct(f"by_{name}" if divides else name, self.hosted.values())
        return self.hosted.setdefault((value, divides), name)

    def _divisor(self, value: Expr) -> str:
        return self._from_host(value, divides=True) if _is_hosted(value) else self.scalar(value)

    def _named(self, expr: Expr, scope: Scope, type: str, code: str) -> str:
        name = scope.names[expr] = self.fresh_name("v" if self.varies(expr) else "s")
        # GCC keeps a const struct in memory.
        scope.lines.append(f"{'const ' * (type == c_type(expr.dtype))}{type} {name} = {code};")
        return name

    def _deserves_name(self, expr: Expr, code: str) -> bool:
        if expr.op in ("const", "symbol", "read"):
            return False
        if expr.op in ("load", "load_from_peer", "shuffle", "check") or len(code) > _LONGEST_INLINE:
            return True
        return self._uses[expr] > 1 or self.scopes.home(expr) is not self.scopes.current

    def scalar(self, expr: Expr) -> str:
        """Code for the value; for one that varies, its element in the lane called `lane`."""
        if _is_hosted(expr):
            return self._from_host(expr)
        home = self.scopes.home(expr)
        if expr not in home.names:
            if self.varies(expr) and (whole := self._vector_code(expr)) is not None:
                self._named(expr, home, self.vector_type(expr), whole)
            else:
                code = self._element(expr)
                if not self._deserves_name(expr, code) or (self.varies(expr) and _is_affine(expr)):
                    return code
                if self.varies(expr):
                    self._named(expr, home, self.vector_type(expr), self.lanewise(expr, code))
                else:
                    self._named(expr, home, c_type(expr.dtype), code)
        return home.names[expr] + "[lane]" * self.varies(expr)

    def vector(self, expr: Expr) -> str:
        """Code for all the lanes of a value."""
        if not self.varies(expr):
            return f"{self.vector_type(expr)}({self.scalar(expr)})"
        if expr.op == "read" and expr.args[2] is self.lane:
            return self.local(*expr.args[:2])
        home = self.scopes.home(expr)
        if expr in home.names:
            return home.names[expr]
        code = self._vector_code(expr) or self.lanewise(expr, self._element(expr))
        named = self._deserves_name(expr, code)
        return self._named(expr, home, self.vector_type(expr), code) if named else code

    def local(self, local: Expr, slot: Expr) -> str:
        return f"{local.name}[{self.scalar(slot)}]" if local in self.arrays else local.name

    def _element(self, expr: Expr) -> str:
        if expr.op == "read":
            local, slot, lane = expr.args
            return f"{self.local(local, slot)}[{self.scalar(lane)}]"
        if expr.op == "load":
            buffer, offset, guard = expr.args
            if guard is sc.TRUE:
                return f"{buffer.name}[{self.scalar(offset)}]"
            return f"load_if({self.scalar(guard)}, {buffer.name}, {self.scalar(offset)})"
        if expr.terms is not None:
            return self._polynomial(expr)
        if expr.dtype is not INDEX and expr.args and expr.op not in ("negative", "zero"):
            operands = {arg: self.scalar(arg) for arg in dict.fromkeys(expr.args)}
            special = self.operation(expr, [operands[arg] for arg in expr.args])
            return special or spelled(expr, operands.__getitem__)
        return spelled(expr, self.scalar, self._divisor)

    def _polynomial(self, expr: Expr) -> str:
        """By what varies, so that each stride is one argument, multiplied out on the host."""
        fixed_part = self._invariant_part(expr)
        strides: dict[tuple[Expr, ...], list[Expr]] = {}
        if fixed_part is not sc.ZERO:
            self._uses[fixed_part] += 2
            strides[fixed_part,] = [sc.ONE]
        for monomial, coefficient in sc.terms_of(expr - fixed_part).items():
            fixed = sc.product(atom for atom in monomial if _is_hosted(atom)) * coefficient
            strides.setdefault(tuple(a for a in monomial if not _is_hosted(a)), []).append(fixed)
        terms = {}
        for atoms, parts in strides.items():
            stride = sc.add_all(parts)
            terms[atoms if stride.is_const else (*atoms, stride)] = stride.static or 1
        return text.polynomial(terms, lambda atom: tight(self.scalar(atom)))

    def _invariant_part(self, expr: Expr) -> Expr:
        """The terms that can be summed outside the loop in hand, if that saves anything."""
        home = self.scopes.home(expr)
        outer = {
            monomial: coefficient
            for monomial, coefficient in sc.terms_of(expr).items()
            if all(
                self.scopes.home(atom) is not home and not self.varies(atom) for atom in monomial
            )
        }
        part = sc.from_terms(outer)
        return part if len(outer.keys() - {()}) > 1 and part is not expr else sc.ZERO

    def _vector_code(self, expr: Expr) -> str | None:
        if expr.op == "load":
            return self.vector_load(*expr.args)
        if expr.op == "uniform" and sc.coefficient_of(expr.args[-1], self.lane) is sc.ONE:
            arguments = map(self.scalar, (*expr.args[:-1], expr.args[-1] - self.lane))
            return f"uniform_lanes<{self.width}>({', '.join(arguments)})"
        if expr.dtype is BOOL and (span := self.span(expr)) is not None:
            return f"mask_of<{self.width}>({self.lanes(span)})"
        return None if expr.op == "read" and expr.args[2] is self.lane else self.whole_vector(expr)

    def vector_load(self, buffer: Expr, offset: Expr, guard: Expr) -> str | None:
        place = self.place(buffer, offset, guard)
        return place and f"load_lanes{place})"

    def span(self, guard: Expr) -> LaneSpan | None:
        uniform, first, last = sc.TRUE, sc.ZERO, self.width
        for part in sc.conjuncts(guard):
            step = sc.coefficient_of(part.operand, self.lane) if part.op == "negative" else None
            if not self.varies(part):
                uniform &= part
            elif step is sc.ONE:
                last = sc.minimum(last, self.lane - part.operand)
            elif step is sc.const(-1):
                first = sc.maximum(first, part.operand + self.lane + 1)
            else:
                return None
        return LaneSpan(uniform, first, last)

    def place(self, buffer: Expr, offset: Expr, guard: Expr) -> str | None:
        stride, span = sc.coefficient_of(offset, self.lane), self.span(guard)
        if stride is None or span is None:
            return None
        base = offset - stride * self.lane
        return self.vector_access(buffer, base, span, stride)

    def lanes(self, span: LaneSpan) -> str:
        """A span as a value of the support code's."""
        bounds = sc.call("span", span.first, span.last)
        home = self.scopes.home(bounds)
        if bounds not in home.names:
            code = (
                f"span_of<{self.width}, Index>({self.scalar(span.first)}, {self.scalar(span.last)})"
            )
            self._named(bounds, home, "Span", code)
        name = home.names[bounds]
        return name if span.uniform is sc.TRUE else f"only_if({self.scalar(span.uniform)}, {name})"


def _is_hosted(expr: Expr) -> bool:
    """Whether the launcher computes the value: a size, a test of sizes, or a size as a number."""
    of_sizes = expr.dtype is INDEX or (bool(expr.args) and expr.args[0].dtype is INDEX)
    return of_sizes and bool(expr.free) and all(map(sc.is_dim, expr.free))


def _is_affine(expr: Expr) -> bool:
    """Cheaper to spell out for a lane than to keep in a vector."""
    return expr.terms is not None or expr.op in ("negative", "xor")
