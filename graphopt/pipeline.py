"""The whole route: import, simplify, fuse, build, verify, and explain."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import onnx

from graphopt import figures
from graphopt.errors import InputError, VerificationError
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.runtime import blaming_invalid_models
from graphopt.io.shapes import with_fixed_shapes
from graphopt.passes.context import Target
from graphopt.result import Result
from graphopt.run import Fuse, Options, Progress, Run
from graphopt.verify import feeds


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    parts = [given] if isinstance(given, str) else given
    return tuple(name.strip() for part in parts for name in part.split(",") if name.strip())


@blaming_invalid_models
def optimize(
    model: onnx.ModelProto | str | os.PathLike[str],
    *,
    target: Target = "all",
    fuse: Fuse = "auto",
    keep: str | Sequence[str] = (),
    arch: str | Sequence[str] = (),
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    verify: bool = True,
    inputs: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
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
    and VerificationError if the result differs from the original.
    """
    started = time.perf_counter()
    globs = (keep,) if isinstance(keep, str) else tuple(keep)
    wanted = None if passes is None else _names(passes)
    options = Options(target, fuse, globs, _names(arch), wanted, _names(skip), rtol, atol, tune)
    if dump_onnx and dump_dir is None:
        raise InputError("--dump-onnx needs --dump-dir")
    progress("Reading", None)
    source = Source(model)
    original = with_fixed_shapes(import_model(source), input_shapes or {}, dims or {})
    given = None if inputs is None else feeds.checked(original, inputs)

    run = Run(source, original, options, given, progress, started)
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
            if explainer is not None:
                explainer.dump()  # a wrong kernel may take the process with it
            run.verify()
        if run.verdict.status == "failed":
            from graphopt.explain.blame import blame

            fault, reproducer = blame(run, steps)
            raise VerificationError(run.verdict.detail, {**run.stats(), "fault": fault}, reproducer)
    sources = figures.annotated_sources(run.optimised.graph, run.build)
    external = bool(source.data_files)
    return Result(run.lowered, run.build.library, run.stats(), sources, source.files, external)
