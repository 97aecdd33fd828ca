"""Which step of one outline is which of the other.

The DAG hash pairs whole graphs that differ only in their sizes and weights. Otherwise the shape
hash pairs everything ahead of the first edit, and weights pair layers wherever they are.
From those pairs and the interface, the pairing spreads along edges, likeliest pair first, and
looks a little way upstream to get across each edit. The work per step is bounded.

A poor pairing makes a report longer, never wrong: every pair is compared afterwards.
"""

from __future__ import annotations

import heapq
import itertools
import operator
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from graphopt.diff.outline import NAME, SCOPE, Constant, Outline, Step
from graphopt.ir.hashing import signature
from graphopt.ir.node import Value

Pairing = Mapping[Step, Step]  # old to new

_SIGHT = 4  # how many levels upstream a step's traits cover
_FORESIGHT = 6  # and how many downstream
_REACH = 32  # how many steps upstream of an edit are searched for its far side
_RIVALS = 8  # and how many of those may have one operator


def align(old: Outline, new: Outline) -> Pairing:
    """Paired steps have one operator, and are in nested graphs of the same names."""
    in_order = _in_order(old, new)
    if in_order is not None and _mismatches(in_order) <= 1:
        return in_order
    spread = _Aligner(old, new).run()
    if in_order is None:
        return spread
    # Two weights that changed places can also be told as edges that did: take the shorter story.
    unpaired = 2 * (len(in_order) - len(spread))
    return in_order if _mismatches(in_order) <= _mismatches(spread) + unpaired else spread


def _in_order(old: Outline, new: Outline) -> Pairing | None:
    """Equal DAG hashes are one structure, whatever became of its sizes and weights."""
    before, after = ([side.hashes[step].dag for step in side.steps] for side in (old, new))
    return dict(zip(old.steps, new.steps, strict=True)) if before == after else None


def identity(value: Value, pairing: Pairing | None = None) -> Hashable:
    """Equal for an old operand, given with the pairing, and a new one that is the same."""
    node = value.node
    if isinstance(node, Constant):
        return node.word
    return (pairing.get(node, node) if pairing and isinstance(node, Step) else node), value.slot


def _mismatches(pairing: Pairing) -> int:
    return sum(
        [identity(value, pairing) for value in a.operands] != list(map(identity, b.operands))
        for a, b in pairing.items()
    )


class _Traits(NamedTuple):
    """What two steps may have in common. Hashes stand for descriptions, which are not kept."""

    role: int  # its operator and scope
    own: int  # that, its attributes and its constants
    loose: tuple[int, ...]  # roles, ever further upstream
    evidence: tuple[Hashable, ...]  # all of its traits, to be counted
    depth: int


class _Side:
    def __init__(self, outline: Outline) -> None:
        self.steps, self.hashes = outline.steps, outline.hashes
        self.partner: dict[Step, Step] = {}
        self.users: dict[Step, list[tuple[Step, int]]] = defaultdict(list)
        self.traits: dict[Step, _Traits] = {}
        self.landmarks: dict[Step, Hashable] = {}
        exact: dict[Step, tuple[int, ...]] = {}
        last_weight: dict[Step, int] = {}

        def widening(start: int, below: list[tuple[int, ...]]) -> tuple[int, ...]:
            levels = zip(*below, strict=True) if below else itertools.repeat(())
            return start, *(hash((start, level)) for level in itertools.islice(levels, _SIGHT))

        for step in self.steps:
            sources = step.sources
            for position, value in enumerate(step.operands):
                if isinstance(value.node, Step):
                    self.users[value.node].append((step, position))
            constants = [v.node for v in step.operands if isinstance(v.node, Constant)]
            role = hash((step.kind, step.attributes.get(SCOPE)))
            own = hash((signature(step), *(constant.word for constant in constants)))
            loose = widening(role, [self.traits[source].loose for source in sources])
            exact[step] = widening(own, [exact[source] for source in sources])
            # A weight marks its step only along with the one before: it may itself have moved.
            last_weight[step] = next(filter(None, map(last_weight.get, sources)), 0)
            if any(constant.content.startswith("#") for constant in constants):
                self.landmarks[step] = own, last_weight[step]
                last_weight[step] = own
            # Among like layers, the nearest weight is the best evidence there is.
            wide = (self.hashes[step].shape, *[last_weight[step]] * 2 * _SIGHT)
            evidence = (signature(step), *loose[1:], *exact[step], *wide)
            depth = 1 + max((self.traits[source].depth for source in sources), default=0)
            self.traits[step] = _Traits(role, own, loose, evidence, depth)
        self.owns = {traits.own for traits in self.traits.values()}
        # Branches that are alike, as queries and keys are, differ in where they lead.
        self.leads: dict[Step, tuple[int, ...]] = {}
        for step in reversed(self.steps):
            uses = [(self.leads[user], self.traits[user].role, at) for user, at in self.users[step]]
            self.leads[step] = (
                0,
                *(
                    hash(frozenset((ahead[level], role, at) for ahead, role, at in uses))
                    for level in range(_FORESIGHT)
                ),
            )

    def free_upstream(self, step: Step) -> dict[Step, int]:
        """The nearest steps without a partner that lead to this one, and how far each is."""
        distances: dict[Step, int] = {}
        found = [step]
        for each in found:
            for source, _ in each.operands[:_REACH]:
                if isinstance(source, Step) and not (source in self.partner or source in distances):
                    distances[source] = distances.get(each, 0) + 1
                    found.append(source)
            if len(distances) >= _REACH:
                break
        return distances

    def would_cross(self, step: Step, partner: Step, other: _Side) -> bool:
        """Whether something that comes before the step would come after its partner."""
        earlier = filter(None, map(self.partner.get, step.sources[:_REACH]))
        return any(other.traits[each].depth >= other.traits[partner].depth for each in earlier)


def _grouped(keyed: Iterable[tuple[Step, Hashable]]) -> dict[Hashable, list[Step]]:
    groups: dict[Hashable, list[Step]] = {}
    for step, key in keyed:
        groups.setdefault(key, []).append(step)
    return groups


class _Offers:
    """The lowest rank first, and then the oldest. A deep graph has many offers, but few ranks."""

    def __init__(self) -> None:
        self._ranks: list[tuple[int, ...]] = []
        self._by_rank: dict[tuple[int, ...], deque[tuple[Step, Step]]] = {}

    def __bool__(self) -> bool:
        return bool(self._ranks)

    def add(self, rank: tuple[int, ...], a: Step, b: Step) -> None:
        if rank not in self._by_rank:
            self._by_rank[rank] = deque()
            heapq.heappush(self._ranks, rank)
        self._by_rank[rank].append((a, b))

    def pop(self) -> tuple[Step, Step]:
        offers = self._by_rank[self._ranks[0]]
        if len(offers) == 1:
            del self._by_rank[heapq.heappop(self._ranks)]
        return offers.popleft()


class _Aligner:
    def __init__(self, old: Outline, new: Outline) -> None:
        self.old, self.new = _Side(old), _Side(new)
        self.ports = old.ports, new.ports
        self.unvisited: list[tuple[Step, Step]] = []
        self.queue = _Offers()
        self.votes = Counter[tuple[Step, Step]]()

    def run(self) -> Pairing:
        self._pair_interface()
        for a, b in self._unique(lambda side: ((s, side.hashes[s].shape) for s in side.steps)):
            self._pair(a, b)
        for a, b in self._unique(lambda side: side.landmarks.items()):
            self._pair(a, b)
        self._spread()
        # What is left lies behind edits too wide to look across.
        self._seed(lambda side, step: side.hashes[step].dag)
        self._seed(lambda side, step: side.traits[step].loose[-1])
        return self.old.partner

    def _pair_interface(self) -> None:
        before, after = self.ports
        named = {(port.kind, port.attributes[NAME]): port for port in after}
        for port in before:
            if same := named.get((port.kind, port.attributes[NAME])):
                self._pair(port, same)
        if len(before) == len(after):
            for port, renamed in zip(before, after, strict=True):
                self._pair(port, renamed)

    def _alike(
        self, keyed: Callable[[_Side], Iterable[tuple[Step, Hashable]]]
    ) -> list[tuple[list[Step], list[Step]]]:
        """The free steps of both sides, for each key that both have."""
        before, after = (
            _grouped(item for item in keyed(side) if item[0] not in side.partner)
            for side in (self.old, self.new)
        )
        return [(steps, after[key]) for key, steps in before.items() if key in after]

    def _unique(
        self, keyed: Callable[[_Side], Iterable[tuple[Step, Hashable]]]
    ) -> list[tuple[Step, Step]]:
        return [(a[0], b[0]) for a, b in self._alike(keyed) if len(a) == len(b) == 1]

    def _seed(self, key: Callable[[_Side, Step], Hashable]) -> None:
        for before, after in self._alike(lambda side: ((s, key(side, s)) for s in side.steps)):
            for a, b in zip(before, after, strict=False):
                self._offer(a, b)
        self._spread()

    def _can_pair(self, a: Step, b: Step) -> bool:
        free = a not in self.old.partner and b not in self.new.partner
        return free and self.old.traits[a].role == self.new.traits[b].role

    def _pair(self, a: Step, b: Step) -> None:
        if self._can_pair(a, b):
            self.old.partner[a], self.new.partner[b] = b, a
            self.unvisited.append((a, b))

    def _offer(self, a: Step, b: Step, vote: bool = False, doubt: int = 0) -> None:
        """A vote comes from a paired neighbour."""
        if self._can_pair(a, b):
            if vote:
                self.votes[a, b] += 1
            votes = self.votes.get((a, b), 0)
            before, after = self.old.traits[a], self.new.traits[b]
            likeness = sum(map(operator.eq, before.evidence, after.evidence))
            score = likeness + 2 * bool(votes) - doubt
            apart = sum(map(operator.ne, self.old.leads[a], self.new.leads[b]))
            drift = abs(before.depth - after.depth)
            self.queue.add((-score, -votes, drift, apart), a, b)

    def _spread(self) -> None:
        while self.unvisited or self.queue:
            if self.unvisited:
                a, b = self.unvisited.pop()
                self._offer_operands(a, b)
                self._offer_users(a, b)
                continue
            a, b = self.queue.pop()
            if self._can_pair(a, b) and (self.votes[a, b] or not self._would_cross(a, b)):
                self._pair(a, b)

    def _would_cross(self, a: Step, b: Step) -> bool:
        return self.old.would_cross(a, b, self.new) or self.new.would_cross(b, a, self.old)

    def _offer_operands(self, a: Step, b: Step) -> None:
        before, after = a.operands, b.operands
        facing = list(zip(before, after, strict=False))
        doubtful = len(before) != len(after)
        if doubtful:
            facing += zip(reversed(before), reversed(after), strict=False)
        for (x, _), (y, _) in facing:
            if isinstance(x, Step) and isinstance(y, Step):
                self._offer(x, y, vote=True)
                doubtful = doubtful or self._is_doubtful(x, y)
        if doubtful:
            self._offer_across(a, b)

    def _is_doubtful(self, a: Step, b: Step) -> bool:
        if a in self.old.partner or b in self.new.partner:
            return False
        before, after = self.old.traits[a], self.new.traits[b]
        # A constant that the other side has nowhere was edited, and says nothing of the place.
        seen_elsewhere = before.own in self.new.owns or after.own in self.old.owns
        return before.loose != after.loose or (before.own != after.own and seen_elsewhere)

    def _offer_across(self, a: Step, b: Step) -> None:
        near = {self.old: self.old.free_upstream(a), self.new: self.new.free_upstream(b)}
        lead = self.old.traits[a].depth - self.new.traits[b].depth
        for before, after in self._alike(
            lambda side: ((step, side.traits[step].loose[1]) for step in near[side])
        ):
            for x, y in itertools.product(before[:_RIVALS], after[:_RIVALS]):
                # How much one side would skip, by the shortest way and by the longest.
                deeper = self.old.traits[x].depth - self.new.traits[y].depth - lead
                skew = max(abs(near[self.old][x] - near[self.new][y]), abs(deeper))
                self._offer(x, y, doubt=(skew // 2).bit_length())

    def _offer_users(self, a: Step, b: Step) -> None:
        start = {self.old: a, self.new: b}
        for x, y in self._unique(
            lambda side: ((s, (side.traits[s].role, at)) for s, at in side.users[start[side]])
        ):
            self._offer(x, y, vote=True)
