"""Which schedule applies at which sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from graphopt.fusion.schedule.schedule import Schedule
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


@dataclass(frozen=True)
class Tuning:
    """A departure from the schedulers' own choices, which `--tune` found faster on one device."""

    device: str = ""
    grain: int = 0  # each step up gives a thread or a block about twice the work
    avoided: str = ""  # a schedule that gives way to the next in line

    def on(self, device: str) -> Tuning:
        return self if device == self.device else Tuning()

    def scaled(self, size: int) -> int:
        return int(size * 2.0**self.grain)


Scheduler: TypeAlias = Callable[[], Schedule | Sequence[Schedule]]


@dataclass
class Choice:
    """Ways to run one nest. The launcher takes the first whose condition holds."""

    avoided: str = ""
    options: list[tuple[Expr, Sequence[Schedule]]] = field(default_factory=list)
    optional: list[tuple[Expr, str]] = field(default_factory=list)  # those that can be avoided

    @property
    def is_complete(self) -> bool:
        return bool(self.options) and self.options[-1][0] is sc.TRUE

    def offer(self, condition: Expr, build: Scheduler) -> None:
        if _can_hold_with_work(condition) and not self.is_complete:
            schedules = _listed(build())
            if schedules[0].name != self.avoided:
                self.options.append((condition, schedules))
                self.optional.append((condition, schedules[0].name))

    def otherwise(self, build: Scheduler) -> Choice:
        """End with a schedule that is right for all sizes."""
        if not self.is_complete:
            self.options.append((sc.TRUE, _listed(build())))
        return self


def _can_hold_with_work(condition: Expr) -> bool:
    """A schedule that only an empty tensor would get is not worth compiling."""
    at_least_one = {dim: dim + 1 for dim in condition.free if sc.is_dim(dim)}
    return sc.substitute(condition, at_least_one) is not sc.FALSE


def _listed(built: Schedule | Sequence[Schedule]) -> Sequence[Schedule]:
    return [built] if isinstance(built, Schedule) else built
