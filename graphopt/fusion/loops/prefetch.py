"""Issuing the loads of all of an unrolled loop's steps before the first is waited for.

A compiler does not move a load above a branch, and ragged rows and divisions have branches.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from graphopt.fusion.decompose.primitives import extent
from graphopt.fusion.loops import statements
from graphopt.fusion.loops.statements import Assign, Declare, Loop, Statement
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr

_MOST_BYTES = 128  # in flight for each thread: 32 registers


def with_loads_ahead(
    body: Sequence[Statement], lane: Expr, buffers: Collection[Expr], serial: Iterator[int]
) -> list[Statement]:
    """For the loads from these buffers, in each innermost unrolled loop. `serial` numbers them."""
    lines: list[Statement] = []
    for statement in body:
        match statement:
            case Loop(body=inner) if any(isinstance(line, Loop) for line in inner):
                lines.append(
                    replace(statement, body=with_loads_ahead(inner, lane, buffers, serial))
                )
            case Loop(unrolled=True):
                lines += _fetched_first(statement, lane, buffers, serial)
            case _:
                lines.append(statement)
    return lines


def _fetched_first(
    loop: Loop, lane: Expr, buffers: Collection[Expr], serial: Iterator[int]
) -> list[Statement]:
    steps, room, changing = int(loop.stop), _MOST_BYTES, statements.written(loop.body)
    declarations: list[Statement] = []
    fetches: list[Statement] = []
    at_hand: dict[Expr, Expr] = {}
    for expr in sc.walk(value for line in loop.body for value in statements.expressions(line)):
        is_stream = expr.op == "load" and expr.buffer in buffers and {loop.index, lane} <= expr.free
        if is_stream and changing.isdisjoint(expr.free):
            room -= steps * int(extent(lane)) * expr.dtype.size
            if room < 0:
                break
            local = sc.symbol(f"fetched{next(serial)}", expr.dtype)
            declarations.append(Declare(local, steps))
            fetches.append(Assign([local], loop.index, [expr]))
            at_hand[expr] = statements.read(local, loop.index, lane)
    if not at_hand:
        return [loop]
    rest = statements.rewritten(loop.body, sc.Rewrite(at_hand))
    return [*declarations, replace(loop, body=fetches), replace(loop, body=rest)]
