"""From a pipeline to the loop IR. The tasks of each of its schedules become a serial loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphopt.fusion.decompose.primitives import extent
from graphopt.fusion.loops.statements import Function, Let, Loop, Note, Statement, When
from graphopt.fusion.schedule.pipeline import Part, Pipeline, Repeat, Size
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


def _repeated(index: Expr, count: Expr, body: Sequence[Statement]) -> Statement:
    return When(count > 0, body) if index is sc.ZERO else Loop(index, sc.ZERO, count, body)


def build_pipeline(pipeline: Pipeline, build: Callable[[Schedule], Function]) -> Function:
    functions: list[Function] = []

    def statements(parts: Sequence[Part]) -> list[Statement]:
        lines: list[Statement] = []
        for part in parts:
            if isinstance(part, Size):
                lines.append(Let(part.symbol, part.value))
            elif isinstance(part, Repeat):
                lines.append(_repeated(part.index, part.count, statements(part.parts)))
            else:
                functions.append(inner := build(part))
                lines += [Note(part.name), _repeated(inner.task, extent(inner.task), inner.body)]
        return lines

    body = statements(pipeline.parts)
    # One schedule has finished with its own buffers before the next starts, so they can be shared.
    shared = dict(pipeline.buffers)
    for buffer in sorted((b for each in functions for b in each.shared), key=lambda b: b.size.hi):
        shared[buffer.symbol] = buffer
    writes = {b.symbol: b for each in functions for b in each.writes if b.symbol not in shared}
    reads = {symbol for each in functions for symbol in each.reads} - shared.keys() - writes.keys()
    return Function(
        pipeline.name,
        f"{pipeline}\nplaced   {', '.join(schedule.name for schedule in pipeline.schedules)}",
        body,
        pipeline.task,
        sc.ZERO,
        (sc.ZERO, sc.ZERO, sc.ZERO),
        functions[0].lane,
        sorted(reads, key=sc.by_rank),
        list(writes.values()),
        list(shared.values()),
    )
