"""The whole check: each kernel, and the result with its library and without."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from graphopt.fusion.kernel import Kernel
from graphopt.io.runtime import CPU, CUDA, has_gpu
from graphopt.ir.model import Model
from graphopt.library.build import Build
from graphopt.verify.coverage import check_in_model, doubt_of_unchecked
from graphopt.verify.judging.reference import Reference, Verdict
from graphopt.verify.judging.rounding import Finding
from graphopt.verify.kernels import check_kernel
from graphopt.verify.running.crew import checked_by_crew
from graphopt.verify.running.trials import Runnable, Trials
from graphopt.verify.running.variants import inlined

_NO_LIBRARY = "no library was built for this machine, so no kernel was checked"


@dataclass(frozen=True)
class Subject:
    """What `optimize` checks."""

    original: Runnable
    optimised: Model
    kernels: Sequence[Kernel]
    build: Build

    @property
    def providers(self) -> list[str]:
        return [CUDA, CPU] if self.build.architectures and has_gpu() else [CPU]

    def with_only(self, kernels: Collection[str]) -> Runnable:
        """The result, with the nodes of every other kernel in its place."""
        paired = {kernel.name for kernel in self.kernels if kernel.is_paired}
        kept = kernels if paired.isdisjoint(kernels) else paired.union(kernels)
        model = replace(self.optimised, graph=inlined(self.optimised.graph, kept))
        return Runnable(model, library=self.build.library, every_kernel=True)

    def kernel_findings(self, trials: Trials) -> Iterator[tuple[str, Finding]]:
        """Of each kernel alone, by its name."""
        whole = Runnable(self.optimised, library=self.build.library)
        providers, kernels = self.providers, self.kernels if whole.library else ()

        def check(kernel: Kernel, bench: Trials) -> tuple[str, Finding]:
            return kernel.name, check_kernel(kernel, whole, bench, providers)

        return checked_by_crew(check, kernels, trials)


def verify(subject: Subject, reference: Reference, strict: bool = False) -> Verdict:
    """With `strict`, the result passes only if each of its kernels was checked."""
    unchecked = {kernel.name for kernel in subject.kernels}
    for name, found in subject.kernel_findings(reference.trials):
        if found.status == "failed":
            return Verdict("failed", found.detail)
        if found.status == "passed":
            unchecked.remove(name)
    optimised = Runnable(subject.optimised, library=subject.build.library)
    verdict = reference.verdict(optimised, subject.providers)
    # A kernel in the function of another runs only in a later round, when that one is inlined.
    while unchecked and optimised.library and verdict.status != "failed":
        found, ran = check_in_model(unchecked, subject.with_only(unchecked), reference)
        verdict, unchecked = verdict.with_findings(found), unchecked - ran
        if not ran:
            break
    checked = len(subject.kernels) - len(unchecked)
    doubt = _NO_LIBRARY if unchecked and not optimised.library else doubt_of_unchecked(unchecked)
    if doubt:
        verdict = verdict.with_findings(Finding("inconclusive" if strict else "passed", doubt))
    ran_cuda = CUDA in subject.providers and checked > 0
    return replace(verdict, kernels_checked=checked, ran_cuda=ran_cuda)
