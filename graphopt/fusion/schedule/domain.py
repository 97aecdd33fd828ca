"""Iteration domains: root axes, and a history of transforms that leads to the leaf axes.

Loops, indices and bounds predicates are all derived from that history.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from graphopt.fusion.decompose.primitives import GUARDED, extent
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr
from graphopt.ir.scalar.rewrite import rebuild


class Kind(enum.Enum):
    ITERATION = "i"
    REDUCTION = "r"
    BROADCAST = "b"  # a stand-in of size 1, where a nest has no axis of the kind asked for


class Binding(enum.Enum):
    SERIAL = "serial"
    UNROLLED = "unrolled"
    MMA = "mma"  # the depth of a product, along which a matrix instruction is repeated
    TILE = "tile"  # left to the schedules of the stages that are placed around it
    REPEAT = "repeat"  # rows that share their reductions, and differ only in what they store
    VECTOR = "vector"
    THREAD_X = "thread.x"
    THREAD_Y = "thread.y"
    THREAD_Z = "thread.z"
    CLUSTER = "cluster"  # blocks that run together, and can read each other's shared memory
    GRID = "grid"


@dataclass(frozen=True)
class Axis:
    name: str
    extent: Expr

    @property
    def index(self) -> Expr:
        return sc.position(self.name, self.extent)


@dataclass(frozen=True)
class Transform:
    """`sources` give way to `results`. Their indices are `formulas`, wherever `bound` holds."""

    label: str
    sources: tuple[Axis, ...]
    results: tuple[Axis, ...]
    formulas: tuple[Expr, ...]
    bound: Expr = sc.TRUE


class Domain:
    def __init__(self, iteration: Iterable[Expr] = (), reduction: Iterable[Expr] = ()) -> None:
        kinds = ((Kind.ITERATION, iteration), (Kind.REDUCTION, reduction))
        self.kinds = {Axis(i.name or "unit", extent(i)): kind for kind, axes in kinds for i in axes}
        self.root = tuple(self.kinds)
        self.rfactor_domain: tuple[Axis, ...] | None = None
        self.leaves = list(self.root)
        self.history: list[Transform] = []
        self.bindings: dict[Axis, Binding] = {}
        # An index past the end of one of these breaks a bound that is already there.
        self._fenced: frozenset[Axis] = frozenset()

    def clone(self) -> Domain:
        """A copy with the same axes under the same names, to be scheduled in another way."""
        twin = copy.copy(self)
        twin.kinds, twin.bindings = dict(self.kinds), dict(self.bindings)
        twin.leaves, twin.history = list(self.leaves), list(self.history)
        return twin

    def axes(self, indices: Iterable[Expr]) -> list[Axis]:
        by_index = {axis.index: axis for axis in self.root}
        return [by_index[index] for index in indices]

    def binding(self, axis: Axis) -> Binding:
        return self.bindings.get(axis, Binding.SERIAL)

    def bound_to(self, *bindings: Binding) -> list[Axis]:
        return [leaf for leaf in self.leaves if self.binding(leaf) in bindings]

    def is_reduced(self, axis: Axis) -> bool:
        return self.kinds[axis] is Kind.REDUCTION

    @property
    def reduced(self) -> list[Axis]:
        return list(filter(self.is_reduced, self.leaves))

    def _new(self, name: str, size: Expr, kind: Kind, abbreviated: bool = False) -> Axis:
        taken = {axis.name for axis in self.kinds}
        name = name if name not in taken else f"{name}{len(taken)}"
        axis = Axis(name, sc.named(f"{name}_count", size) if abbreviated else size)
        self.kinds[axis] = kind
        return axis

    def _apply(self, transform: Transform) -> None:
        place = self.leaves.index(transform.sources[0])
        self.leaves[place:place] = transform.results
        for source in transform.sources:
            self.leaves.remove(source)
        self.history.append(transform)

    def split(
        self, axis: Axis, factor: Expr | int, names: str = "outer inner", *, outer: bool = False
    ) -> tuple[Axis, Axis]:
        """`factor` is the extent of the inner axis, or with `outer`, of the outer one."""
        given = sc.add(factor, None)
        other = sc.ceil_div(axis.extent, given)
        sizes = (given, other) if outer else (other, given)
        even = sc.product(sizes) is axis.extent
        high, low = (
            self._new(name, size, self.kinds[axis], abbreviated=not even)
            for name, size in zip(names.split(), sizes, strict=True)
        )
        index = high.index * low.extent + low.index
        bound = sc.TRUE if even or axis in self._fenced else index < axis.extent
        if high.index in bound.free or (axis in self._fenced and high.extent is not sc.ONE):
            self._fenced |= {high}
        self._apply(Transform("split", (axis,), (high, low), (index,), bound))
        return high, low

    def merge(self, axes: Sequence[Axis], name: str = "merged") -> Axis:
        """The first axis is the slowest."""
        if not axes:
            stand_in = self._new(name, sc.ONE, Kind.BROADCAST)
            self.root, self.leaves = (stand_in, *self.root), [stand_in, *self.leaves]
            return stand_in
        merged = axes[-1]
        for slower in reversed(axes[:-1]):
            if self.is_reduced(slower) != self.is_reduced(merged):
                raise ValueError("a reduction axis cannot merge with an iteration axis")
            both = self._new(name, slower.extent * merged.extent, self.kinds[merged])
            formulas = (both.index // merged.extent, both.index % merged.extent)
            self._fenced |= {both} if slower in self._fenced else set()
            self._apply(Transform("merge", (slower, merged), (both,), formulas))
            merged = both
        return merged

    def shift(self, axis: Axis, amount: Expr, slack: Expr) -> Axis:
        """Start `amount <= slack` points early, so that a later split cuts at aligned addresses."""
        moved = self._new("shifted", axis.extent + slack, self.kinds[axis])
        index = moved.index - self.express(amount)
        bound = (index >= 0) & (index < axis.extent)
        self._fenced |= {moved} if moved.index in bound.free else set()
        self._apply(Transform("shift", (axis,), (moved,), (index,), bound))
        return moved

    def narrow(self, axis: Axis, start: Expr, count: Expr) -> Axis:
        """Only a stretch that each task works out for itself. The rest must not matter."""
        stretch = self._new("stretch", count, self.kinds[axis])
        self._apply(Transform("narrow", (axis,), (stretch,), (start + stretch.index,)))
        return stretch

    def reorder(self, *order: Axis) -> None:
        """Put these leaves last, in this order."""
        self.leaves = [leaf for leaf in self.leaves if leaf not in order] + list(order)

    def index_of(self, binding: Binding) -> Expr:
        """Of the one leaf with this binding, or zero if there is none."""
        return next((leaf.index for leaf in self.bound_to(binding)), sc.ZERO)

    def bind(self, binding: Binding, *axes: Axis) -> None:
        self.bindings.update(dict.fromkeys(axes, binding))

    def express(self, expr: Expr, since: int = 0) -> Expr:
        """An expression of the root axes, in the leaves. Its loads keep within the bounds."""
        for transform in self.history[since:]:
            expr = _replayed(transform, expr)
        return expr

    def bounds(self, reduction: bool) -> Expr:
        """Where the leaves stand for a real point, along the reduction axes or along the rest."""
        return sc.and_(
            *(
                self.express(transform.bound, step + 1)
                for step, transform in enumerate(self.history)
                if self.is_reduced(transform.sources[0]) == reduction
            )
        )

    def rfactor(self, positions: Iterable[int]) -> tuple[Domain, Domain]:
        """Factor the reduction in two, at these leaves.

        The producer reduces them and iterates over the other reduction leaves. Its rfactor domain,
        less what it reduced, is the shape of its partial results and the consumer's root.
        """
        count, chosen = len(self.leaves), set[Axis]()
        for position in positions:
            if not -count <= position < count:
                raise ValueError(f"rfactor: there is no axis {position} among {count}")
            if not self.is_reduced(self.leaves[position]):
                raise ValueError(f"rfactor: axis {position} is not a reduction axis")
            chosen.add(self.leaves[position])
        if not chosen:
            raise ValueError("rfactor needs an axis")
        if len(chosen) == len(self.reduced):
            raise ValueError("rfactor must leave a reduction axis for the consumer")

        producer = self.clone()
        producer.kinds |= {leaf: Kind.ITERATION for leaf in self.reduced if leaf not in chosen}
        rows = [axis for axis in self.root if not self.is_reduced(axis)]
        producer.rfactor_domain = (*rows, *self.reduced)

        return producer, self._replayed_on([a for a in producer.rfactor_domain if a not in chosen])

    def _replayed_on(self, root: Sequence[Axis]) -> Domain:
        """A domain with this root, and each step of the history that applies to its axes."""
        domain = self.clone()
        domain.root, domain.leaves, domain.history = tuple(root), list(root), []
        for transform in self.history:
            if set(transform.sources) <= set(domain.leaves):
                domain._apply(transform)
        domain.reorder(*(leaf for leaf in self.leaves if leaf in domain.leaves))
        return domain

    def _show(self, axes: Iterable[Axis]) -> str:
        def show(axis: Axis) -> str:
            binding = f" {self.bindings[axis].value}" if axis in self.bindings else ""
            return f"{self.kinds[axis].value}:{axis.name}{{{axis.extent}}}{binding}"

        return ", ".join(map(show, axes))

    def __str__(self) -> str:
        lines = [f"root     {self._show(self.root)}"]
        for step in self.history:
            sources, results = (", ".join(a.name for a in s) for s in (step.sources, step.results))
            lines.append(f"{step.label:9}{sources} -> {results}")
        sizes = sc.walk(leaf.extent for leaf in self.leaves)
        lines += [f"let      {size} = {size.operand}" for size in sizes if size.op == "named"]
        if self.rfactor_domain is not None:
            lines.append(f"rfactor  {self._show(self.rfactor_domain)}")
        return "\n".join([*lines, f"leaves   {self._show(self.leaves)}"])


def trips_within(bounds: Iterable[Expr], index: Expr, others: Mapping[Expr, Expr]) -> Expr:
    """How many of an index's first values keep some bounds, with the `others` at those values."""
    trips = extent(index)
    for bound in bounds:
        step = sc.coefficient_of(bound.operand, index)
        assert step is not None
        room = sc.maximum(-sc.substitute(bound.operand, {**others, index: sc.ZERO}), 0)
        trips = sc.minimum(trips, sc.ceil_div(room, step))
    return trips


def _replayed(transform: Transform, expr: Expr) -> Expr:
    pairs = zip(transform.sources, transform.formulas, strict=True)
    formulas = {source.index: formula for source, formula in pairs if source.index is not sc.ZERO}

    def guarded(new: Expr) -> Expr:
        if new.op not in GUARDED:
            return new
        return rebuild(new, (*new.args[:-1], new.args[-1] & transform.bound))

    return sc.Rewrite(formulas, guarded, frozenset(formulas))(expr)
