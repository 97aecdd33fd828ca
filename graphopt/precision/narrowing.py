"""The pass: it measures on the reference's inputs, chooses, and says what it chose."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphopt.errors import InputError
from graphopt.io.runtime import CPU, RuntimeFailure
from graphopt.ir.caches import caches
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import with_typed_bodies
from graphopt.ir.model import Model
from graphopt.ir.node import Value
from graphopt.precision.choices import (
    DEFAULT_BUDGETS,
    DEFAULT_ROW_BUDGETS,
    Assignment,
    Conversion,
    Precision,
    precision_of,
)
from graphopt.precision.halves import Halves
from graphopt.precision.peaks import measured_peaks
from graphopt.precision.samples import lifelike_samples
from graphopt.precision.search import Search, Trial
from graphopt.precision.weights import BYTE_RUNGS, NarrowWeights
from graphopt.verify.inputs.cases import given_cases
from graphopt.verify.judging import measures
from graphopt.verify.judging.measures import Limit
from graphopt.verify.judging.reference import Reference
from graphopt.verify.running.trials import Runnable

_AIM = 0.9  # of a bound on an error: the kernels round otherwise than the trials do
# How far rows of bytes err depends on their outliers, of which made-up inputs say little.
_AIM_WITH_BYTES = 0.6


def budget_of(precision: Precision, limits: Sequence[Limit], graph: Graph) -> tuple[Limit, ...]:
    """The default covers the outputs that the user's limits do not, but for a decoder's cache.

    The error of a cache matters only as far as it shows in the other outputs.
    """
    if any(not limit.output for limit in limits):
        return tuple(limits)
    states = {new for _, new in caches(graph)}
    names = [i.name for i, v in zip(graph.shell.output, graph.outputs, strict=True) if v in states]
    exempt = [
        *(names if len(names) < len(graph.outputs) else ()),
        *(each.output for each in limits),
    ]
    default = Limit("relative_error", "", DEFAULT_BUDGETS[precision])
    return default, *(default._replace(output=name, bound=math.inf) for name in exempt), *limits


class Narrowing:
    """`graph` is the result. If the budget allows nothing to be narrowed, `complaint` says so.

    Without inputs from the user, the budget holds on its own `samples`.
    """

    def __init__(
        self,
        model: Model,
        precision: Precision,
        keep: Sequence[str],
        limits: Sequence[Limit],
        reference: Reference,
    ) -> None:
        if not reference.cases.found:
            raise InputError(f"--precision needs to run the model, but {reference.cases.doubt}")
        model = replace(model, graph=with_typed_bodies(model.graph))
        self._model, self._reference = model, reference
        self.samples = lifelike_samples(reference) if reference.is_made_up else []
        self._cases = reference.cases.found
        if self.samples:
            self._cases = given_cases(reference.trials.session(reference.runnable), self.samples)
        self.budget = budget = budget_of(precision, limits, model.graph)
        self._limits = measures.limits_by_output(budget, [i.name for i in model.graph.shell.output])
        self._row_budget = math.inf if limits else DEFAULT_ROW_BUDGETS.get(precision, math.inf)
        self._conversion: Conversion = (
            Halves(model, keep, self._peaks)
            if precision == "fp16"
            else NarrowWeights(model, precision, keep)
        )
        self._search = Search(self._conversion.candidates, self._measure)
        rungs = self._search.narrowest(self._conversion.ladder)
        self.graph: Graph = self._conversion.applied(rungs)
        self.products = self._conversion.products(rungs)
        self._chosen = {candidate: precision_of(rung) for candidate, rung in rungs.items()}
        self._wanted = precision_of(self._conversion.ladder[0])
        is_met = self._wanted in self._chosen.values()
        breach = "" if is_met else self._search.breach
        self.complaint = breach and f"the budget allows no {precision} at all; throughout, {breach}"
        self.stats = {
            "requested": precision,
            "budget": [limit.flag for limit in budget if limit.bound < math.inf],
            "made_up_inputs": reference.is_made_up,
            "converted": dict(Counter(self._chosen.values())),
            "rows_in_bytes": sum(rung in BYTE_RUNGS for rung in rungs.values()),
            "kept": self._kept(),
        }

    def _peaks(self, values: Collection[Value]) -> Mapping[Value, float]:
        cases = dict.fromkeys((*self._reference.cases.found, *self._cases))
        feeds = [case.feeds for case in cases]
        return measured_peaks(self._model, values, self._reference.trials, feeds)

    def _measure(self, chosen: Assignment, quickly: bool) -> Trial:
        reference = self._reference
        model = replace(self._model, graph=self._conversion.simulated(chosen))
        cases = self._cases[: 1 if quickly else None]
        try:
            session = reference.trials.session(Runnable(model))
            runs = [session.run(case.feeds, case.allowance) for case in cases]
        except RuntimeFailure as failure:
            return Trial(math.inf, f"the model does not run: {failure}")
        aim = _AIM_WITH_BYTES if reference.is_made_up and "bytes" in chosen.values() else _AIM
        errors, breaches = [0.0], []
        for index, info in enumerate(model.graph.shell.output):
            pairs = [
                (run[index], case.outputs[CPU][index])
                for run, case in zip(runs, cases, strict=True)
            ]
            found = measures.pooled(info.name, [measures.measure(info.name, *p) for p in pairs])
            if not found.is_whole:
                return Trial(math.inf, f"{info.name!r} changes its shape, or is no longer finite")
            if any(each.bound < math.inf for each in self._limits[info.name]):
                errors.append(found.relative_error or 0)
                if (row := max(measures.worst_row(*p) for p in pairs)) > self._row_budget * aim:
                    breaches.append(f"a row of {info.name!r} errs by {row:.2g}")
            breaches += [each.tightened(aim).breach(found) for each in self._limits[info.name]]
            if found.top1 not in (None, 1) and not measures.is_limited(
                found, self._limits[info.name]
            ):
                breaches.append(f"{info.name!r} changes")
        return Trial(max(errors), next(filter(None, breaches), ""))

    def _kept(self) -> list[dict[str, Any]]:
        wanted, chosen = self._wanted, self._chosen
        return [
            {
                "name": each.name,
                "precision": chosen.get(each),
                "reason": self._search.reasons.get(each, each.limit),
            }
            for each in self._conversion.candidates
            if chosen.get(each) != wanted
        ]
