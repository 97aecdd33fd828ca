"""The whole route: import, simplify, fuse, build, verify, and explain."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import onnx

from graphopt import figures
from graphopt.errors import InputError, VerificationError
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.runtime import blaming_invalid_models
from graphopt.io.shapes import with_fixed_shapes
from graphopt.optimization import Fuse, Optimization, Options, Progress
from graphopt.passes.context import TargetOption
from graphopt.result import Result
from graphopt.verify import feeds, measures, worker
from graphopt.verify.feeds import FeedSource
from graphopt.verify.measures import Bounds


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    parts = [given] if isinstance(given, str) else given
    return tuple(name.strip() for part in parts for name in part.split(",") if name.strip())


@blaming_invalid_models
def optimize(
    model: onnx.ModelProto | str | os.PathLike[str],
    *,
    target: TargetOption = "all",
    fuse: Fuse = "auto",
    keep: str | Sequence[str] = (),
    arch: str | Sequence[str] = (),
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    verify: bool = True,
    inputs: FeedSource | Sequence[FeedSource] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_error: Bounds = None,
    max_relative_error: Bounds = None,
    min_cosine: Bounds = None,
    min_top1: Bounds = None,
    strict: bool = False,
    custom_ops: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    passes: str | Sequence[str] | None = None,
    skip: str | Sequence[str] = (),
    dump_dir: str | os.PathLike[str] | None = None,
    dump_onnx: bool = False,
    report: str | os.PathLike[str] | None = None,
    tune: bool = False,
    progress: Progress = lambda stage, fraction: None,
) -> Result:
    """Optimise a model. The options are those of `graphopt optimize`; see docs/usage.md.

    Raises InputError for a model or an option that is not usable, BuildError if a compiler fails,
    and VerificationError if the result differs from the original or, with `strict`, if the check
    is inconclusive.
    """
    started = time.perf_counter()
    globs = (keep,) if isinstance(keep, str) else tuple(keep)
    wanted = None if passes is None else _names(passes)
    limits = measures.limits_of(max_error, max_relative_error, min_cosine, min_top1)
    libraries = [custom_ops] if isinstance(custom_ops, str | os.PathLike) else custom_ops
    options = Options(target, fuse, globs, _names(arch), wanted, _names(skip), rtol, atol, tune)
    options = replace(
        options, limits=limits, custom_ops=tuple(Path(p).absolute() for p in libraries)
    )
    if dump_onnx and dump_dir is None:
        raise InputError("--dump-onnx needs --dump-dir")
    if not verify and (strict or limits):
        raise InputError("--strict and the limits on outputs need the check that --no-verify skips")
    if verify:
        worker.prepare()
    progress("Reading", None)
    source = Source(model)
    original = with_fixed_shapes(import_model(source), input_shapes or {}, dims or {})
    given = feeds.samples(original, inputs)
    measures.limits_by_output(limits, [info.name for info in original.graph.shell.output])

    run = Optimization(source, original, options, given, progress, started)
    steps = run.keep_steps() if verify else []
    explainer = None
    if dump_dir is not None or report is not None:
        from graphopt.explain.explainer import Explainer  # a plain run does not pay for the import

        folder, page = (None if path is None else Path(path) for path in (dump_dir, report))
        explainer = Explainer(run, folder, dump_onnx, page)
    with explainer or nullcontext():
        run.plan()
        run.compile()
        if verify:
            run.verify()
        if run.verdict.status == "failed":
            from graphopt.explain.blame import blame

            fault, reproducer = blame(run, steps)
            raise VerificationError(run.verdict.detail, {**run.stats(), "fault": fault}, reproducer)
        if strict and run.verdict.status == "inconclusive":
            raise VerificationError(run.verdict.detail, {**run.stats(), "fault": None})
    sources = figures.annotated_sources(run.optimised.graph, run.build)
    external = bool(source.data_files)
    return Result(run.lowered, run.build.library, run.stats(), sources, source.files, external)
