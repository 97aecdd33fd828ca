"""The last operand of a kernel that skips rows: a bool for each row, true if it is live.

The results' dead rows are zeros. With any other number of bools, such as none, all rows are live.
"""

from __future__ import annotations

from typing import TypeAlias

from graphopt.fusion.decompose.primitives import Formula, Index, linear
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Shape

Axes: TypeAlias = tuple[int, ...]  # of a result, whose indices number its rows, the slowest first
LIVE_ROWS = sc.dim("live_rows")


def live_elements(marks: Formula, shape: Shape, axes: Axes) -> Formula:
    sizes = [shape[axis] for axis in axes]
    applies = sc.eq(LIVE_ROWS, sc.product(sizes))

    def element(index: Index, guard: Expr) -> Expr:
        return ~applies | marks.at((linear([index[axis] for axis in axes], sizes),), applies)

    return Formula(marks.program, marks.dtype, shape, element)
