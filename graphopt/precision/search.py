"""Finding what must stay wider, by measuring.

Errors from different places add up roughly as squares. So the candidates are halved again and again
where the error is, and then widened, the most harmful for its size first, until the budget holds.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from graphopt.precision.choices import Assignment, Candidate, Rung

_MOST_HALVINGS = 12


@dataclass(frozen=True)
class Trial:
    error: float  # relative, of the output that is furthest off
    breach: str  # of the budget, if there is one


@dataclass
class Search:
    """`measure(chosen, quickly)` runs the model. `reasons` explains each widening."""

    candidates: Sequence[Candidate]
    measure: Callable[[Assignment, bool], Trial]
    reasons: dict[Candidate, str] = field(default_factory=dict)
    breach: str = ""  # with nothing widened

    def _at_best(self, ladder: Sequence[Rung]) -> dict[Candidate, Rung]:
        options = {each: [p for p in ladder if p in each.precisions] for each in self.candidates}
        return {each: own[0] for each, own in options.items() if own}

    def narrowest(self, ladder: Sequence[Rung]) -> Assignment:
        if not (best := self._at_best(ladder)) or not (breach := self.measure(best, False).breach):
            return best
        self.breach = self.breach or breach
        wider, safest = self.narrowest(ladder[1:]), self._at_best(ladder[1:])
        open_ = [c for c in best if best[c] == ladder[0] and wider.get(c) == safest.get(c)]
        ranked = self._ranked(open_, ladder[0]) if open_ else []

        def without(count: int) -> Assignment:
            return {**wider, **{each: ladder[0] for each, _ in ranked[count:]}}

        def fits(count: int) -> bool:
            return not self.measure(without(count), False).breach

        count = bisect.bisect(range(len(ranked)), False, key=fits)
        self.reasons.update(ranked[:count])
        return without(count)

    def _ranked(
        self, candidates: Sequence[Candidate], precision: Rung
    ) -> list[tuple[Candidate, str]]:
        # Weights of one shape play one part in each layer, and so are alike in their harm.
        errors = {tuple(sorted(candidates, key=lambda each: each.shape)): math.inf}
        for _ in range(_MOST_HALVINGS):
            if not (divisible := [group for group in errors if len(group) > 1]):
                break
            del errors[group := max(divisible, key=errors.__getitem__)]
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                errors[half] = self.measure(dict.fromkeys(half, precision), True).error

        def harm(group: tuple[Candidate, ...]) -> float:
            return errors[group] ** 2 / sum(math.prod(each.shape) for each in group)

        def reason(group: tuple[Candidate, ...]) -> str:
            who = "alone" if len(group) == 1 else f"with {len(group) - 1} like it"
            how = (
                f"errs by {errors[group]:.2g}" if errors[group] < math.inf else "breaks the budget"
            )
            return f"in {precision}, {who}, it {how}"

        return [(each, reason(g)) for g in sorted(errors, key=harm, reverse=True) for each in g]
