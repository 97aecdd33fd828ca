"""Several nests in one launch, each computed for one tile before the next one reads it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphopt.fusion.decompose.primitives import Buffer
from graphopt.fusion.plan.nest import Nest
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


@dataclass(frozen=True)
class Size:
    """Gives a symbol its value for the parts that follow, whose extents it may be."""

    symbol: Expr
    value: Expr


@dataclass(frozen=True)
class Repeat:
    index: Expr
    count: Expr
    parts: Sequence[Part]


Part: TypeAlias = Schedule | Size | Repeat


def only_if(condition: Expr, parts: Sequence[Part]) -> Repeat:
    return Repeat(sc.symbol("once", lo=0, hi=1), sc.where(condition, sc.ONE, sc.ZERO), parts)


@dataclass(frozen=True)
class Pipeline:
    """A task runs the `parts` in order. They hand their tiles on through its `buffers`.

    `nest` is what they compute together.
    """

    name: str
    nest: Nest
    task: Expr
    buffers: Sequence[Buffer]
    parts: Sequence[Part]

    @property
    def schedules(self) -> list[Schedule]:
        return list(_schedules(self.parts))


def _schedules(parts: Sequence[Part]) -> Iterator[Schedule]:
    for part in parts:
        if isinstance(part, Repeat):
            yield from _schedules(part.parts)
        elif isinstance(part, Schedule):
            yield part


Launch: TypeAlias = Schedule | Pipeline
