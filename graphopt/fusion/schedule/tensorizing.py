"""Matrix instructions, and the leaves of a schedule that one stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphopt.fusion.schedule.domain import Axis
from graphopt.ir.dtypes import DType
from graphopt.ir.scalar import Expr

UNROLLED_STEPS = 4  # the last axis of a depth is unrolled if it has no more


@dataclass(frozen=True)
class Instruction:
    """`name(sums, a, b)`, in a target's header, adds a number times a vector to a vector.

    With `operands` of int32, each is a pair of 16-bit integers, and both products are added.
    """

    name: str
    operands: DType
    spare_registers: int  # that it needs, beside the sums and one step's vectors


@dataclass(frozen=True)
class Tensorized:
    """A tile of `rows` by `vectors` stays in registers while the instruction goes along `depth`.

    The last tile of a matrix takes the first of the rising `heights` that covers it. Each step
    also asks the cache for some elements `ahead`, which are loads in terms of the leaves.
    """

    instruction: Instruction
    depth: tuple[Axis, ...]
    rows: Axis
    vectors: Axis
    heights: Sequence[int]
    ahead: Sequence[Expr] = ()

    def __str__(self) -> str:
        tile = f"{self.rows.name} x {self.vectors.name}"
        depth = ", ".join(axis.name for axis in self.depth)
        return f"{tile} along {depth}, by {self.instruction.name}"
