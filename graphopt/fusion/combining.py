"""Accumulators, and how each level of an rfactor chain brings partial results together."""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.fusion.domain import Axis, Binding, Domain
from graphopt.fusion.loops import Assign, Barrier, Declare, Loop, Note, Statement, Store, When, read
from graphopt.fusion.primitives import Buffer, Stage, extents, linear, load, volume
from graphopt.fusion.reducers import State
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


class Accumulator:
    """A reduction's state, with a value per lane until the lanes are combined into the first."""

    def __init__(self, stage: Stage, slot: Expr, lane: Expr) -> None:
        assert stage.reducer is not None
        self.reducer, self.slot, self.lane = stage.reducer, slot, lane
        name, dtype = stage.target.symbol.name, stage.target.symbol.dtype
        self.identity = self.reducer.identity(dtype)
        self.parts = [sc.symbol(f"{name}_part{k}", dtype) for k in range(len(self.identity))]

    def declare(self, slots: int) -> list[Statement]:
        return [Declare(part, slots) for part in self.parts]

    def at(self, lane: Expr) -> State:
        return tuple(read(part, self.slot, lane) for part in self.parts)

    def state(self, by_lane: bool) -> State:
        return self.at(self.lane if by_lane else sc.ZERO)

    def result(self, by_lane: bool) -> Expr:
        return self.reducer.finish(self.state(by_lane))

    def assign(self, state: State) -> Statement:
        return Assign(self.parts, self.slot, state)

    def reset(self) -> Statement:
        return self.assign(self.identity)

    def absorb(self, given: State, real: Expr) -> Statement:
        """Where a point is only padding, the state stays: it contributes the identity."""
        old = self.state(by_lane=True)
        new = self.reducer.absorb(old, given)
        return self.assign(tuple(sc.where(real, a, b) for a, b in zip(new, old, strict=True)))


def combine_level(
    level: Domain, sums: Sequence[Accumulator], lane: Expr, shared: dict[Expr, Buffer]
) -> list[Statement]:
    """The statements that reduce the leaves which `level` reduces, within one block."""
    leaf = level.reduced[0]
    if leaf.extent is sc.ONE:
        return []
    by_lane = bool(level.bound_to(Binding.VECTOR))  # an earlier rfactor may have taken the lanes
    match level.binding(leaf):
        case Binding.VECTOR:
            return [Note("across the lanes"), *_across_lanes(leaf, sums, lane)]
        case Binding.THREAD_X:
            return [Note("across the warp"), _across_warp(leaf, sums, by_lane)]
        case Binding.THREAD_Y:
            lines = [Note("across the block"), *_across_block(level, sums, by_lane, shared)]
            return [When(leaf.extent > 1, lines)] if leaf.extent.lo <= 1 else lines
    return []  # serial leaves were the sweep itself, and the grid's take another launch


def _across_lanes(leaf: Axis, sums: Sequence[Accumulator], lane: Expr) -> list[Statement]:
    distances = [int(leaf.extent) >> step for step in range(1, int(leaf.extent).bit_length())]
    return [
        each.assign(each.reducer.combine(each.at(lane), each.at(sc.xor(lane, sc.const(distance)))))
        for distance in distances
        for each in sums
    ]


def _across_warp(leaf: Axis, sums: Sequence[Accumulator], by_lane: bool) -> Statement:
    """A butterfly, after which every thread of the row has the result."""
    steps = sc.ceil_log2(leaf.extent)
    step = sc.symbol("step", lo=0, hi=steps.hi)

    def exchanged(each: Accumulator) -> Statement:
        own = each.state(by_lane)
        other = tuple(sc.call("shuffle", part, sc.pow2(step)) for part in own)
        return each.assign(each.reducer.combine(own, other))

    return Loop(step, sc.ZERO, steps, list(map(exchanged, sums)), unrolled=steps.is_const)


def _across_block(
    level: Domain, sums: Sequence[Accumulator], by_lane: bool, shared: dict[Expr, Buffer]
) -> list[Statement]:
    """Through shared memory, which has a place for each leaf that is left at this level."""
    leaf = level.reduced[0]
    order = (Binding.THREAD_Z, Binding.THREAD_Y, Binding.THREAD_X, Binding.VECTOR)
    index = [axis.index for binding in order for axis in level.bound_to(binding)]
    gone = [a for a, b in level.bindings.items() if b is Binding.THREAD_X and a not in level.leaves]
    speaks = sc.and_(*(axis.index < 1 for axis in gone))
    source = sc.position("source", leaf.extent)
    own = linear(index, extents(index))
    theirs = sc.substitute(own, {leaf.index: source})
    stores: list[Statement] = []
    gathers = []
    for each in sums:
        symbols = [sc.symbol(f"{part.name}_shared", part.dtype) for part in each.parts]
        shared.update((symbol, Buffer(symbol, volume(index))) for symbol in symbols)
        state = each.state(by_lane)
        stores += [Store(s, own, part, speaks) for s, part in zip(symbols, state, strict=True)]
        other = tuple(load(symbol, theirs) for symbol in symbols)
        gathers.append(each.assign(each.reducer.combine(state, other)))
    resets = [each.reset() for each in sums]
    return [*stores, Barrier(), *resets, Loop(source, sc.ZERO, leaf.extent, gathers)]
