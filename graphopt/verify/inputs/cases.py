"""The inputs that a check runs on, each with what the reference model gives for it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from graphopt.errors import InputError
from graphopt.io.runtime import CPU, RuntimeFailure
from graphopt.ir.model import Model
from graphopt.verify.inputs.feeds import Feeds, Sample, checked, flipped
from graphopt.verify.inputs.guessing import Guesser
from graphopt.verify.inputs.triviality import Triviality, blind_steering, has_nan
from graphopt.verify.running.worker import Allowance, Overrun, RemoteSession

_SECOND_THOUGHTS = 4  # guesses that run, while their outputs are trivial
# Another model may take this much longer than the reference before it counts as stuck.
_SLACK_SECONDS, _SLOWDOWN = 120, 30
_LAST_SHARE = 1 / 8  # of the budget: too little to try with


@dataclass(eq=False)
class Case:
    """A further case can fail a model, but casts no doubt on it."""

    feeds: Feeds
    outputs: dict[str, Sequence[Any]]  # the reference's, by provider
    allowance: Allowance  # for any other model on these feeds
    label: str = ""
    is_further: bool = False


@dataclass
class Cases:
    """`doubt` says why agreement on them would prove little, or why there are none."""

    found: list[Case] = field(default_factory=list)
    doubt: str = ""
    stuck_switches: list[str] = field(default_factory=list)  # the reference runs one way only


def doubt_of_outputs(cases: Sequence[Case], triviality: Triviality) -> str:
    """Each output must show something in some case. The first in which it does is not further."""
    trivial = triviality.of_run(cases[0].outputs[CPU])
    for case in cases[1:]:
        if not trivial:
            break
        own = triviality.of_run(case.outputs[CPU])
        case.is_further &= trivial.keys() <= own.keys()
        trivial = {name: what for name, what in trivial.items() if name in own}
    return next((f"the output {name!r} {what}" for name, what in trivial.items()), "")


def _patience(session: RemoteSession) -> float:
    return _SLACK_SECONDS + _SLOWDOWN * session.seconds


def given_cases(session: RemoteSession, samples: Sequence[Sample]) -> list[Case]:
    cases = []
    for sample in samples:
        label = sample.label if len(samples) > 1 else ""
        try:
            outputs = session.run(sample.feeds)
        except RuntimeFailure as failure:
            raise InputError(
                f"the original model fails on {label or 'the feeds'}: {failure}"
            ) from None
        cases.append(Case(sample.feeds, {CPU: outputs}, Allowance(_patience(session)), label))
    return cases


class _Search:
    """Runs guesses within one budget. Each may take half of the time that is left."""

    def __init__(self, session: RemoteSession, budget: Allowance) -> None:
        self._session, self._budget = session, budget
        self._deadline = time.monotonic() + budget.seconds
        self.complaint = "graphopt cannot make up inputs of these types or sizes"

    def running(self, guesses: Iterable[Feeds], is_further: bool = True) -> Iterator[Case]:
        for feeds in guesses:
            if (left := self._deadline - time.monotonic()) < _LAST_SHARE * self._budget.seconds:
                return
            try:
                outputs = self._session.run(feeds, Allowance(left / 2, self._budget.bytes))
            except Overrun:
                budget = (
                    f"{self._budget.seconds:.0f} seconds and {self._budget.bytes / 2**30:.1f} GiB"
                )
                self.complaint = f"made-up inputs take the original past their budget of {budget}"
            except RuntimeFailure:
                self.complaint = "the original fails on made-up inputs"
            else:
                allowance = Allowance(_patience(self._session), 4 * self._budget.bytes)
                yield Case(feeds, {CPU: outputs}, allowance, is_further=is_further)


def _fitting(guesses: Iterable[Feeds], models: Sequence[Model]) -> Iterator[Feeds]:
    for feeds in guesses:
        try:
            for model in models:
                checked(model, feeds)
        except InputError:
            continue
        yield feeds


def guessed_cases(session: RemoteSession, models: Sequence[Model], triviality: Triviality) -> Cases:
    """The first model is the reference. Any of them may fix sizes that the others leave open."""
    guessers = list(map(Guesser, models))
    search = _Search(session, guessers[0].budget)

    def running(by_model: Iterable[Iterable[Feeds]], is_further: bool = True) -> Iterator[Case]:
        guesses = _fitting(chain.from_iterable(by_model), models)
        return islice(search.running(guesses, is_further), _SECOND_THOUGHTS)

    tried = []
    for first in running(map(Guesser.first, guessers), is_further=False):
        tried.append(first)
        if not triviality.of_run(first.outputs[CPU]):
            break
    if not tried:
        return Cases(doubt=search.complaint)
    first = min(tried, key=lambda case: len(triviality.of_run(case.outputs[CPU])))
    cases = Cases([first], blind_steering(models[0].graph, guessers[0].uses))
    for name, feeds in flipped(first.feeds):
        flips = list(search.running([feeds]))
        cases.found += flips
        cases.stuck_switches += [] if flips else [name]
    for kind in (Guesser.ones, Guesser.longer):
        ran = running([kind(guesser, first.feeds) for guesser in guessers])
        # A variance of one element is 0/0 to some formulas and 0 to others.
        cases.found += islice((case for case in ran if not has_nan(case.outputs[CPU])), 1)
    return cases
