"""The whole route: import, simplify, fuse, build, verify."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import onnx

from graphopt import report
from graphopt.dumps import Dumper
from graphopt.errors import InputError, VerificationError
from graphopt.fusion.segmenter import Segmenter
from graphopt.io.importing import import_model
from graphopt.io.lowering import lower
from graphopt.io.reading import Source
from graphopt.io.runtime import blaming_invalid_models, installation_warnings
from graphopt.io.shapes import with_fixed_shapes
from graphopt.io.writing import size_of
from graphopt.ir.graph import Graph
from graphopt.ir.model import Model
from graphopt.library.build import Build, build_library, library_id
from graphopt.passes.context import Context, Pass, Target
from graphopt.passes.manager import FINAL, REPEATED, PassManager, Step
from graphopt.result import Result
from graphopt.verify import feeds
from graphopt.verify.models import Subject, Verdict
from graphopt.verify.models import verify as check
from graphopt.version import FORMAT_VERSION, VERSION

Fuse = Literal["auto", "always", "never"]
Progress = Callable[[str, float | None], None]
FORMAT_KEY = "graphopt.format"


def _fusion(segmenter: Segmenter) -> Pass:
    def run(graph: Graph, context: Context) -> Graph:
        fused = segmenter.run(graph)
        context.log += [
            (f"not fused: {why}", nodes[-1]) for nodes, why in segmenter.refusals.items()
        ]
        segmenter.refusals.clear()
        return fused

    return Pass("fuse", "group memory-bound operators into kernels", run)


def all_passes() -> list[Pass]:
    return [*REPEATED, *FINAL, _fusion(Segmenter())]


def _names(given: str | Iterable[str]) -> list[str]:
    parts = [given] if isinstance(given, str) else given
    return [name.strip() for part in parts for name in part.split(",") if name.strip()]


def _enabled(passes: str | Iterable[str] | None, skip: str | Iterable[str]) -> set[str]:
    known = [each.name for each in all_passes()]
    wanted, unwanted = known if passes is None else _names(passes), _names(skip)
    if unknown := {*wanted, *unwanted}.difference(known):
        raise InputError(f"there is no pass {min(unknown)!r}; the passes are: {', '.join(known)}")
    return set(wanted) - set(unwanted)


def _stamped(model: Model) -> Model:
    shell = onnx.ModelProto()
    shell.CopyFrom(model.shell)
    if all(entry.key != FORMAT_KEY for entry in shell.metadata_props):
        shell.metadata_props.add(key=FORMAT_KEY, value=str(FORMAT_VERSION))
    return replace(model, shell=shell)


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
    progress: Progress = lambda stage, fraction: None,
) -> Result:
    """Optimise a model. The options are those of `graphopt optimize`; see docs/usage.md.

    Raises InputError for a model or an option that is not usable, BuildError if a compiler fails,
    and VerificationError if the result differs from the original.
    """
    start = time.perf_counter()
    for option, value, choices in (("target", target, Target), ("fuse", fuse, Fuse)):
        if value not in get_args(choices):
            raise InputError(f"{option} is one of {', '.join(get_args(choices))}, not {value!r}")
    enabled = _enabled(passes, skip) - ({"fuse"} if target == "onnx" or fuse == "never" else set())
    progress("Reading", None)
    source = Source(model)
    original = with_fixed_shapes(import_model(source), input_shapes or {}, dims or {})
    given = None if inputs is None else feeds.checked(original, inputs)

    history = report.History(None if dump_dir is None else Dumper(Path(dump_dir)))
    history.record(Step("import", time.perf_counter() - start, original.graph, ()))
    manager = PassManager(original, target, enabled, history.record)
    progress("Simplifying", None)
    manager.simplify()

    progress("Fusing", None)
    globs = [keep] if isinstance(keep, str) else keep
    segmenter = Segmenter(always=fuse == "always", for_cpu=target != "cuda", keep=globs)
    manager.run(_fusion(segmenter))
    kernels = [segmenter.kernels[name] for name in report.calls_by_kernel(manager.graph)]
    optimised = _stamped(replace(manager.model, library_id=library_id(kernels)))

    build, compiled = Build(), partial(progress, "Compiling")
    if kernels:
        compiled(0)
        build = build_library(
            kernels, optimised.call_domain, target != "cpu", _names(arch), compiled
        )

    verdict = Verdict("skipped")
    if verify:
        progress("Verifying", None)
        before = source.path or source.proto.SerializeToString()
        verdict = check(Subject(before, original, optimised, kernels, build), given, rtol, atol)

    lowered = lower(optimised)
    stats = {
        "format": FORMAT_VERSION,
        "graphopt": VERSION,
        "target": target,
        "bytes": {"before": source.size, "after": size_of(lowered)},
        **history.stats(),
        **report.fusion_stats(optimised, kernels, build),
        "verification": asdict(verdict),
        "warnings": [*build.missing, *installation_warnings()],
        "seconds": round(time.perf_counter() - start, 3),
    }
    if verdict.status == "failed":
        raise VerificationError(verdict.detail, stats)
    sources = report.annotated_sources(optimised.graph, build)
    return Result(lowered, build.library, stats, sources, source.files, bool(source.data_files))
