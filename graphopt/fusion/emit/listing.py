"""Schedules and the loop IR as text, for dumps and reports."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from graphopt.fusion.decompose.primitives import extent
from graphopt.fusion.emit.scopes import indented
from graphopt.fusion.loops import statements
from graphopt.fusion.schedule.pipeline import Pipeline
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import INDEX
from graphopt.ir.scalar import Expr

_INLINE_SIZE = 12  # a larger value gets a name: printed as a tree, a DAG can be exponential


def domain_lines(schedule: Schedule) -> list[str]:
    """The domain as it was scheduled, and then each level that rfactor makes of it."""
    staged = (f"stage    {each}" for each in schedule.staged)
    lines = ["before rfactor:", *indented([*str(schedule.domain).splitlines(), *staged])]
    if len(schedule.chain) == 1:
        lines[0] = "no rfactor:"
    for number, level in enumerate(schedule.chain if len(schedule.chain) > 1 else (), 1):
        role = "the last consumer" if level.rfactor_domain is None else f"producer {number}"
        shown = (x for x in str(level).splitlines() if x.startswith(("root", "rfactor", "leaves")))
        reduced = ", ".join(leaf.name for leaf in level.reduced)
        lines += [f"after rfactor, {role} reduces {reduced}:", *indented(list(shown))]
    for part in schedule.schedules if isinstance(schedule, Pipeline) else ():
        lines += [f"{part.name}:", *indented(domain_lines(part))]
    return lines


def loop_lines(function: statements.Function) -> list[str]:
    indices = zip(
        ("grid", "cluster", "thread.x", "thread.y", "thread.z", "vector"),
        (function.task, function.peer, *function.threads, function.lane),
        strict=True,
    )
    head = [f"{role} {i} < {extent(i)}" for role, i in indices if i is not sc.ZERO]
    head += [f"shared {b.symbol}: {b.symbol.dtype}[{b.size}]" for b in function.shared]
    return [*head, *_statements(function.body, itertools.count())]


def _statements(body: Sequence[statements.Statement], serial: Iterator[int]) -> list[str]:
    lines: list[str] = []

    def named(expr: Expr) -> Expr:
        if expr.dtype is INDEX or expr.size <= _INLINE_SIZE:
            return expr
        name = sc.symbol(f"t{next(serial)}", expr.dtype)
        lines.append(f"let {name} = {expr}")
        return name

    for statement in body:
        short = sc.Rewrite({}, named)  # afresh, since the statement before may have changed a local
        match statement:
            case statements.Loop(index, start, stop, inner, unrolled):
                lines.append(f"{'unrolled ' * unrolled}for {index} in {start} .. {stop}:")
                lines += indented(_statements(inner, serial))
            case statements.When(condition, inner):
                lines += [f"if {condition}:", *indented(_statements(inner, serial))]
            case statements.Let(symbol, value):
                lines.append(f"let {symbol} = {value}")
            case statements.Declare(local, slots):
                lines.append(f"local {local}: {local.dtype}[{slots}]")
            case statements.Assign(targets, slot, values):
                right = ", ".join(str(short(value)) for value in values)
                lines.append(f"{', '.join(f'{local}[{slot}]' for local in targets)} = {right}")
            case statements.Store(buffer, offset, value, guard):
                stored = f"{buffer}[{offset}] = {short(value)}"
                lines.append(stored if guard is sc.TRUE else f"{stored} if {guard}")
            case statements.Turn(source, target, _, (rows, columns)):
                lines.append(f"{target} = transpose({source}, {rows} by {columns})")
            case statements.Mma(instruction, sums, numbers, vectors):
                factors = (", ".join(str(short(x)) for x in side) for side in (numbers, vectors))
                lines.append(f"{sums} += {instruction}([{'], ['.join(factors)}])")
            case statements.BlockMma(instruction, sums, rows, columns, (_, count, *_, steps)):
                lines.append(
                    f"{sums} = {instruction}({count} rows of {steps} at {rows}, {columns})"
                )
            case statements.Join(totals, slot, sums, count, is_first):
                lines.append(f"{totals}[{slot}, {count} on] += {sums}, from 0 if {is_first}")
            case statements.Prefetch(buffer, offset):
                lines.append(f"prefetch {buffer}[{offset}]")
            case statements.Barrier(cluster):
                lines.append("cluster barrier" if cluster else "barrier")
            case statements.Note(note):
                lines.append(f"# {note}")
    return lines
