"""Accumulators, and how each level of an rfactor chain brings partial results together."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence

from graphopt.fusion.decompose.primitives import Buffer, Stage, extents, linear, load, volume
from graphopt.fusion.decompose.reducers import State
from graphopt.fusion.loops.statements import (
    Assign,
    Barrier,
    Declare,
    Loop,
    Note,
    Statement,
    Store,
    When,
    read,
)
from graphopt.fusion.schedule.domain import Axis, Binding, Domain
from graphopt.fusion.schedule.staging import Layout
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


class Accumulator:
    """A reduction's state, with a value per lane until the lanes are combined into the first."""

    def __init__(self, stage: Stage, layout: Layout, lane: Expr) -> None:
        assert stage.reducer is not None
        self.reducer, self.lane = stage.reducer, lane
        self.slot, self.slots = layout.offset(), layout.size.hi
        name, dtype = stage.target.symbol.name, stage.target.symbol.dtype
        self.identity = self.reducer.identity(dtype)
        self.parts = [sc.symbol(f"{name}_part{k}", dtype) for k in range(len(self.identity))]

    def in_slot(self, slot: Expr) -> Accumulator:
        other = copy.copy(self)
        other.slot = slot
        return other

    def of_block(self) -> Accumulator:
        """For the terms since this sum last took any in."""
        other = copy.copy(self)
        other.parts = [sc.symbol(f"{part.name}_block", part.dtype) for part in self.parts]
        return other

    def take_in(self, block: Accumulator) -> list[Statement]:
        """A plain sum is Kahan's: the next block starts from what this addition loses."""
        if len(self.parts) > 1:
            return [self.absorb(block.state(by_lane=True), sc.TRUE), block.reset()]
        (total,), (terms,) = self.state(by_lane=True), block.state(by_lane=True)
        raised = total + terms
        lost = terms - (raised - total)
        kept = sc.where(sc.call("abs", lost) < math.inf, lost, 0)
        return [Assign([*self.parts, *block.parts], self.slot, [raised, kept])]

    def declare(self) -> list[Statement]:
        return [Declare(part, self.slots) for part in self.parts]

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
    """The statements that reduce the leaves which `level` reduces, within one launch."""
    leaf = level.reduced[0]
    if leaf.extent is sc.ONE:
        return []
    by_lane = bool(level.bound_to(Binding.VECTOR))  # an earlier rfactor may have taken the lanes
    match level.binding(leaf):
        case Binding.VECTOR:
            return [Note("across the lanes"), *_across_lanes(leaf, sums, lane)]
        case Binding.THREAD_X:
            return [Note("across the warp"), _across_warp(leaf, sums, by_lane)]
        case Binding.THREAD_Y | Binding.CLUSTER:
            lines = _through_shared_memory(level, sums, by_lane, shared)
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

    body: list[Statement] = list(map(exchanged, sums))
    taken = body if steps.is_const else [When(step < steps, body)]
    return Loop(step, sc.ZERO, sc.const(steps.hi), taken, unrolled=True)


def _through_shared_memory(
    level: Domain, sums: Sequence[Accumulator], by_lane: bool, shared: dict[Expr, Buffer]
) -> list[Statement]:
    """Each leaf that is left at this level has a place there; in a cluster, in each block's."""
    leaf = level.reduced[0]
    in_cluster = level.binding(leaf) is Binding.CLUSTER
    order = (Binding.THREAD_Z, Binding.THREAD_Y, Binding.THREAD_X, Binding.VECTOR)
    index = [axis.index for binding in order for axis in level.bound_to(binding)]
    joined = (Binding.THREAD_X, Binding.THREAD_Y)
    gone = [a for a, b in level.bindings.items() if b in joined and a not in level.leaves]
    speaks = sc.and_(*(axis.index < 1 for axis in gone))
    source = sc.position("source", leaf.extent)
    own = linear(index, extents(index))

    def theirs(buffer: Expr) -> Expr:
        if in_cluster:
            return sc.call("load_from_peer", buffer, own, source)
        return load(buffer, sc.substitute(own, {leaf.index: source}))

    group = "cluster" if in_cluster else "block"
    stores: list[Statement] = []
    gathers = []
    for each in sums:
        symbols = [sc.symbol(f"{part.name}_{group}", part.dtype) for part in each.parts]
        shared.update((symbol, Buffer(symbol, volume(index))) for symbol in symbols)
        state = each.state(by_lane)
        stores += [Store(s, own, part, speaks) for s, part in zip(symbols, state, strict=True)]
        gathers.append(each.assign(each.reducer.combine(state, tuple(map(theirs, symbols)))))
    lines = [Note(f"across the {group}"), *stores, Barrier(in_cluster)]
    lines += [*(each.reset() for each in sums), Loop(source, sc.ZERO, leaf.extent, gathers)]
    # A block's shared memory ends with it, so none may finish while another still reads.
    return [*lines, Barrier(in_cluster)] if in_cluster else lines
