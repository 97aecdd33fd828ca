"""Which kernels a model really runs. A check says nothing of those that it does not reach."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import onnx

from graphopt.io.runtime import CPU, RuntimeFailure
from graphopt.io.validity import graphs_of
from graphopt.ir.model import CALL_DOMAIN, Device
from graphopt.verify.judging.reference import Reference
from graphopt.verify.judging.rounding import Finding
from graphopt.verify.running.trials import Runnable

_OUT_OF_REACH = "the inputs do not reach it, or the library has no code for it on this processor"


def called_kernels(graph: onnx.GraphProto) -> Iterator[str]:
    """Those that a graph calls itself, and not from within the function of another."""
    for node in graph.node:
        if node.domain.startswith(f"{CALL_DOMAIN}."):
            yield node.op_type
        for body in graphs_of(node):
            yield from called_kernels(body)


def check_in_model(
    kernels: Collection[str], candidate: Runnable, reference: Reference
) -> tuple[Finding, set[str]]:
    """The finding on the candidate with every kernel registered, and which of these it ran."""
    candidate, ran = replace(candidate, every_kernel=True), set[str]()
    for case in reference.cases.found:
        if len(ran) == len(kernels):
            break
        try:
            operators = reference.trials.operators_run(candidate, case.feeds, case.allowance)
        except RuntimeFailure as failure:
            return Finding("failed", f"with every kernel, the model does not run: {failure}"), ran
        ran |= operators.intersection(kernels)
    return reference.finding(candidate, CPU) if ran else Finding("passed"), ran


def doubt_of_unchecked(kernels: Collection[str], why: str = _OUT_OF_REACH) -> str:
    """Without a GPU, its own kernels are not served, and so cast no doubt."""
    names = sorted(name for name in kernels if Device.of(name) is not Device.GPU)
    if not names:
        return ""
    which = f"the kernel {names[0]}" + f" or {len(names) - 1} more" * (len(names) > 1)
    return f"no check ran {which}: {why}"
