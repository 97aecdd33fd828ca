"""Keeping a row's values from one sweep for the later ones."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphopt.fusion.plan.nest import Nest, ignoring_minus_infinity
from graphopt.fusion.schedule.domain import Binding
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.staging import Layout, Memory
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import BOOL, INDEX
from graphopt.ir.scalar import Expr

_WITHIN_BLOCK = (Binding.THREAD_Z, Binding.THREAD_Y, Binding.THREAD_X, Binding.VECTOR)


def kept_on_stack(schedule: Schedule, slots: int) -> Schedule:
    """What was merely loaded is not kept: the CPU's cache holds that."""

    def is_computed(value: Expr, sweep: int) -> bool:
        return (value.operand if value.op == "cast" else value).op != "load"

    layout = Layout(schedule.sweep, most=slots)
    for value in _recomputed(schedule.nest, is_computed):
        schedule.stage(value, "kept", schedule.row, Memory.PRIVATE, layout)
    return schedule


def kept_in_registers(schedule: Schedule, slots: int) -> Schedule:
    """A softmax's input is padded once with -inf, and then needs no mask beside it."""
    layout = Layout(schedule.sweep, most=slots)
    inputs = ignoring_minus_infinity(schedule.nest).values()
    for value in _recomputed(schedule.nest, lambda value, sweep: True):
        padding = -math.inf if value in inputs else None
        schedule.stage(value, "kept", schedule.row, Memory.PRIVATE, layout, padding=padding)
    return schedule


def kept_in_shared_memory(schedule: Schedule) -> Schedule:
    """Room is scarcer there than arithmetic, so the loads are kept if they are smaller."""
    nest = schedule.nest
    values = _recomputed(nest, lambda value, sweep: sweep == 0)
    loads = [expr for expr in sc.walk(values) if expr.op == "load" and _varies(expr, nest)]
    own = (axis for binding in _WITHIN_BLOCK for axis in schedule.domain.bound_to(binding))
    layout = Layout((*schedule.sweep, *own))
    for value in min(values, loads, key=lambda kept: sum(each.dtype.size for each in kept)):
        schedule.stage(value, "kept", schedule.row, Memory.SHARED, layout)
    return schedule


def _varies(expr: Expr, nest: Nest) -> bool:
    return not expr.free.isdisjoint(nest.columns)


def _recomputed(nest: Nest, allowed: Callable[[Expr, int], bool]) -> list[Expr]:
    """The largest values that a sweep would compute again, if `allowed` from their first sweep."""
    kept: dict[Expr, None] = {}
    first_in: dict[Expr, int] = {}

    def is_worth_keeping(expr: Expr) -> bool:
        varying = [arg for arg in set(expr.args) if _varies(arg, nest)]
        is_cheap = expr.op in ("add", "sub", "mul") and len(varying) == 1
        is_number = expr.dtype not in (BOOL, INDEX)
        return is_number and allowed(expr, first_in[expr]) and (first_in[expr] == 0 or not is_cheap)

    for number, sweep in enumerate(nest.sweeps):
        roots = [value for stage in sweep for value in stage.values]
        pending, seen = list(roots), set[Expr]()
        while pending:
            expr = pending.pop()
            if expr in seen or expr.op == "symbol" or not _varies(expr, nest):
                continue
            seen.add(expr)
            if expr in first_in and is_worth_keeping(expr):
                kept[expr] = None
            else:
                pending += expr.args
        for expr in sc.walk(roots):
            first_in.setdefault(expr, number)
    return list(kept)
