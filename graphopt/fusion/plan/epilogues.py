"""Computing a product where its readers need it, which makes them its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.attending import is_attention
from graphopt.fusion.decompose.primitives import (
    Buffer,
    Index,
    Stage,
    extent,
    extents,
    linear,
    load,
    positions,
    unravel,
    volume,
)
from graphopt.fusion.plan.nest import Nest, refined
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


def with_epilogues(stages: Sequence[Stage]) -> list[Stage]:
    """Each product in a piece for each way that it is read, if no element is then computed twice.

    A gate reads two halves of a product, and a split into heads three thirds, in other orders.
    """
    result = list(stages)
    for target in [stage.target for stage in stages if stage.reducer]:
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
        for read in (each for each in stage.loads() if each.buffer is product.target.symbol):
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
    score, value, query, key, _ = nest.stages[0].values
    own = value.free - score.free - query.free - key.free
    return any(extent(last).is_const and last in own for last in nest.rows[-1:])


def _piece(product: Stage, axes: Index, offset: Expr, number: int) -> Stage:
    """The product at `offset` for each point of a reader's axes, those in the product's order."""
    strides = {axis: sc.coefficient_of(offset, axis) for axis in axes if axis is not sc.ZERO}
    steps = {axis: stride.hi for axis, stride in strides.items() if stride is not None}
    rows = tuple(sorted(steps, key=lambda a: -steps[a]) if len(steps) == len(strides) else strides)
    kept = [axis for axis in product.axes if axis is not sc.ZERO and axis not in product.reduced]
    depth = positions("k", extents(product.reduced))
    places = (*unravel(offset, extents(kept)), *depth)
    moved = sc.Rewrite(dict(zip((*kept, *product.reduced), places, strict=True)))
    symbol = sc.symbol(f"{product.target.symbol.name}_{number}", product.target.symbol.dtype)
    target, values = Buffer(symbol, volume(rows)), tuple(map(moved, product.values))
    offset = linear(rows, extents(rows))
    return Stage(target, offset, values, (*rows, *depth), product.reducer, depth)


def stacked(nest: Nest) -> Nest | None:
    """The nest with its products as one, if they are pieces of one at equal distances.

    Their code is then not repeated. A reader finds each piece at its number among them.
    """
    first, *others = nest.reductions
    if not others:
        return nest
    terms = [stage.values[0] for stage in nest.reductions]
    reads = [list(stage.loads()) for stage in nest.reductions]
    if len(set(map(len, reads))) > 1:
        return None
    gaps = [[b.offset - a.offset for a, b in zip(reads[0], r, strict=True)] for r in reads]
    order = sorted(range(len(terms)), key=lambda number: sum(gap.lo for gap in gaps[number]))
    pairs = list(zip(reads[order[0]], reads[order[1]], strict=True))
    piece = sc.position("piece", sc.const(len(terms)))

    def moved(place: Expr | int) -> Expr:
        loads = {a: load(a.buffer, a.offset + (b.offset - a.offset) * place) for a, b in pairs}
        return sc.substitute(terms[order[0]], loads)

    is_even = all(moved(place) is terms[number] for place, number in enumerate(order))
    if not is_even or not all(gap.is_const for each in gaps for gap in each):
        return None
    start = first.offset * extent(piece)
    stack = replace(
        first,
        target=Buffer(first.target.symbol, first.target.size * extent(piece)),
        offset=start + piece,
        values=(moved(piece),),
        axes=(*nest.rows, piece, *nest.columns),
    )
    results = {
        load(stage.target.symbol, stage.offset): load(stack.target.symbol, start + order.index(n))
        for n, stage in enumerate(nest.reductions)
    }
    return replace(nest, stages=(stack, *(s.rewritten(sc.Rewrite(results)) for s in nest.stores)))
