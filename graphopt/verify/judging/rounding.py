"""Telling a wrong result from one that rounding explains.

Outputs that are out of tolerance are looked at again. The reference is run in float64, and with
its roundings shaken. Those runs show how far a right result can be from it, element by element.
If that is far, a result still passes by being about as near to float64 as the reference is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from graphopt.io.runtime import RuntimeFailure
from graphopt.ir.model import Model
from graphopt.ir.tensor import Array
from graphopt.verify.inputs.feeds import Feeds
from graphopt.verify.judging.compare import Expected, Tolerance, distance, is_float, misfit, tensors
from graphopt.verify.judging.measures import measure
from graphopt.verify.running import variants
from graphopt.verify.running.trials import Runnable, Trials
from graphopt.verify.running.worker import Allowance, RemoteSession

Status = Literal["passed", "failed", "inconclusive", "skipped"]
_SALTS = (12345.6, 23456.7, 34567.8, 45678.9)
_MARGIN = 4
_STRAY_SHARE = 0.02  # of the misses: a few runs do not find every element's reach
_FAR_SHARE = 1e-3  # of the elements: near ties go either way, and spoil nothing else
_AS_NEAR = 2  # times the reference's distance from float64
_MOST_NOISE = 0.05  # of an output's norm: a reference that errs by more is no standard to meet
_SENSITIVE = (
    "the outputs differ, but the original's are as sensitive to rounding; "
    "a limit such as --max-relative-error decides it"
)
_DROPPED_NAN = "a NaN reaches a maximum or a minimum, where onnxruntime may drop it"
_OVERFLOW = "a product leaves float's range, and the order of its factors decides which way"


class Finding(NamedTuple):
    status: Status
    detail: str = ""
    error: float = 0  # the largest among the elements that failed


def worst(findings: Iterable[Finding]) -> Finding:
    """It looks no further than the first failure."""
    found = Finding("passed")
    for finding in findings:
        if finding.status == "failed":
            return finding
        if found.status == "passed" and (finding.status != "passed" or not found.detail):
            found = finding
    return found


def gravest(findings: Iterable[Finding]) -> Finding:
    """Of several failures, the one with the largest error."""
    return worst(sorted(findings, key=lambda finding: -finding.error))


class Rounding:
    """A model's variants. Each is loaded when it is first needed, which for most is never."""

    def __init__(self, runnable: Runnable, trials: Trials, tolerance: Tolerance) -> None:
        self.model, self.tolerance, self._trials = runnable.model, tolerance, trials
        self.has_kernels = runnable.library is not None
        self._sessions: dict[Callable[[Model], Model], RemoteSession | None] = {}

    @cached_property
    def has_products(self) -> bool:
        return any(n.kind == "ReduceProd" for n in variants.inlined(self.model.graph).operators())

    def run(
        self, variant: Callable[[Model], Model], feeds: Feeds, allowance: Allowance
    ) -> Sequence[Any] | None:
        """None if onnxruntime cannot run it."""
        with suppress(RuntimeFailure):
            if variant not in self._sessions:
                self._sessions[variant] = None
                self._sessions[variant] = self._trials.session(Runnable(variant(self.model)))
            if session := self._sessions[variant]:
                return session.run(feeds, allowance)
        return None


class Evidence:
    """What is known of a model's outputs on one set of feeds."""

    def __init__(self, rounding: Rounding, feeds: Feeds, allowance: Allowance) -> None:
        self._rounding, self.feeds, self.allowance = rounding, feeds, allowance

    @cached_property
    def _exact(self) -> Sequence[Any] | None:
        return self._rounding.run(variants.widened, self.feeds, self.allowance)

    @cached_property
    def _plain(self) -> Sequence[Any] | None:
        """The variants run without a library. What a wrong kernel changes is not rounding."""
        rounding = self._rounding
        return rounding.run(replace, self.feeds, self.allowance) if rounding.has_kernels else None

    @cached_property
    def _shaken(self) -> list[Sequence[Any]]:
        salted = ({**self.feeds, variants.SALT: np.array(salt, np.float32)} for salt in _SALTS)
        runs = (self._rounding.run(variants.shaken, feeds, self.allowance) for feeds in salted)
        return [outputs for outputs in runs if outputs is not None]

    def judge(self, index: int, name: str, got: Any, want: Any, by_kernels: bool) -> Finding:
        """The output of this index. Only a kernel may side with float64 against onnxruntime."""
        tolerance = self._rounding.tolerance
        if complaint := misfit(got, want, repr(name)):
            varies = not tolerance.is_firm and any(misfit(run[index], want) for run in self._shaken)
            if varies:
                return Finding("inconclusive", _SENSITIVE)
            return Finding("failed", complaint, math.inf)

        def counterparts(runs: Iterable[Sequence[Any] | None], place: int) -> list[Array]:
            fitting = (run[index] for run in runs if run and not misfit(run[index], want))
            return [list(tensors(output))[place][1] for output in fitting]

        def judged(place: int, ours: Array, expected: Expected) -> Finding:
            gaps = distance(ours, expected.want)
            if not (missed := expected.missed(gaps)).any():
                return Finding("passed")
            exact, disputed = counterparts([self._exact], place), missed
            if by_kernels and exact:
                truth = Expected(expected.label, exact[0], tolerance)
                wrong = missed & truth.missed(distance(ours, truth.want))
                if not wrong.any():
                    return _sided_with_float64(ours, expected, missed)
                missed = wrong
            if by_kernels and self._rounding.has_products and _overflows(ours, expected, missed):
                return Finding("inconclusive", _OVERFLOW)
            if tolerance.is_firm and (beyond := missed & (gaps > expected.broadly_allowed)).any():
                return _failure(ours, expected, beyond)
            plain = next(iter(counterparts([self._plain], place)), expected.want)
            shaken = [distance(each, plain) for each in counterparts(self._shaken, place)]
            found = _weighed(ours, expected, missed, shaken, [distance(x, plain) for x in exact])
            # A pass that drops a rounding which the model means to have comes nearer to float64.
            is_rounding = by_kernels or _is_within_reach(gaps, shaken, disputed)
            if found.status == "inconclusive" and exact and is_rounding:
                return (
                    Finding("passed")
                    if _is_as_near(ours, expected.want, exact[0], disputed)
                    else found
                )
            return found

        pairs = enumerate(zip(tensors(got), tensors(want, repr(name)), strict=True))
        return gravest(
            judged(i, ours, Expected(*theirs, tolerance)) for i, ((_, ours), theirs) in pairs
        )


def _failure(got: Array, expected: Expected, wrong: Array) -> Finding:
    largest = distance(got, expected.want)[wrong].max()
    return Finding("failed", expected.complaint(got, wrong), float(largest))


def _rms(gaps: Array) -> float:
    with np.errstate(over="ignore"):
        return math.sqrt(np.square(gaps, dtype=np.float64).mean())


def _is_within_reach(gaps: Array, shaken: Sequence[Array], disputed: Array) -> bool:
    return any(_rms(gaps[disputed]) <= _MARGIN * _rms(moves[disputed]) for moves in shaken)


def _is_as_near(got: Array, want: Array, exact: Array, disputed: Array) -> bool:
    """On a few elements the reference may be exact by luck, so its usual error counts too."""
    ours, theirs = distance(got, exact), distance(want, exact)
    if np.isinf(theirs).any() or (measure("", want, exact).relative_error or 0) > _MOST_NOISE:
        return False
    return _rms(ours[disputed]) <= _AS_NEAR * max(_rms(theirs[disputed]), _rms(theirs))


def _sided_with_float64(got: Array, expected: Expected, missed: Array) -> Finding:
    if (missed & (got != got)).any():
        return Finding("inconclusive", _DROPPED_NAN)
    if not (missed & (distance(got, expected.want) > expected.broadly_allowed)).any():
        return Finding("passed")
    return Finding(
        "passed", f"float64 sides with the kernels, not onnxruntime, on {expected.label}"
    )


def _overflows(got: Array, expected: Expected, missed: Array) -> bool:
    extreme = (got == 0) | (expected.want == 0) | np.isinf(distance(got, expected.want))
    return is_float(got) and bool(extreme[missed].all())


def _weighed(
    got: Array, expected: Expected, missed: Array, shaken: list[Array], exact: list[Array]
) -> Finding:
    """Hold each miss against how far the shaken runs and the exact one move the same element."""
    gaps = distance(got, expected.want)
    moves = shaken + exact

    def beyond(own: Array, others: Sequence[Array]) -> Array:
        return np.asarray(own / _MARGIN > reduce(np.maximum, others, np.zeros(())))

    stray = missed & beyond(gaps, moves)
    # A tie that falls the other way strikes other elements in each run. How many shows in a
    # shaken run that is itself held against the rest.
    ties = (
        expected.missed(own) & beyond(own, moves[:i] + moves[i + 1 :])
        for i, own in enumerate(shaken)
    )
    far = missed & (gaps / _MARGIN > expected.broadly_allowed)
    by_chance = 0 if (stray & far).any() else _STRAY_SHARE * missed.sum()
    if stray.sum() > by_chance and all(stray.sum() > _MARGIN * each.sum() for each in ties):
        return _failure(got, expected, stray)
    if (stray & far).any() or far.sum() > _FAR_SHARE * far.size:
        return Finding("inconclusive", _SENSITIVE)
    return Finding("passed")
