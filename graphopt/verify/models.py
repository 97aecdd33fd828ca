"""The whole check: the original against the result, with its library and without."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphopt.errors import InputError
from graphopt.fusion.kernel import Kernel
from graphopt.io import runtime
from graphopt.io.lowering import lower
from graphopt.io.runtime import CPU, CUDA, RuntimeFailure, Session
from graphopt.io.writing import write_model
from graphopt.ir.graph import Graph
from graphopt.ir.model import Model
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import is_random
from graphopt.ir.types import input_number
from graphopt.library.build import Build
from graphopt.verify import feeds as inputs
from graphopt.verify.compare import Comparison, Tolerance, compare, within_noise
from graphopt.verify.feeds import Feeds
from graphopt.verify.kernels import alone, check_kernel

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
    """What is checked. `source` is the original as the user gave it."""

    source: Path | bytes
    original: Model
    optimised: Model
    kernels: Sequence[Kernel]
    build: Build


def verify(
    subject: Subject, feeds: Feeds | None, rtol: float | None = None, atol: float | None = None
) -> Verdict:
    checked, library = 0, subject.build.library
    providers = [name for name in runtime.providers() if name == CPU or _works(subject, name)]
    try:
        for kernel in subject.kernels:
            found = check_kernel(kernel, subject.optimised, library, providers) if library else None
            if found is not None and found.misses:
                return Verdict("failed", f"a kernel differs from its nodes: {found.where}")
            checked += found is not None
        with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
            verdict = _ModelCheck(subject, Path(folder), feeds, rtol, atol).verdict(providers)
    except RuntimeFailure as failure:
        return Verdict("failed", f"the optimised model does not run: {failure}")
    return replace(verdict, kernels_checked=checked, ran_cuda=CUDA in providers and checked > 0)


def _works(subject: Subject, provider: str) -> bool:
    """onnxruntime lists CUDA even where there is no GPU."""
    if not subject.build.architectures:
        return False
    try:
        return (
            Session(alone(subject.kernels[0], subject.optimised), provider=provider).provider
            == provider
        )
    except RuntimeFailure:
        return False


def _pinned(graph: Graph) -> Graph:
    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        if node.bodies:
            bodies = {name: _pinned(body) for name, body in node.bodies.items()}
            return node.with_bodies(bodies, node.captured).outputs
        if not is_random(node):
            return None
        seeded = {**node.attributes, "seed": 1 if node.kind == "Dropout" else 1.0}
        return Node(node.op, node.operands, seeded, node.output_count, node.origin).outputs

    return graph.transform(visit)


class _ModelCheck:
    def __init__(
        self,
        subject: Subject,
        folder: Path,
        feeds: Feeds | None,
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self.subject, self.given, self.graph = subject, feeds, subject.original.graph
        self.random = any(map(is_random, self.graph.operators()))
        self.tolerance = Tolerance.of(self.graph, rtol, atol)
        self.strict = rtol is not None or atol is not None
        self.names = [info.name for info in self.graph.shell.output]

        def written(model: Model, name: str) -> Path:
            graph = _pinned(model.graph) if self.random else model.graph
            write_model(lower(replace(model, graph=graph)), folder / name, external=True)
            return folder / name

        self.before = written(subject.original, "before.onnx") if self.random else subject.source
        self.after = written(subject.optimised, "after.onnx")

    def _first_run(self, candidates: Iterable[Feeds]) -> tuple[Feeds, Sequence[Any]] | str:
        """The first feeds that the original takes, and its outputs; or why there are none."""
        complaint = "graphopt cannot make up inputs of these types or sizes"
        try:
            session = Session(self.before)
        except RuntimeFailure as failure:
            return f"onnxruntime cannot load the original on the CPU: {failure}"
        for feeds in candidates:
            try:
                outputs = session.run(feeds)
            except RuntimeFailure as failure:
                if self.given is not None:
                    raise InputError(f"the original model fails on the feeds: {failure}") from None
                complaint = "the original fails on made-up inputs"
                continue
            # A failed run may have used up some random numbers.
            return feeds, Session(self.before).run(feeds) if self.random else outputs
        return f"{complaint}; {_HINT}"

    def _noise(
        self, feeds: Feeds, want: Sequence[Any], provider: str
    ) -> Iterator[Callable[[], Comparison]]:
        def disturbed(seed: int) -> Comparison:
            try:
                session = Session(self.before, provider=provider, optimised=True)
                return compare(
                    session.run(inputs.nudged(feeds, seed)), want, self.names, self.tolerance
                )
            except RuntimeFailure:
                return Comparison()

        return (partial(disturbed, seed) for seed in range(0 if self.strict else 4))

    def verdict(self, providers: Sequence[str]) -> Verdict:
        run = self._first_run(
            inputs.made_up(self.subject.original) if self.given is None else [self.given]
        )
        if isinstance(run, str):
            return Verdict("inconclusive", run)
        (feeds, on_cpu), library = run, self.subject.build.library
        error, doubt = 0.0, "" if self.given is not None else self._triviality(on_cpu)
        for provider, kernels in [(CPU, None), *((p, library) for p in providers if library)]:
            try:
                want = (
                    on_cpu
                    if provider == CPU
                    else Session(self.before, provider=provider).run(feeds)
                )
            except RuntimeFailure as failure:
                doubt = f"the original does not run on {provider}: {failure}"
                continue
            got = Session(self.after, kernels, provider).run(feeds)
            found = compare(got, want, self.names, self.tolerance)
            error = max(error, found.error)
            if kernels and found.leeway(self.graph):
                doubt = found.leeway(self.graph)
            elif found.misses and not within_noise(found, self._noise(feeds, want, provider)):
                how = f"with the library on {provider}" if kernels else "without a library"
                return Verdict("failed", f"{how}, {found.where}", error if error < np.inf else None)
            elif found.misses:
                doubt = "the outputs differ, but the original's are as sensitive to rounding"
        status: Status = "inconclusive" if doubt else "passed"
        detail = f"{doubt}; {_HINT}" if doubt and self.given is None else doubt
        return Verdict(status, detail, error if error < np.inf else None)

    def _triviality(self, outputs: Sequence[Any]) -> str:
        """Why agreement on made-up inputs would prove little, if it would."""
        arrays = [output for output in outputs if isinstance(output, np.ndarray)]
        floats = [array.astype(np.float64) for array in arrays if array.dtype.kind in "fV"]
        if len(arrays) == len(outputs) and not any(array.size for array in arrays):
            return "made-up inputs give empty outputs"
        if len(floats) == len(outputs) and not any(
            (np.isfinite(a) & (a != 0)).any() for a in floats
        ):
            return "made-up inputs give only zeros, infinities or NaN"
        sizes = (d for value in self.graph.outputs for d in value.shape or ())
        steered = any(value.dtype.is_integer for value in self.graph.inputs)
        if steered and any(input_number(symbol) is None for d in sizes for symbol in d.free):
            return "the outputs' sizes depend on the inputs' values, which were made up"
        return ""
