"""The whole route: import, simplify, fuse, build, verify, and explain."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from graphopt.driver.folder import optimize_folder
from graphopt.driver.job import Request, optimize_model
from graphopt.editing.extraction import extracted
from graphopt.io.importing import import_model
from graphopt.io.lowering import lower
from graphopt.io.reading import Source
from graphopt.io.runtime import blaming_invalid
from graphopt.io.writing import size_of
from graphopt.optimization import Fuse, Options, Progress
from graphopt.padding.outputs import PaddingOption, Reading
from graphopt.passes.context import TargetOption
from graphopt.precision.choices import Precision
from graphopt.results import figures
from graphopt.results.model import Result
from graphopt.verify.inputs.feeds import FeedSource
from graphopt.verify.judging import measures
from graphopt.verify.judging.measures import Bounds
from graphopt.verify.running import worker
from graphopt.version import FORMAT_VERSION


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    parts = [given] if isinstance(given, str) else given
    return tuple(name.strip() for part in parts for name in part.split(",") if name.strip())


def optimize(
    model: onnx.ModelProto | str | os.PathLike[str],
    *,
    target: TargetOption = "all",
    fuse: Fuse = "auto",
    keep: str | Sequence[str] = (),
    arch: str | Sequence[str] = (),
    platform: str | Sequence[str] = (),
    precision: Precision | None = None,
    opset: int | None = None,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    padding: PaddingOption = "keep",
    last_token: str | Sequence[str] = (),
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
    """Optimise a model, or a folder of them. The options are the command's; see docs/commands.md.

    Raises InputError for a model or an option that is not usable, BuildError if a compiler fails,
    and VerificationError if the result differs from the original or, with `strict`, if the check
    is inconclusive.
    """
    globs = (keep,) if isinstance(keep, str) else tuple(keep)
    wanted = None if passes is None else _names(passes)
    limits = measures.limits_of(max_error, max_relative_error, min_cosine, min_top1)
    libraries = [custom_ops] if isinstance(custom_ops, str | os.PathLike) else custom_ops
    options = Options(target, fuse, globs, _names(arch), wanted, _names(skip), rtol, atol, tune)
    options = replace(
        options, limits=limits, custom_ops=tuple(Path(p).absolute() for p in libraries)
    )
    request = Request(
        options=replace(options, opset=opset, platform=_names(platform), precision=precision),
        input_shapes=input_shapes or {},
        dims=dims or {},
        dynamic=dynamic or {},
        reading=Reading(padding, (last_token,) if isinstance(last_token, str) else (*last_token,)),
        verify=verify,
        strict=strict,
        inputs=inputs,
        dump_dir=None if dump_dir is None else Path(dump_dir),
        dump_onnx=dump_onnx,
        report=None if report is None else Path(report),
        progress=progress,
    )
    if verify:
        worker.prepare()
    given = model if isinstance(model, onnx.ModelProto) else Path(model)
    if isinstance(given, Path) and given.is_dir():
        return optimize_folder(given, request)
    with blaming_invalid(given):
        return optimize_model(given, request)


def extract(
    model: onnx.ModelProto | str | os.PathLike[str],
    inputs: str | Sequence[str] = (),
    outputs: str | Sequence[str] = (),
) -> Result:
    """The part of a model between some tensors, as `graphopt extract` cuts it out."""
    starts, ends = ([names] if isinstance(names, str) else names for names in (inputs, outputs))
    with blaming_invalid(model):
        source = Source(model)
        whole = import_model(source)
        part = extracted(source, whole, starts, ends)
        lowered = lower(part)
    stats = {
        "format": FORMAT_VERSION,
        "bytes": {"before": source.size, "after": size_of(lowered)},
        "nodes": {
            "before": figures.node_count(whole.graph),
            "after": figures.node_count(part.graph),
        },
        **figures.interface(part),
    }
    return Result(lowered, stats, source)
