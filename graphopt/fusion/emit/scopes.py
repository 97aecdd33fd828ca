"""Nested blocks of code, and the values that have been given names in each."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from graphopt.ir.scalar import Expr

INDENT = "  "


@dataclass(eq=False)
class Scope:
    """`changing` holds the symbols whose values differ from those just outside."""

    changing: set[Expr] = field(default_factory=set)
    lines: list[str] = field(default_factory=list)
    names: dict[Expr, str] = field(default_factory=dict)


class Scopes:
    """A block's lines join its parent's when it closes, so an outer scope can still be added to."""

    def __init__(self) -> None:
        self._open = [Scope()]

    @property
    def current(self) -> Scope:
        return self._open[-1]

    def home(self, expr: Expr) -> Scope:
        """The outermost scope in which the expression has its value."""
        inward = (
            scope for scope in reversed(self._open) if not scope.changing.isdisjoint(expr.free)
        )
        return next(inward, self._open[0])

    def forget(self, symbol: Expr) -> None:
        for scope in self._open:
            scope.names = {
                expr: name for expr, name in scope.names.items() if symbol not in expr.free
            }

    @contextmanager
    def block(self, header: list[str], changing: set[Expr]) -> Iterator[None]:
        self._open.append(Scope(changing))
        yield
        inner = self._open.pop()
        self.current.lines += [
            *header[:-1],
            f"{header[-1]} {{".lstrip(),
            *indented(inner.lines),
            "}",
        ]


def indented(lines: list[str]) -> list[str]:
    return [INDENT + line for line in lines]
