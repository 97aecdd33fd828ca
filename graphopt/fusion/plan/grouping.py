"""Sharing a program's stages out among as few loop nests as will hold them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations, product

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.attending import is_attention
from graphopt.fusion.decompose.primitives import (
    Index,
    Program,
    Refusal,
    Stage,
    extents,
    linear,
    positions,
    unravel,
    volume,
)
from graphopt.fusion.plan.caches import with_caches
from graphopt.fusion.plan.epilogues import with_epilogues
from graphopt.fusion.plan.factors import with_stored_factors
from graphopt.fusion.plan.nest import Nest, connected, refined
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT64, INT64, UINT64
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr

_MAX_PERMUTED = 5  # axes
_MAX_PIECES = 8  # of a product, whose accumulators wait in the cache
_MAX_REDUCTIONS = 6  # in a nest: each takes shared memory, of which some GPUs have only 99 KiB
_MAX_WIDE_VALUES = 128  # in a nest: a CPU keeps each vector of 64-bit elements on its stack


def plan_nests(program: Program) -> list[Nest]:
    nests: list[Nest] = []
    for stage in with_epilogues(with_stored_factors(_needed(program))):
        stage = replace(stage, axes=tuple(axis for axis in stage.axes if axis is not sc.ZERO))
        feeding = [i for i, n in enumerate(nests) if any(stage.reads(s.target) for s in n.stages)]
        for index in reversed(range(max(feeding, default=0), len(nests))):
            if (joined := _joined(nests[index], stage)) is not None:
                nests[index] = joined
                break
        else:
            nests.append(_begun(stage))
    if any(_wide_values(nest) > _MAX_WIDE_VALUES for nest in nests):
        raise Refusal("the kernel would need too much of a thread's stack")
    outputs = [stage for stage in program.stages if stage.target.symbol in program.outputs]
    return connected(with_caches([refined(nest) for nest in nests], outputs), "stored")


def _wide_values(nest: Nest) -> int:
    return sum(each.dtype in (FLOAT64, INT64, UINT64) for each in nest.expressions() if each.args)


def _needed(program: Program) -> list[Stage]:
    kept: list[Stage] = []
    for stage in reversed(program.stages):
        if stage.target.symbol in program.outputs or any(s.reads(stage.target) for s in kept):
            kept.append(stage)
    return kept[::-1]


def _kept(stage: Stage) -> Index:
    return tuple(axis for axis in stage.axes if axis not in stage.reduced)


def _begun(stage: Stage) -> Nest:
    rows, columns = positions("r", extents(_kept(stage))), positions("c", extents(stage.reduced))
    names = dict(zip((*_kept(stage), *stage.reduced), (*rows, *columns), strict=True))
    axes = tuple(names[axis] for axis in stage.axes)
    placed = replace(stage.rewritten(sc.Rewrite(names)), axes=axes, reduced=columns)
    return Nest(rows, columns, (placed,))


def _flat(own: Index, theirs: Index) -> dict[Expr, Expr] | None:
    """One set of axes in terms of another that has as many points, both in row-major order."""
    if volume(own) is not volume(theirs):
        return None
    if extents(own) == extents(theirs):
        return dict(zip(own, theirs, strict=True))
    return dict(zip(own, unravel(linear(theirs, extents(theirs)), extents(own)), strict=True))


def _subdivide(own: Index, theirs: Index) -> bool:
    """Whether two sets of axes are groupings of one finer set, and so map without a division."""
    sizes = ([volume(axes[i:]) for i in range(len(axes))] for axes in (own, theirs))
    nested = (a % b is sc.ZERO or b % a is sc.ZERO for a, b in product(*sizes))
    return volume(own) is volume(theirs) and all(nested)


def _permuted(own: Index, theirs: Index) -> Index | None:
    """The outer axes in an order that fits another set, as heads and positions may need."""
    if not 2 < len(own) <= _MAX_PERMUTED or volume(own) is not volume(theirs):
        return None
    orders = ((*outer, own[-1]) for outer in permutations(own[:-1]))
    return next((order for order in orders if _subdivide(order, theirs)), None)


def _placements(nest: Nest, stage: Stage) -> Iterator[tuple[dict[Expr, Expr], Index]]:
    """Ways to name the stage's axes in the nest's, each with the nest's axes that it covers."""
    natural = nest.stages[0].axes

    def by_role(kept: Index, swept: Index) -> Iterator[tuple[dict[Expr, Expr], Index]]:
        rows, columns = _flat(kept, nest.rows), _flat(swept, nest.columns)
        if rows is not None and columns is not None:
            yield rows | columns, natural

    if stage.reducer is not None:
        yield from by_role(_kept(stage), stage.reduced)
        return
    for covered in (natural, nest.rows):
        if (names := _flat(stage.axes, covered)) is not None:
            yield names, covered
    if not nest.columns and (order := _permuted(stage.axes, natural)) is not None:
        yield known(_flat(order, natural)), natural
    # A transposed result: the axes by which it reads a reduction are its rows, slowest first.
    for load in stage.loads():
        if any(load.buffer is other.target.symbol for other in nest.reductions):
            strides = {axis: sc.coefficient_of(load.offset, axis) for axis in stage.axes}
            used = {a: s for a, s in strides.items() if s is not None and s is not sc.ZERO}
            kept = tuple(sorted(used, key=lambda axis: -used[axis].hi))
            if (names := _flat(kept, nest.rows)) is not None and len(kept) == len(stage.axes):
                yield names, nest.rows
            yield from by_role(kept, tuple(axis for axis in stage.axes if axis not in kept))
            return


def _joined(nest: Nest, stage: Stage) -> Nest | None:
    """The nest with the stage in it, if the stage needs only its own row's reductions."""
    most = _MAX_PIECES if stage.reducer is reducers.MMA else _MAX_REDUCTIONS
    if stage.reducer is not None and len(nest.reductions) == most:
        return None
    if any(stage.reads(store.target) for store in nest.stores):
        return None
    # Attention and products share a nest only with their epilogues, and a product with its pieces.
    first = nest.stages[0]
    is_tiled = is_attention(first) or first.reducer is reducers.MMA
    if is_attention(stage) or (stage.reducer is reducers.MMA and first.reducer is not reducers.MMA):
        return None
    is_piece = stage.reducer is reducers.MMA
    is_epilogue = not stage.reducer and any(stage.reads(s.target) for s in nest.reductions)
    if is_tiled and not (is_piece or is_epilogue):
        return None
    row = {other.target.symbol: other.offset for other in nest.reductions}
    present = {(access.buffer, access.offset) for access in nest.accesses} | set(row.items())
    for names, covered in _placements(nest, stage):
        placed = stage.rewritten(sc.Rewrite(names))
        reads = {(load.buffer, load.offset) for load in placed.loads()}
        # Pieces of one tensor share no element, but they can share a launch.
        alike = not nest.columns and _subdivide(tuple(names), covered)
        shares = reads & present or (alike and dict(reads).keys() & dict(present).keys())
        if is_tiled and not is_piece and covered != nest.rows:
            continue
        if shares and all(row.get(buffer, at) is at for buffer, at in reads):
            placed = replace(placed, axes=covered, reduced=nest.columns if stage.reducer else ())
            return replace(nest, stages=(*nest.stages, placed))
    return None
