"""The whole check: each kernel, and the result with its library and without."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphopt.fusion.kernel import Kernel
from graphopt.io.runtime import CPU, CUDA, has_gpu
from graphopt.ir.model import Model
from graphopt.library.build import Build
from graphopt.verify.kernels import check_kernel
from graphopt.verify.reference import Reference, Verdict
from graphopt.verify.rounding import Finding
from graphopt.verify.trials import Side, Trials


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

    def kernel_findings(self, trials: Trials) -> Iterator[tuple[Kernel, Finding]]:
        """Of the kernels that can be checked alone."""
        if (library := self.build.library) is None:
            return
        for kernel in self.kernels:
            found = check_kernel(
                kernel, Side(self.optimised, None, library), trials, self.providers
            )
            if found.status != "inconclusive":
                yield kernel, found


def verify(subject: Subject, reference: Reference) -> Verdict:
    checked = 0
    for _, found in subject.kernel_findings(reference.trials):
        if found.status == "failed":
            return Verdict(*found)
        checked += 1
    optimised = Side(subject.optimised, library=subject.build.library)
    verdict = reference.verdict(optimised, subject.providers)
    ran_cuda = CUDA in subject.providers and checked > 0
    return replace(verdict, kernels_checked=checked, ran_cuda=ran_cuda)
