"""Which values of a row to keep from one sweep for the later ones."""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.fusion.schedule import Keep
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import BOOL, INDEX
from graphopt.ir.scalar import Expr


def kept_values(
    sweeps: Sequence[Sequence[Expr]], columns: frozenset[Expr], keep: Keep
) -> list[list[Expr]]:
    """For each sweep, the largest parts of its expressions that a later sweep would recompute."""
    kept: list[list[Expr]] = [[] for _ in sweeps]
    first_in: dict[Expr, int] = {}

    def varies(expr: Expr) -> bool:
        return not columns.isdisjoint(expr.free)

    def worth_keeping(expr: Expr) -> bool:
        if expr.dtype in (BOOL, INDEX) or (keep is Keep.SHARED and first_in[expr] > 0):
            return False
        if keep is Keep.STACK:  # the CPU's cache holds what was loaded
            source = expr.args[0] if expr.op == "cast" else expr
            if source.op == "load":
                return False
        cheap = expr.op in ("add", "sub", "mul") and sum(map(varies, set(expr.args))) == 1
        return first_in[expr] == 0 or not cheap

    for number, roots in enumerate(sweeps if keep is not Keep.NOWHERE else ()):
        pending, seen = list(roots), set[Expr]()
        while pending:
            expr = pending.pop()
            if expr in seen or expr.op == "symbol" or not varies(expr):
                continue
            seen.add(expr)
            if expr not in first_in or not worth_keeping(expr):
                pending += expr.args
            elif expr not in kept[first_in[expr]]:
                kept[first_in[expr]].append(expr)
        for expr in sc.walk(roots):
            first_in.setdefault(expr, number)
    if keep is Keep.SHARED and kept:  # room is scarcer there than arithmetic
        loads = [expr for expr in sc.walk(kept[0]) if expr.op == "load" and varies(expr)]
        kept[0] = min(kept[0], loads, key=lambda values: sum(v.dtype.size for v in values))
    return kept
