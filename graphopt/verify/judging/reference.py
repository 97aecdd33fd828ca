"""Holding one model against another, on the user's inputs or on made-up ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graphopt.io.runtime import CPU, RuntimeFailure
from graphopt.ir.model import Model
from graphopt.verify.inputs.cases import Case, Cases, doubt_of_outputs, given_cases, guessed_cases
from graphopt.verify.inputs.feeds import Feeds, Sample
from graphopt.verify.inputs.triviality import Triviality
from graphopt.verify.judging import measures
from graphopt.verify.judging.compare import Tolerance
from graphopt.verify.judging.measures import Limit, Measure
from graphopt.verify.judging.rounding import Evidence, Finding, Rounding, Status, gravest, worst
from graphopt.verify.running.trials import Runnable, Trials

Measures = Mapping[str, Measure]  # by output


@dataclass(frozen=True)
class Criteria:
    """The user's. Limits stand in for the default tolerance on the outputs that they cover."""

    rtol: float | None = None
    atol: float | None = None
    limits: Sequence[Limit] = ()


@dataclass(frozen=True)
class Verdict:
    status: Status
    detail: str = ""
    max_error: float | None = None
    kernels_checked: int = 0
    ran_cuda: bool = False
    outputs: list[dict[str, Any]] = field(default_factory=list)

    def with_findings(self, *findings: Finding) -> Verdict:
        status, detail, _ = worst([Finding(self.status, self.detail), *findings])
        return replace(self, status=status, detail=detail)


def _largest_error(measured: Measures) -> float:
    return max((each.max_error or 0) if each.is_whole else math.inf for each in measured.values())


class Reference:
    """A model that others are held against. `rival` is one whose types and sizes count too.

    `feeds` are those on which a model last failed, or the first; None if it ran on none.
    """

    def __init__(
        self,
        runnable: Runnable,
        trials: Trials,
        given: Sequence[Sample],
        criteria: Criteria,
        rival: Model | None = None,
    ) -> None:
        self.runnable, self.trials, self.is_made_up = runnable, trials, not given
        models = [runnable.model] if rival is None else [runnable.model, rival]
        graphs = (model.graph for model in models)
        self.tolerance = Tolerance.of(*graphs, rtol=criteria.rtol, atol=criteria.atol)
        self._names = [info.name for info in runnable.model.graph.shell.output]
        self._limits = measures.limits_by_output(criteria.limits, self._names)
        self.cases = self._settled(given, models)
        self.feeds: Feeds | None = next((case.feeds for case in self.cases.found), None)
        rounding = Rounding(runnable, trials, self.tolerance)
        self._evidence = {c: Evidence(rounding, c.feeds, c.allowance) for c in self.cases.found}

    def _settled(self, given: Sequence[Sample], models: Sequence[Model]) -> Cases:
        try:
            session = self.trials.session(self.runnable)
        except RuntimeFailure as failure:
            doubt = f"onnxruntime cannot load the original on the CPU: {failure}"
            is_custom = "is not a registered function/op" in doubt
            return Cases(doubt=doubt + "; give its library with --custom-ops" * is_custom)
        triviality = Triviality(self.runnable.model.graph)
        if given:
            cases = Cases(given_cases(session, given))
        else:
            cases = guessed_cases(session, models, triviality)
        if cases.found and (doubt := doubt_of_outputs(cases.found, triviality)):
            cases.doubt = f"on {'the given' if given else 'made-up'} inputs, {doubt}"
        return replace(cases, doubt=self._with_hint(cases.doubt))

    def _with_hint(self, doubt: str) -> str:
        return f"{doubt}; give real inputs with --inputs" if doubt and self.is_made_up else doubt

    def _run_on(self, provider: str) -> None:
        if provider not in self.cases.found[-1].outputs:
            session = self.trials.session(self.runnable, provider)
            for case in self.cases.found:
                case.outputs[provider] = session.run(case.feeds, case.allowance)

    def fails(self, other: Runnable, provider: str = CPU) -> bool:
        return bool(self.cases.found) and self.finding(other, provider).status == "failed"

    def finding(self, other: Runnable, provider: str) -> Finding:
        return self._judge(other, provider)[0]

    def _judge(self, other: Runnable, provider: str) -> tuple[Finding, Measures]:
        """Another model on one provider. Its outputs are found by their names."""
        try:
            self._run_on(provider)
        except RuntimeFailure as failure:
            return Finding(
                "inconclusive", f"the original does not run on {provider}: {failure}"
            ), {}
        how = f"with the library on {provider}" if other.library else "without a library"
        measured: dict[Case, Measures] = {}

        def failure_on(case: Case, detail: str, error: float = math.inf) -> Finding:
            self.feeds = case.feeds
            where = f"on {case.label}, " * bool(case.label)
            return Finding("failed", f"{how}, {where}{detail}", error)

        finding, session = Finding("passed"), None
        for case in self.cases.found:
            try:
                session = session or self.trials.session(other, provider)
                outputs = session.run(case.feeds, case.allowance)
            except RuntimeFailure as failure:
                finding = failure_on(case, f"the model does not run: {failure}")
                break
            got = dict(zip((i.name for i in other.model.graph.shell.output), outputs, strict=True))
            wanted = zip(self._names, case.outputs[provider], strict=True)
            own = measured[case] = {n: measures.measure(n, got.get(n), want) for n, want in wanted}
            if finding.status == "failed" and _largest_error(own) <= finding.error:
                continue
            found = self._judge_outputs(got, own, case, provider, bool(other.library))
            if found.status == "failed" and found.error > finding.error:
                finding = failure_on(case, found.detail, found.error)
            elif not case.is_further:
                finding = worst([finding, found])
            elif found.status == "inconclusive":
                del measured[case]
            # The first made-up case that fails makes the smallest reproducer.
            if finding.status == "failed" and self.is_made_up:
                break
        pooled = {n: measures.pooled(n, [m[n] for m in measured.values()]) for n in self._names}
        for name, limits in self._limits.items():
            for limit in limits:
                if finding.status != "failed" and (breach := limit.breach(pooled[name])):
                    case = next(c for c, own in measured.items() if limit.breach(own[name]))
                    finding = failure_on(replace(case, label=""), breach)
        return finding, pooled

    def _judge_outputs(
        self,
        got: Mapping[str, Any],
        measured: Measures,
        case: Case,
        provider: str,
        by_kernels: bool,
    ) -> Finding:
        wanted = zip(self._names, case.outputs[provider], strict=True)
        return gravest(
            self._evidence[case].judge(index, name, got.get(name), want, by_kernels)
            for index, (name, want) in enumerate(wanted)
            if self.tolerance.is_firm or not measures.is_limited(measured[name], self._limits[name])
        )

    @staticmethod
    def runs(other: Runnable, providers: Sequence[str]) -> list[tuple[Runnable, str]]:
        """A model is tried without its library, and then with it on each provider."""
        served = [(other, provider) for provider in providers if other.library]
        return [(replace(other, library=None), CPU), *served]

    def verdict(self, other: Runnable, providers: Sequence[str]) -> Verdict:
        if not self.cases.found:
            return Verdict("inconclusive", self.cases.doubt)
        measured = []

        def findings() -> Iterator[Finding]:
            for runnable, provider in self.runs(other, providers):
                found, by_output = self._judge(runnable, provider)
                measured.append(by_output)
                is_doubt = found.status == "inconclusive"
                yield found._replace(detail=self._with_hint(found.detail)) if is_doubt else found
            if self.cases.doubt:
                yield Finding("inconclusive", self.cases.doubt)

        status, detail, _ = worst(findings())
        outputs = [
            measures.worst_of(name, [each[name] for each in measured if each])
            for name in dict.fromkeys(self._names)
        ]
        errors = [each.max_error for each in outputs if each.max_error is not None]
        shown = [each.shown() for each in outputs]
        return Verdict(status, detail, max(errors, default=None), outputs=shown)
