"""The cost model. Its unit is a byte of memory traffic, and it is the same on every machine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.attending import Factors
from graphopt.fusion.decompose.primitives import Program, volume
from graphopt.fusion.plan.factors import Term
from graphopt.fusion.plan.nest import Nest
from graphopt.fusion.plan.strides import vector_axis
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32, INDEX
from graphopt.ir.scalar import Expr
from graphopt.ir.scalar.functions import SPEEDS, Speed

NODE = 20_000  # onnxruntime's own work for a node: a microsecond or two of a CPU's bandwidth
LAUNCH = 20_000
_NOMINAL_DIM = 32
_TERMS_PER_COPY = 8  # multiply-adds of a product in the time that an element is copied
_BYTES = {Speed.FREE: 0, Speed.CHEAP: 0.25, Speed.SLOW: 3, Speed.VECTOR: 3, Speed.LIBRARY: 60}


def _nominal(size: Expr) -> int:
    return max(1, sc.evaluate(size, dict.fromkeys(size.free, _NOMINAL_DIM)))


def _speed(expr: Expr) -> Speed:
    speed = Speed.FREE if expr.dtype is INDEX else SPEEDS.get(expr.op, Speed.CHEAP)
    if not expr.dtype.is_float and speed is not Speed.FREE:
        return Speed.SLOW if speed is Speed.SLOW else Speed.CHEAP
    return Speed.LIBRARY if speed is Speed.VECTOR and expr.dtype is not FLOAT32 else speed


def is_scalar_on_cpu(nests: Sequence[Nest]) -> bool:
    return any(_speed(expr) is Speed.LIBRARY for nest in nests for expr in nest.expressions())


def wastes_draws(nests: Sequence[Nest]) -> bool:
    """Whether vectors of random numbers are drawn out of order, or again for each row."""
    for nest in nests:
        for draw in (expr for expr in nest.expressions() if expr.op == "uniform"):
            for axis in draw.free.intersection(vector_axis(nest)):
                is_in_order = sc.coefficient_of(draw.args[-1], axis) is sc.ONE
                if not (is_in_order and draw.free.issuperset((*nest.rows, *nest.columns))):
                    return True
    return False


def _arithmetic(expr: Expr) -> float:
    """The bytes that move in the time of one evaluation."""
    return _BYTES[_speed(expr)]


def _nest_cost(nest: Nest, sizes: dict[Expr, int]) -> float:
    axes = {axis: _nominal(volume([axis])) for axis in (*nest.rows, *nest.columns)}
    points = _nominal(nest.points)

    def reach(expr: Expr) -> int:
        count = 1
        for axis in expr.free & axes.keys():
            count *= axes[axis]
        return count

    touched = Counter[Expr]()
    for access in nest.accesses:
        touched[access.buffer] += reach(access.offset)
    traffic = sum(
        min(count, sizes[buffer]) * buffer.dtype.size for buffer, count in touched.items()
    )
    # What varies along the vector is computed at every point, however often it repeats.
    along = vector_axis(nest)
    work = sum(
        weight * (reach(expr) if expr.free.isdisjoint(along) else points)
        for expr in nest.expressions()
        if (weight := _arithmetic(expr))
    )
    return LAUNCH + traffic + work


def work_of(nest: Nest) -> Expr:
    """In elements copied, which decides how many threads a CPU kernel is worth."""
    for stage in (each for each in nest.reductions if len(each.values) == len(Factors._fields)):
        read = (volume(factor.free.intersection(stage.axes)) for factor in stage.values[1:2])
        return 2 * volume(stage.axes) // _TERMS_PER_COPY + 4 * sc.add_all(read)
    for stage in (stage for stage in nest.reductions if stage.reducer is reducers.MMA):
        factors = (Term.of(stage.values[0]) or ())[:2]
        read = (volume(factor.free.intersection(stage.axes)) for factor in factors)
        return volume(stage.axes) // _TERMS_PER_COPY + sc.add_all(read)
    per_point = max(len(nest.stores), 1) + int(sum(map(_arithmetic, nest.expressions())) / 4)
    return nest.points * per_point


def plan_cost(program: Program, nests: Sequence[Nest]) -> float:
    stored = {s.target.symbol: s.target.size for nest in nests for s in nest.stores}
    sizes = {symbol: _nominal(size) for symbol, size in (program.sizes | stored).items()}
    return NODE + sum(_nest_cost(nest, sizes) for nest in nests)
