"""`graphopt verify`: any two model files, run on the same inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from graphopt.errors import InputError
from graphopt.io.fused import import_with_calls
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.runtime import CPU, CUDA, RuntimeFailure, has_gpu
from graphopt.ir.model import Device, Model
from graphopt.ir.node import Node
from graphopt.padding.outputs import Reading
from graphopt.serving.header import read_header
from graphopt.serving.libraries import find_library, library_path
from graphopt.verify.coverage import called_kernels, check_in_model, doubt_of_unchecked
from graphopt.verify.divergence import Divergence, first_divergence
from graphopt.verify.inputs import feeds
from graphopt.verify.judging.compare import Tolerance
from graphopt.verify.judging.reference import Criteria, Reference, Verdict
from graphopt.verify.judging.rounding import Finding
from graphopt.verify.running import worker
from graphopt.verify.running.trials import Runnable, Trials, trials
from graphopt.version import FORMAT_VERSION

_EVERYTHING = Reading()
_PINNED = "a model that draws random numbers is compared without it; `optimize --strict` runs it"


def _opened(path: Path, warnings: list[str]) -> Runnable:
    return Runnable(import_with_calls(Source(path)), path, find_library(path, warnings))


def _interface_difference(a: Model, b: Model) -> str:
    def ends(model: Model) -> set[str]:
        fed = (value for value in model.graph.inputs if value.name not in model.defaults)
        inputs = {f"the input {value.name!r} of {value.dtype}" for value in fed}
        return inputs | {f"the output {info.name!r}" for info in model.graph.shell.output}

    ours, theirs = ends(a), ends(b)
    alone = (("first", ours - theirs), ("second", theirs - ours))
    return "; ".join(f"only the {which} has {min(found)}" for which, found in alone if found)


def _require_loadable(runnable: Runnable, bench: Trials) -> None:
    try:
        bench.session(runnable)
    except RuntimeFailure as failure:
        raise InputError(f"onnxruntime cannot load the second model: {failure}") from None


def _kernel_findings(path: Path, runnable: Runnable, reference: Reference) -> Iterator[Finding]:
    if kernels := set(called_kernels(Source(path).proto.graph)):
        found, ran = check_in_model(kernels, runnable, reference)
        yield found
        complaints: list[str] = []
        if not ran and find_library(path, complaints) is None:  # --custom-ops may have given it
            yield from (Finding("inconclusive", complaint) for complaint in complaints)
        inlined = {name for name in kernels if runnable.is_random and Device.of(name) is Device.CPU}
        if doubt := doubt_of_unchecked(inlined, _PINNED) or doubt_of_unchecked(kernels - ran):
            yield Finding("inconclusive", doubt)


def _described(divergence: Divergence) -> dict[str, Any]:
    def node(each: Node) -> dict[str, Any]:
        return {"op": each.op.name, "names": list(each.origin.names)}

    a, b = divergence.a.node, divergence.b.node
    weights = [
        own.name
        for own, other in zip(a.operands, b.operands if a.op == b.op else (), strict=False)
        if own.tensor and other.tensor and own.tensor.digest != other.tensor.digest
    ]
    found = {"tensor": divergence.name, "detail": divergence.detail}
    return {**found, "a": node(a), "b": node(b), "weights": weights}


def verify_files(
    first: Path,
    second: Path,
    inputs: Sequence[Path],
    criteria: Criteria,
    custom_ops: Sequence[Path] = (),
    strict: bool = False,
    reading: Reading = _EVERYTHING,
) -> dict[str, Any]:
    """What `graphopt verify --json` prints. The first model is the reference.

    With `strict`, the models pass only if their kernels took part.
    """
    warnings: list[str] = []
    worker.prepare()
    a, b = _opened(first, warnings), _opened(second, warnings)
    if reading != _EVERYTHING:
        a = Runnable(reading.applied(import_model(Source(first))))
    tolerance = Tolerance.of(a.model.graph, b.model.graph, rtol=criteria.rtol, atol=criteria.atol)
    given, divergence = [], None
    if difference := _interface_difference(a.model, b.model):
        verdict = Verdict("failed", difference)
    else:
        given = feeds.samples(a.model, inputs)
        for sample in given:
            feeds.checked(b.model, sample.feeds)
        providers = [CUDA, CPU] if b.library and has_gpu() else [CPU]
        with trials(custom_ops) as bench:
            reference = Reference(a, bench, given, criteria, b.model)
            verdict = reference.verdict(b, providers)
            for path, runnable in ((first, a), (second, b)):
                if strict and verdict.status == "passed":
                    verdict = verdict.with_findings(*_kernel_findings(path, runnable, reference))
            stuck = reference.cases.stuck_switches
            warnings += [f"the first model ran with only one value of {name!r}" for name in stuck]
            if verdict.status == "failed":
                _require_loadable(b, bench)
                divergence = _divergence(reference, b, providers)
    return {
        "format": FORMAT_VERSION,
        "status": verdict.status,
        "detail": verdict.detail,
        "max_error": verdict.max_error,
        "outputs": verdict.outputs,
        "tolerance": {"rtol": tolerance.rtol, "atol": tolerance.atol},
        "limits": [limit.flag for limit in criteria.limits],
        "inputs": ", ".join(map(str, inputs)) or None,
        "input_sets": [sample.label for sample in given],
        "libraries": [
            str(library_path(path, read_header(path).metadata))
            for path, runnable in ((first, a), (second, b))
            if runnable.library
        ],
        "first_divergence": divergence and _described(divergence),
        "warnings": warnings,
    }


def _divergence(reference: Reference, other: Runnable, providers: list[str]) -> Divergence | None:
    for runnable, provider in reference.runs(other, providers):
        if reference.fails(runnable, provider):
            return first_divergence(reference, reference.runnable, runnable, provider)
    return None
