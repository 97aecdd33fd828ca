"""The cost model. Its unit is a byte of memory traffic, and it is the same on every machine."""

from __future__ import annotations

from collections import Counter

from graphopt.fusion.kernel import Plan
from graphopt.fusion.nest import Nest
from graphopt.fusion.primitives import volume
from graphopt.fusion.schedule import reduces_outer_axis
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32, INDEX
from graphopt.ir.scalar import Expr

NODE = 20_000  # onnxruntime's own work for a node: a microsecond or two of a CPU's bandwidth
LAUNCH = 20_000
_NOMINAL_DIM = 32
_FREE = frozenset({"const", "symbol", "load", "check"})
# On floats, both devices do these a vector at a time. The rest call the maths library per lane.
CHEAP = frozenset("abs add and eq le lt max min mul neg not or sub where".split())
VECTORISED = frozenset(
    """ceil cos div erf exp expm1 floor log log1p quick_div quick_exp quick_reciprocal round sin
    sqrt tanh""".split()
)


def _nominal(size: Expr) -> int:
    return max(1, sc.evaluate(size, dict.fromkeys(size.free, _NOMINAL_DIM)))


def _calls_libm(expr: Expr) -> bool:
    if expr.op in _FREE or expr.op in CHEAP or not expr.dtype.is_float:
        return False
    by_instruction = expr.op in ("cast", "ceil", "div", "floor", "round", "sqrt")
    return not by_instruction and (expr.op not in VECTORISED or expr.dtype is not FLOAT32)


def is_scalar_on_cpu(plan: Plan) -> bool:
    return any(_calls_libm(expr) for nest in plan.nests for expr in nest.expressions())


def _arithmetic(expr: Expr) -> float:
    """The bytes that move in the time of one evaluation."""
    if expr.op in _FREE or expr.dtype is INDEX:
        return 0
    return 60 if _calls_libm(expr) else 3 if expr.op in VECTORISED else 0.25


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
    touched.update({symbol: sizes[symbol] for symbol in nest.exported})
    traffic = sum(
        min(count, sizes[buffer]) * buffer.dtype.size for buffer, count in touched.items()
    )
    # What varies along the vector is computed at every point, however often it repeats.
    along = (nest.rows if not nest.columns or reduces_outer_axis(nest) else nest.columns)[-1:]
    work = sum(
        weight * (reach(expr) if expr.free.isdisjoint(along) else points)
        for expr in nest.expressions()
        if (weight := _arithmetic(expr))
    )
    return LAUNCH + traffic + work


def work_per_point(nest: Nest) -> int:
    """In elements copied, which decides how many threads a CPU kernel is worth."""
    stores = sum(stage.reducer is None for stage in nest.stages)
    return max(stores, 1) + int(sum(map(_arithmetic, nest.expressions())) / 4)


def plan_cost(plan: Plan) -> float:
    buffers = (*plan.program.inputs, *(stage.target for stage in plan.program.stages))
    sizes = {buffer.symbol: _nominal(buffer.size) for buffer in buffers}
    return NODE + sum(_nest_cost(nest, sizes) for nest in plan.nests)
