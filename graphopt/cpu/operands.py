"""A nest as a matrix product: which axes move which factor, and how the factors lie in memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from graphopt.cpu.targets import LANES
from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import Index, extent
from graphopt.fusion.plan.epilogues import stacked
from graphopt.fusion.plan.factors import Term
from graphopt.fusion.plan.nest import Nest
from graphopt.fusion.schedule.domain import Domain
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32, INT32
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr


@dataclass(frozen=True)
class Product:
    """The `tall` axes move only the left factor, the `wide` the right, and the `batch` both.

    In a depthwise product, the wide axes move both, and each lane has a left factor of its own.
    """

    nest: Nest
    term: Term
    batch: Index
    tall: Index
    wide: Index
    sizes: Mapping[Expr, Expr]  # of the buffers
    terms: Expr = sc.ZERO  # the column along which a float's bfloat16 terms lie, if it is split

    @staticmethod
    def of(nest: Nest, sizes: Mapping[Expr, Expr]) -> Product | None:
        sums = nest.reductions
        if not nest.columns or nest.sweeps != [sums]:
            return None
        if not all(s.reducer is reducers.MMA and Term.of(s.values[0]) for s in sums):
            return None
        if sums[0].values[0].dtype not in (FLOAT32, INT32) or (single := stacked(nest)) is None:
            return None
        left, right, _, scale, offset, _ = term = known(Term.of(single.reductions[0].values[0]))
        tall = tuple(axis for axis in nest.rows if axis not in right.free)
        wide = tuple(axis for axis in nest.rows if axis in right.free - left.free)
        batch = tuple(axis for axis in nest.rows if axis not in (*tall, *wide))
        if not wide:
            product = Product(single, term, (), tall, batch, sizes)
            in_lanes = bool(batch) and left.op == "load" and product.is_along_lanes(left.offset)
            return product if in_lanes and product._is_padded(left) and scale is None else None
        product = Product(single, term, batch, tall, wide, sizes)
        return (
            product
            if all(product._is_padded(x) for x in (scale, offset) if x is not None)
            else None
        )

    @property
    def is_depthwise(self) -> bool:
        return self.wide[-1] in self.term.left.free

    def _in_vectors(self, offset: Expr) -> tuple[Expr, Expr]:
        domain = Domain(self.nest.rows)
        _, lane = domain.split(domain.merge(domain.axes(self.wide)), LANES)
        return domain.express(offset), lane.index

    def is_along_lanes(self, offset: Expr) -> bool:
        """Whether each vector of the wide axes is one run of memory at this offset."""
        return sc.coefficient_of(*self._in_vectors(offset)) is sc.ONE

    def _wide_loads(self, value: Expr) -> list[Expr]:
        return [e for e in sc.walk([value]) if e.op == "load" and not e.free.isdisjoint(self.wide)]

    def _is_padded(self, value: Expr) -> bool:
        """Whether all that it loads lies in whole vectors, which a tile may read with no guard."""

        def is_whole(buffer: Expr, offset: Expr, guard: Expr) -> bool:
            offset, lane = self._in_vectors(offset)
            is_aligned = (offset - lane) % LANES is sc.ZERO
            size = self.sizes.get(buffer, sc.ONE)
            return is_aligned and size % LANES is sc.ZERO and guard is sc.TRUE

        return all(is_whole(*each.args) for each in self._wide_loads(value))

    @property
    def repeat(self) -> tuple[Expr, Expr] | None:
        """A tall axis, and how many neighbours along it have the same left factor."""
        left = self.term.left
        for axis in self.tall[-1:] if self.nest.piece is not sc.ZERO else ():
            if axis not in left.free:
                return axis, extent(axis)
            for part in sc.walk([left]):
                is_quotient = (
                    part.op == "floordiv" and part.args[0] is axis and part.args[1].is_const
                )
                if is_quotient and axis not in sc.substitute(left, {part: sc.ZERO}).free:
                    return axis, part.args[1]
        return None

    @property
    def weight(self) -> Expr | None:
        """The load that the right factor is, or is widened from."""
        value = self.term.right
        while value.op in ("cast", "field_of", "bit_xor"):
            value = value.args[0]
        return value if value.op == "load" else None

    @property
    def steps(self) -> Index:
        """The columns along which the weight moves. Along any other, one word is taken apart."""
        return tuple(axis for axis in self.nest.columns if axis in known(self.weight).free)

    @property
    def is_in_panels(self) -> bool:
        """Whether the right factor lies in whole vectors, each step's after the last one's."""
        if self.weight is None or not self.steps or not self._is_padded(self.term.right):
            return False
        return sc.coefficient_of(self.weight.offset, self.steps[-1]) is sc.const(LANES)
