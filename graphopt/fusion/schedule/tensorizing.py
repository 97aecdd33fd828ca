"""Matrix instructions, and the leaves of a schedule that one stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphopt.fusion.decompose.words import Word
from graphopt.fusion.schedule.domain import Axis
from graphopt.ir.scalar import Expr

UNROLLED_STEPS = 4  # the last axis of a depth is unrolled if it has no more


class Block(NamedTuple):
    """A tile that is multiplied in one call, from memory. Its depth is a multiple of `steps`."""

    rows: int
    vectors: int
    steps: int


@dataclass(frozen=True)
class Instruction:
    """It multiplies `word`s, lane by lane in registers unless it takes a `block`.

    The packing follows from the word, and so does the scalar model that it is tried against.
    """

    name: str
    word: Word
    spare_registers: int = 1  # that it needs, beside the sums and one step's vectors
    block: Block | None = None
    least_rows: int = 0  # that repay its setting up
    outruns_floats: bool = False  # even with three products for each of theirs

    @property
    def is_choosy(self) -> bool:
        """Whether it takes only some products."""
        return self.block is not None or self.least_rows > 0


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
    columns: int | None = None  # that are ever real, among its vectors' lanes

    def __str__(self) -> str:
        tile = f"{self.rows.name} x {self.vectors.name}"
        depth = ", ".join(axis.name for axis in self.depth)
        return f"{tile} along {depth}, by {self.instruction.name}"
