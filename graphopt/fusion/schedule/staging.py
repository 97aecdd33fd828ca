"""Where a value waits between the loops that compute it and those that read it."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from graphopt.fusion.schedule.domain import Axis, Domain
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


class Memory(enum.Enum):
    PRIVATE = "private memory"  # a thread's vectors: in registers, or in a CPU's cache
    SHARED = "shared memory"  # a block's, or on the CPU a task's


class Order(enum.Enum):
    PLAIN = "plain"
    SWIZZLED = "swizzled"  # so that neither rows nor columns share memory banks
    TURNED = "turned"  # written with its two axes swapped, and then transposed in place of use


@dataclass(frozen=True)
class Layout:
    """`axes` go from the slowest to the fastest. In private memory, the lanes are not among them.

    `most` bounds the size, where the launcher's condition does and the extents do not.
    """

    axes: tuple[Axis, ...]
    order: Order = Order.PLAIN
    most: int | None = None

    @property
    def size(self) -> Expr:
        size = sc.product(axis.extent for axis in self.axes)
        return size if self.most is None else sc.const(min(size.hi, self.most))

    def offset(self, writing: bool = False) -> Expr:
        if self.order is Order.SWIZZLED:
            row, column = self.axes
            return sc.swizzle(row.index, column.index, int(column.extent))
        offset = sc.ZERO
        for axis in reversed(self.axes) if writing and self.order is Order.TURNED else self.axes:
            offset = offset * axis.extent + axis.index
        return offset


@dataclass(frozen=True)
class Staged:
    """A value of the nest, held in `buffer` for all the iterations inside the loop `at`.

    It is computed ahead of its readers by `loops` of its own, or else in passing, by the first
    sweep that needs it. Points beyond the domain's bounds hold `padding`, if that is given.
    """

    value: Expr
    buffer: Expr
    at: Axis | None
    memory: Memory
    layout: Layout
    loops: Domain | None = None
    padding: float | None = None

    def __str__(self) -> str:
        axes = ", ".join(axis.name for axis in self.layout.axes)
        order = "" if self.layout.order is Order.PLAIN else f", {self.layout.order.value}"
        place = self.at.name if self.at else "the task"
        return f"{self.buffer}[{axes}] at {place}, in {self.memory.value}{order}"
