"""Computing a product where its readers need it, which makes them its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import (
    Buffer,
    Index,
    Stage,
    extent,
    extents,
    linear,
    load,
    unravel,
    volume,
)
from graphopt.fusion.plan.attention import is_attention
from graphopt.fusion.plan.nest import Nest, refined
from graphopt.ir import scalar as sc
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr


def with_epilogues(stages: Sequence[Stage]) -> list[Stage]:
    """Each product in a piece for each way that it is read, if no element is then computed twice.

    A gate reads two halves of a product, and a split into heads three thirds, in other orders.
    """
    result = list(stages)
    for target in [stage.target for stage in stages]:
        product = next(stage for stage in result if stage.target == target)
        is_product = product.reducer is reducers.MMA or is_attention(product)
        if is_product and (replaced := _in_pieces(product, result)):
            result = replaced
    return result


def _in_pieces(product: Stage, stages: Sequence[Stage]) -> list[Stage] | None:
    pieces: dict[tuple[Index, Expr], Stage] = {}
    result: list[Stage] = []
    for stage in (each for each in stages if each is not product):
        reads: dict[Expr, Expr] = {}
        for read in (each for each in stage.loads() if each.args[0] is product.target.symbol):
            _, offset, guard = read.args
            if stage.reducer is not None or guard is not sc.TRUE:
                return None
            if (key := (stage.axes, offset)) not in pieces:
                pieces[key] = _piece(product, *key, len(pieces))
                result.append(pieces[key])
            reads[read] = load(pieces[key].target.symbol, pieces[key].offset)
        result.append(stage.rewritten(sc.Rewrite(reads)) if reads else stage)
    if is_attention(product) and (len(pieces) != 1 or not _keeps_heads(*pieces.values())):
        return None
    computed = sc.add_all(piece.target.size for piece in pieces.values())
    return result if pieces and sc.is_nonnegative(product.target.size - computed) else None


def _keeps_heads(attention: Stage) -> bool:
    """Whether a reader's axes still end in some that move only the values, and a head's worth."""
    nest = refined(Nest(attention.axes[:-1], attention.reduced, (attention,)))
    score, value, query, key = nest.stages[0].values
    last = nest.rows[-1]
    return extent(last).is_const and last in value.free - score.free - query.free - key.free


def _piece(product: Stage, axes: Index, offset: Expr, number: int) -> Stage:
    """The product at `offset` for each point of a reader's axes, those in the product's order."""
    strides = {axis: sc.coefficient_of(offset, axis) for axis in axes if axis is not sc.ZERO}
    steps = {axis: stride.hi for axis, stride in strides.items() if stride is not None}
    rows = tuple(sorted(steps, key=lambda a: -steps[a]) if len(steps) == len(strides) else strides)
    *kept, depth = product.axes
    step = sc.position("k", extent(depth))
    places = zip(kept, unravel(offset, extents(kept)), strict=True)
    moved = sc.Rewrite({depth: step, **{axis: at for axis, at in places if axis is not sc.ZERO}})
    symbol = sc.symbol(f"{product.target.symbol.name}_{number}", product.target.symbol.dtype)
    target, values = Buffer(symbol, volume(rows)), tuple(map(moved, product.values))
    return Stage(
        target, linear(rows, extents(rows)), values, (*rows, step), product.reducer, (step,)
    )


def stacked(nest: Nest) -> Nest | None:
    """The nest with its products as one, if they are pieces of one at equal distances.

    Their code is then not repeated. A reader finds each piece at its number among them.
    """
    first, *others = nest.reductions
    if not others:
        return nest
    terms = [stage.values[0] for stage in nest.reductions]
    reads = [[each for each in sc.walk(term.args[1:]) if each.op == "load"] for term in terms]
    if any(len(each) != 1 for each in reads):
        return None
    (read,) = reads[0]
    distances = [(each.args[1] - read.args[1]).static for (each,) in reads]
    places = sorted(distance for distance in distances if distance is not None)
    piece = sc.position("piece", sc.const(len(terms)))

    def moved(distance: Expr | int) -> Expr:
        return sc.substitute(terms[0], {read: load(read.args[0], read.args[1] + distance)})

    if len(set(places)) < len(terms) or len({b - a for a, b in pairwise(places)}) > 1:
        return None
    if any(
        moved(known(distance)) is not term for distance, term in zip(distances, terms, strict=True)
    ):
        return None
    start = first.offset * extent(piece)
    stack = replace(
        first,
        target=Buffer(first.target.symbol, first.target.size * extent(piece)),
        offset=start + piece,
        values=(moved(piece * (places[1] - places[0]) + places[0]),),
        axes=(*nest.rows, piece, *nest.columns),
    )
    results = {
        load(stage.target.symbol, stage.offset): load(
            stack.target.symbol, start + places.index(known(at))
        )
        for stage, at in zip(nest.reductions, distances, strict=True)
    }
    return replace(nest, stages=(stack, *(s.rewritten(sc.Rewrite(results)) for s in nest.stores)))
