"""Changes to the graph, read from a pairing of its steps.

Every step without a partner and every edge that differs ends up in some change. So there are none
only if the two graphs are the same.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from graphopt.diff import describe, words
from graphopt.diff.align import Pairing, identity
from graphopt.diff.attributes import attribute_changes
from graphopt.diff.changes import Change
from graphopt.diff.constants import constant_change, is_weight, kind_of_change
from graphopt.diff.outline import INPUT, Constant, Outline, Step
from graphopt.ir.node import ABSENT, Node, Value

_CONTEXT = 2


@dataclass
class _Hunk:
    """Steps that went and steps that came, all in one place."""

    removed: list[Step] = field(default_factory=list)
    added: list[Step] = field(default_factory=list)
    readers: dict[Step, None] = field(default_factory=dict)


class Edits:
    def __init__(self, old: Outline, new: Outline, pairing: Pairing, measure: bool) -> None:
        self.old, self.new, self.pairing, self.measure = old, new, pairing, measure
        self.inverse = {b: a for a, b in pairing.items()}
        # The interface is reported by itself.
        self.removed = [s for s in old.steps if s not in pairing and not s.is_port]
        self.added = [s for s in new.steps if s not in self.inverse and not s.is_port]
        self.leaders: dict[Node, Node] = {step: step for step in (*self.removed, *self.added)}
        self.readers: list[tuple[Node, Step]] = []
        self.told_weights: set[tuple[str, ...]] = set()
        for step in (*self.removed, *self.added):
            for source in step.sources:
                if source in self.leaders:
                    self._join(step, source)
        self.read_by_loose = {v.node for step in self.leaders for v in step.operands}

    def changes(self) -> list[Change]:
        found = [
            change
            for b in self.new.steps
            if (a := self.inverse.get(b))
            for change in (*attribute_changes(a, b), *self._operand_changes(a, b))
        ]
        return [*map(self._hunk_change, self._hunks()), *found]

    def _leader(self, step: Node) -> Node:
        while (above := self.leaders[step]) is not step:
            self.leaders[step] = step = self.leaders[above]
        return step

    def _join(self, a: Node, b: Node) -> None:
        self.leaders[self._leader(a)] = self._leader(b)

    def _operand_changes(self, a: Step, b: Step) -> Iterator[Change]:
        was = [identity(value, self.pairing) for value in a.operands]
        now = list(map(identity, b.operands))
        if was == now or (b.kind == INPUT and len(was) != len(now)):
            return
        before, after = list(enumerate(a.operands)), list(enumerate(b.operands))
        if len(was) == len(now):
            edges = [(x, y) for x, y in zip(before, after, strict=True) if was[x[0]] != now[y[0]]]
        else:
            kept = set(was) & set(now)
            went, came = (
                [edge for edge in side if identities[edge[0]] not in kept]
                for side, identities in ((before, was), (after, now))
            )
            edges = list(zip_longest(went, came, fillvalue=(-1, ABSENT)))
        if Counter(was) == Counter(now):
            yield _rewiring("swapped", f"operands of {describe.title(b)} swapped", a, b, edges)
            return
        rewired, explained = [], False
        for edge in edges:
            (_, (x, _)), (_, (y, _)) = edge
            if isinstance(x, Constant) and isinstance(y, Constant):
                yield from self._constant_changes(x, y, b)
            elif self._is_part_of_hunk(x, y, b):
                explained = True
            else:
                rewired.append(edge)
        if rewired or (len(was) != len(now) and not explained):
            yield _rewiring("rewired", f"{describe.title(b)} rewired", a, b, rewired)

    def _constant_changes(self, old: Constant, new: Constant, user: Step) -> Iterator[Change]:
        if kind_of_change(old, new, user) == "weights":
            weight = (old.word, new.word, old.out.name, new.out.name)
            if weight in self.told_weights:  # it has several users
                return
            self.told_weights.add(weight)
        yield constant_change(old, new, user, self.measure)

    def _is_part_of_hunk(self, x: Node, y: Node, reader: Step) -> bool:
        """Whether steps that came or went explain an edge, and if so, make it their context."""
        if x in self.leaders and y in self.leaders:
            self._join(x, y)
        elif x in self.leaders:
            if not self._stands_in(x, self.old, y, self.inverse):
                return False
        elif y not in self.leaders or not self._stands_in(y, self.new, x, self.pairing):
            return False
        self.readers.append((x if x in self.leaders else y, reader))
        return True

    def _stands_in(self, loose: Node, side: Outline, other: Node, partners: Pairing) -> bool:
        """Whether `loose` was put into the edge from `other`, or computes what that holds."""
        if not isinstance(other, Step):
            return True
        return partners.get(other) in self.read_by_loose or side.has_twin(loose)

    def _hunks(self) -> list[_Hunk]:
        hunks = {self._leader(step): _Hunk() for step in (*self.added, *self.removed)}
        for step in self.removed:
            hunks[self._leader(step)].removed.append(step)
        for step in self.added:
            hunks[self._leader(step)].added.append(step)
        for member, reader in self.readers:
            hunks[self._leader(member)].readers[reader] = None
        return list(hunks.values())

    def _hunk_change(self, hunk: _Hunk) -> Change:
        went, came = describe.operators(hunk.removed), describe.operators(hunk.added)
        steps, side = (hunk.added, self.new) if came else (hunk.removed, self.old)
        if went and came:
            action, summary = "replaced", f"{went} replaced by {came}"
        else:
            action = "added" if came else "removed"
            copies = all(side.has_twin(step) for step in steps)
            summary = f"{went or came} {action}{', as a duplicate' * copies}"
        sources = dict.fromkeys(s for step in steps for s in step.sources if s not in self.leaders)
        readers = list(hunk.readers)
        lines = [
            *describe.marked(" ", [describe.call(s) for s in list(sources)[:_CONTEXT]]),
            *describe.marked("-", list(map(describe.call, hunk.removed))),
            *describe.marked("+", list(map(describe.call, hunk.added))),
            *describe.marked(" ", list(map(describe.call, readers[:_CONTEXT]))),
        ]
        if went and came:
            lines += describe.result_lines(hunk.removed[-1], hunk.added[-1])
        # A snapshot has no names, so what it lost is placed by what follows it in the model.
        place = readers[0] if readers and not steps[0].original else steps[0]
        return Change("operators", action, summary, place.name, steps[0].inside, lines)


_Edge = tuple[int, Value]


def _rewiring(
    action: str, summary: str, a: Step, b: Step, edges: list[tuple[_Edge, _Edge]]
) -> Change:
    lines = [
        f"{sign} operand {position}: {_source(value)}"
        for sign, side in zip("-+", zip(*edges, strict=True), strict=False)
        for position, value in side
        if position >= 0
    ]
    lines = lines or [f"- {describe.call(a)}", f"+ {describe.call(b)}"]
    ends = (value.node for edge in edges for _, value in edge)
    of_constant = any(isinstance(node, Constant) and not is_weight(node, b) for node in ends)
    return Change("operators", action, summary, b.name, b.inside, lines, of_constant=of_constant)


def _source(value: Value) -> str:
    node = value.node
    if isinstance(node, Step) and not node.is_port:
        return f"{describe.operand(value)} at {words.name(node.name)}"
    return describe.constant(node) if isinstance(node, Constant) else describe.operand(value)
