"""The whole check: the original against the result, with its library and without."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from graphopt.errors import InputError
from graphopt.fusion.kernel import Kernel
from graphopt.io.runtime import CPU, CUDA, RuntimeFailure, has_gpu
from graphopt.ir.model import Model
from graphopt.ir.types import input_number
from graphopt.library.build import Build
from graphopt.verify import feeds as inputs
from graphopt.verify.compare import Comparison, Tolerance, compare, with_near_misses, within_noise
from graphopt.verify.feeds import Feeds
from graphopt.verify.kernels import check_kernel
from graphopt.verify.trials import Side, Trials, trials

Status = Literal["passed", "failed", "inconclusive", "skipped"]
_HINT = "give real inputs with --inputs"


@dataclass(frozen=True)
class Verdict:
    status: Status
    detail: str = ""
    max_error: float | None = None
    kernels_checked: int = 0
    ran_cuda: bool = False


@dataclass(frozen=True)
class Subject:
    """What `optimize` checks."""

    original: Side
    optimised: Model
    kernels: Sequence[Kernel]
    build: Build

    @property
    def providers(self) -> list[str]:
        return [CUDA, CPU] if self.build.architectures and has_gpu() else [CPU]

    def kernel_verdicts(self) -> Iterator[tuple[Kernel, Verdict]]:
        """Of the kernels that can be checked alone."""
        if self.build.library is None:
            return
        for kernel in self.kernels:
            try:
                found = check_kernel(kernel, self.optimised, self.build.library, self.providers)
            except RuntimeFailure as failure:
                yield kernel, Verdict("failed", f"the kernel {kernel.name} does not run: {failure}")
                continue
            if found is not None and found.misses:
                yield kernel, Verdict("failed", f"a kernel differs from its nodes: {found.where}")
            elif found is not None:
                yield kernel, Verdict("passed")


def verify(
    subject: Subject, feeds: Feeds | None, rtol: float | None = None, atol: float | None = None
) -> Verdict:
    checked = 0
    for _, verdict in subject.kernel_verdicts():
        if verdict.status == "failed":
            return verdict
        checked += 1
    with trials() as bench:
        reference = Reference(subject.original, bench, feeds, rtol, atol)
        optimised = Side(subject.optimised, library=subject.build.library)
        verdict = reference.verdict(optimised, subject.providers)
    ran_cuda = CUDA in subject.providers and checked > 0
    return replace(verdict, kernels_checked=checked, ran_cuda=ran_cuda)


class Reference:
    """A model that others are held against, on the given feeds or the first guess that it takes.

    `feeds` is None if it ran on none.
    """

    def __init__(
        self,
        side: Side,
        trials: Trials,
        given: Feeds | None,
        rtol: float | None,
        atol: float | None,
        guesses: Iterable[Feeds] | None = None,
    ) -> None:
        self.side, self.trials, self.graph = side, trials, side.model.graph
        self.tolerance = Tolerance.of(self.graph, rtol, atol)
        self.feeds: Feeds | None = None
        self._strict, self._made_up = rtol is not None or atol is not None, given is None
        self._names = [info.name for info in self.graph.shell.output]
        self._outputs: dict[str, Sequence[Any]] = {}  # by provider
        guesses = inputs.made_up(side.model) if guesses is None else guesses
        self._doubt = self._first_run(guesses if given is None else [given])

    def _first_run(self, candidates: Iterable[Feeds]) -> str:
        """Settle on feeds, and say why agreement on them would prove little, if it would."""
        complaint = "graphopt cannot make up inputs of these types or sizes"
        try:
            session = self.trials.session(self.side)
        except RuntimeFailure as failure:
            return f"onnxruntime cannot load the original on the CPU: {failure}"
        for feeds in candidates:
            try:
                outputs = session.run(feeds)
            except RuntimeFailure as failure:
                if not self._made_up:
                    raise InputError(f"the original model fails on the feeds: {failure}") from None
                complaint = "the original fails on made-up inputs"
                continue
            if self.side.is_random:  # a failed run may have used up some random numbers
                outputs = self.trials.session(self.side).run(feeds)
            self.feeds, self._outputs[CPU] = feeds, outputs
            return self._triviality(outputs) if self._made_up else ""
        return f"{complaint}; {_HINT}"

    def _noise(
        self, feeds: Feeds, provider: str, found: Comparison
    ) -> Iterator[Callable[[], Comparison]]:
        def disturbed(seed: int) -> Comparison:
            try:
                session = self.trials.session(self.side, provider, optimised=True)
                got = session.run(inputs.nudged(feeds, seed))
            except RuntimeFailure:
                return Comparison()
            compared = partial(compare, got, self._outputs[provider], self._names)
            return with_near_misses(compared, self.tolerance, found)

        return (partial(disturbed, seed) for seed in range(0 if self._strict else 4))

    def judge(self, other: Side, provider: str = CPU) -> Verdict:
        """One run of another model. Its outputs are found by their names."""
        if self.feeds is None:
            return Verdict("inconclusive", self._doubt)
        try:
            if provider not in self._outputs:
                self._outputs[provider] = self.trials.session(self.side, provider).run(self.feeds)
        except RuntimeFailure as failure:
            return Verdict("inconclusive", f"the original does not run on {provider}: {failure}")
        how = f"with the library on {provider}" if other.library else "without a library"
        try:
            outputs = self.trials.session(other, provider).run(self.feeds)
        except RuntimeFailure as failure:
            return Verdict("failed", f"{how}, the model does not run: {failure}")
        by_name = dict(zip((i.name for i in other.model.graph.shell.output), outputs, strict=True))
        got = [by_name.get(name) for name in self._names]
        found = compare(got, self._outputs[provider], self._names, self.tolerance)
        error = found.error if found.error < np.inf else None
        if (other.library or self.side.library) and (leeway := found.leeway(self.graph)):
            return Verdict("inconclusive", leeway, error)
        if not found.misses:
            return Verdict("passed", "", error)
        if within_noise(found, self._noise(self.feeds, provider, found)):
            doubt = "the outputs differ, but the original's are as sensitive to rounding"
            return Verdict("inconclusive", doubt, error)
        return Verdict("failed", f"{how}, {found.where}", error)

    @staticmethod
    def runs(other: Side, providers: Sequence[str]) -> list[tuple[Side, str]]:
        """A model is tried without its library, and then with it on each provider."""
        served = [(other, provider) for provider in providers if other.library]
        return [(replace(other, library=None), CPU), *served]

    def verdict(self, other: Side, providers: Sequence[str]) -> Verdict:
        if self.feeds is None:
            return Verdict("inconclusive", self._doubt)
        doubt, errors = self._doubt, []
        for side, provider in self.runs(other, providers):
            found = self.judge(side, provider)
            if found.status == "failed":
                return found
            doubt = found.detail or doubt
            errors += [] if found.max_error is None else [found.max_error]
        detail = f"{doubt}; {_HINT}" if doubt and self._made_up else doubt
        return Verdict("inconclusive" if doubt else "passed", detail, max(errors, default=None))

    def _triviality(self, outputs: Sequence[Any]) -> str:
        """Why agreement on made-up inputs would prove little, if it would."""
        outputs = [item for each in outputs for item in (each if type(each) is list else [each])]
        arrays = [output for output in outputs if isinstance(output, np.ndarray)]
        floats = [array.astype(np.float64) for array in arrays if array.dtype.kind in "fV"]
        if len(arrays) == len(outputs) and not any(array.size for array in arrays):
            return "made-up inputs give empty outputs"
        if len(floats) == len(outputs) and not any(
            (np.isfinite(a) & (a != 0)).any() for a in floats
        ):
            return "made-up inputs give only zeros, infinities or NaN"
        if any(array.size and np.isnan(array).all() for array in floats):
            return "made-up inputs make an output all NaN"
        sizes = (d for value in self.graph.outputs for d in value.shape or ())
        steered = any(value.dtype.is_integer for value in self.graph.inputs)
        if steered and any(input_number(symbol) is None for d in sizes for symbol in d.free):
            return "the outputs' sizes depend on the inputs' values, which were made up"
        return ""
