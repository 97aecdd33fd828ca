"""Budgets: how far a model may drift before CI fails."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from graphopt.diff.facts import fact_changes
from graphopt.errors import InputError

if TYPE_CHECKING:
    from graphopt.diff.changes import Change
    from graphopt.diff.comparison import Comparison


def _changes(counts: Callable[[Change], bool]) -> Callable[[Comparison], list[str]]:
    """Ignored ones count too: a budget was asked for by name."""
    return lambda found: [c.summary for c in (*found.changes, *found.ignored) if counts(c)]


def _interface_changes(comparison: Comparison) -> list[str]:
    changes = fact_changes(comparison.old.facts, comparison.new.facts, ("input", "output"))
    return [change.summary for change in changes if change.kind != "dim-names"]


def _weight_bytes(comparison: Comparison) -> tuple[int, int]:
    """As they are stored, if both sides say so."""
    old, new = comparison.old, comparison.new
    if old.stored_bytes is None or new.stored_bytes is None:
        return old.weight_bytes, new.weight_bytes
    return old.stored_bytes, new.stored_bytes


_SIZES: dict[str, Callable[[Comparison], tuple[int, int]]] = {
    "nodes": lambda c: (c.old.node_count, c.new.node_count),
    "weight-bytes": _weight_bytes,
}
_OFFENCES: dict[str, Callable[[Comparison], list[str]]] = {
    "new-operators": lambda c: sorted(c.new.operators.keys() - c.old.operators.keys()),
    "lost-fusions": _changes(lambda c: c.kind == "fusions" and c.action in ("lost", "split")),
    "interface-changes": _interface_changes,
    "attribute-changes": _changes(lambda c: c.kind == "attributes"),
    "constant-changes": _changes(lambda c: c.of_constant),
}
NAMES = (*_SIZES, *_OFFENCES)


class Spending(NamedTuple):
    name: str
    value: int
    limit: int
    offences: list[str]

    @property
    def held(self) -> bool:
        return self.value <= self.limit


class Budget(NamedTuple):
    name: str
    amount: Fraction
    unit: str  # "" for a limit, "+" for growth, "+%" for growth in percent

    @staticmethod
    def parse(text: str) -> Budget:
        name, equals, limit = text.partition("=")
        if name not in NAMES:
            raise InputError(f"there is no budget {name!r}; the budgets are: {', '.join(NAMES)}")
        if not equals:
            return Budget(name, Fraction(0), "+" if name in _SIZES else "")
        spelling = r"\+?\d{1,18}|\+\d{1,9}(\.\d{1,9})?%" if name in _SIZES else r"\d{1,18}"
        if not re.fullmatch(spelling, limit, re.ASCII):
            forms = f"{name}=500, {name}=+10 or {name}=+2%" if name in _SIZES else f"{name}=2"
            raise InputError(f"the budget {text!r} is not like {forms}")
        return Budget(name, Fraction(limit.strip("+%")), re.sub(r"[\d.]", "", limit))

    def check(self, comparison: Comparison) -> Spending:
        if self.name in _OFFENCES:
            offences = _OFFENCES[self.name](comparison)
            return Spending(self.name, len(offences), int(self.amount), offences)
        before, after = _SIZES[self.name](comparison)
        limits = {
            "": self.amount,
            "+": before + self.amount,
            "+%": before * (1 + self.amount / 100),
        }
        return Spending(self.name, after, math.floor(limits[self.unit]), [])
