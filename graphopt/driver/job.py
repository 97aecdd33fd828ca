"""One model on its way through `optimize`: read, edited, planned, built, checked and explained."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import onnx

from graphopt.errors import InputError, VerificationError
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.shapes import with_fixed_shapes
from graphopt.ir.model import Model
from graphopt.optimization import Optimization, Options, Progress
from graphopt.padding.outputs import Reading
from graphopt.results import figures
from graphopt.results.model import Result
from graphopt.verify.batches import freed_and_checked
from graphopt.verify.inputs import feeds
from graphopt.verify.inputs.feeds import FeedSource
from graphopt.verify.judging import measures
from graphopt.verify.judging.reference import Verdict
from graphopt.verify.running.trials import trials


@dataclass(frozen=True)
class Request:
    """All that `optimize` was asked for."""

    options: Options
    input_shapes: Mapping[str, Sequence[int]]
    dims: Mapping[str, int]
    dynamic: Mapping[str, Mapping[int, str]]
    reading: Reading
    verify: bool
    strict: bool
    inputs: FeedSource | Sequence[FeedSource] | None
    dump_dir: Path | None
    dump_onnx: bool
    report: Path | None
    progress: Progress

    def __post_init__(self) -> None:
        if self.dump_onnx and self.dump_dir is None:
            raise InputError("--dump-onnx needs --dump-dir")
        has_unused_limits = self.options.limits and not self.options.precision
        if not self.verify and (self.strict or has_unused_limits):
            raise InputError(
                "--strict and the limits on outputs need the check that --no-verify skips"
            )


class Job:
    """`plan` comes first, then the build, and then `finish`."""

    def __init__(self, model: onnx.ModelProto | Path, request: Request) -> None:
        self._request, started = request, time.perf_counter()
        request.progress("Reading", None)
        source = Source(model)
        original = with_fixed_shapes(import_model(source), request.input_shapes, request.dims)
        original = self._freed(original) if request.dynamic else original
        original = request.reading.applied(original)
        given, options = feeds.samples(original, request.inputs), request.options
        measures.limits_by_output(options.limits, [i.name for i in original.graph.shell.output])
        self.run = Optimization(source, original, options, given, request.progress, started)
        self._steps = self.run.keep_steps() if request.verify else []
        self._explainer: AbstractContextManager[None] = nullcontext()
        if request.dump_dir is not None or request.report is not None:
            from graphopt.explain.explainer import Explainer  # a plain run does not pay for it

            self._explainer = Explainer(
                self.run, request.dump_dir, request.dump_onnx, request.report
            )

    def _freed(self, model: Model) -> Model:
        """It rests on guesses, so it is checked even if nothing else is."""
        request = self._request
        request.progress("Freeing", None)
        with trials(request.options.custom_ops) as bench:
            return freed_and_checked(
                model, request.dynamic, lambda m: feeds.samples(m, request.inputs), bench
            )

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._explainer)
            yield
            stack.pop_all()

    def plan(self) -> None:
        with self.explaining_failure():
            self.run.plan()
            if complaint := self.run.unmet_budget:
                self.run.verdict = Verdict("failed", complaint)
                raise VerificationError(complaint, {**self.run.stats(), "fault": None})

    def finish(self) -> Result:
        run = self.run
        with self._explainer:
            if self._request.verify:
                run.verify(self._request.strict)
            if run.verdict.status == "failed":
                from graphopt.explain.blame import blame

                fault, reproducer = blame(run, self._steps)
                stats = {**run.stats(), "fault": fault}
                raise VerificationError(run.verdict.detail, stats, reproducer)
            if self._request.strict and run.verdict.status == "inconclusive":
                raise VerificationError(run.verdict.detail, {**run.stats(), "fault": None})
        sources = figures.annotated_sources([run.optimised.graph], run.build)
        return Result(run.lowered, run.stats(), run.source, run.build.libraries, sources)


def optimize_model(model: onnx.ModelProto | Path, request: Request) -> Result:
    job = Job(model, request)
    job.plan()
    with job.explaining_failure():
        job.run.compile(request.verify)
    return job.finish()
