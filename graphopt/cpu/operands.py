"""A nest as a matrix product: which axes move which factor, and how the factors lie in memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from graphopt.cpu.targets import LANES
from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import Index
from graphopt.fusion.plan.epilogues import stacked
from graphopt.fusion.plan.nest import Nest
from graphopt.fusion.schedule.domain import Domain
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.scalar import Expr


def uncast(value: Expr) -> Expr:
    return value.args[0] if value.op == "cast" else value


@dataclass(frozen=True)
class Product:
    """The `tall` axes move only the left factor, the `wide` the right, and the `batch` both."""

    nest: Nest
    left: Expr
    right: Expr
    batch: Index
    tall: Index
    wide: Index
    sizes: Mapping[Expr, Expr]  # of the kernel's inputs

    @staticmethod
    def of(nest: Nest, sizes: Mapping[Expr, Expr]) -> Product | None:
        sums = nest.reductions
        if len(nest.columns) != 1 or nest.sweeps != [sums]:
            return None
        if not all(s.reducer is reducers.MMA and s.values[0].op == "mul" for s in sums):
            return None
        if sums[0].values[0].dtype is not FLOAT32 or (single := stacked(nest)) is None:
            return None
        left, right = single.reductions[0].values[0].args
        tall = tuple(axis for axis in nest.rows if axis not in right.free)
        wide = tuple(axis for axis in nest.rows if axis in right.free - left.free)
        batch = tuple(axis for axis in nest.rows if axis not in (*tall, *wide))
        return Product(single, left, right, batch, tall, wide, sizes) if wide else None

    def _in_vectors(self, offset: Expr) -> tuple[Expr, Expr]:
        domain = Domain(self.nest.rows)
        _, lane = domain.split(domain.merge(domain.axes(self.wide)), LANES)
        return domain.express(offset), lane.index

    def is_along_lanes(self, offset: Expr) -> bool:
        """Whether each vector of the wide axes is one run of memory at this offset."""
        return sc.coefficient_of(*self._in_vectors(offset)) is sc.ONE

    @property
    def is_in_panels(self) -> bool:
        """Whether the right factor lies in whole vectors, each step's after the last one's."""
        if (load := uncast(self.right)).op != "load" or load.args[2] is not sc.TRUE:
            return False
        if (size := self.sizes.get(load.args[0])) is None:
            return False
        offset, lane = self._in_vectors(load.args[1])
        is_whole = (offset - lane) % LANES is sc.ZERO and size % LANES is sc.ZERO
        return is_whole and sc.coefficient_of(offset, self.nest.columns[0]) is sc.const(LANES)
