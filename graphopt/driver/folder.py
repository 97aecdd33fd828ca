"""`optimize` on a folder: every model in it, and one library for them all."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphopt.driver.job import Job, Request
from graphopt.errors import InputError, VerificationError
from graphopt.io.reading import Source
from graphopt.io.runtime import blaming_invalid
from graphopt.ledger import originals_of
from graphopt.optimization import compile_together
from graphopt.padding.outputs import Reading
from graphopt.results import figures
from graphopt.results.folder import FolderResult, files_in
from graphopt.results.model import Result
from graphopt.verify.judging.rounding import Finding, worst

_DEFINING = ("format", "graphopt", "target", "platforms", "warnings")  # the same for every model


def optimize_folder(folder: Path, request: Request) -> FolderResult:
    started, files = time.perf_counter(), files_in(folder)
    names = [name for name in files if name.suffix == ".onnx"]
    if not names:
        raise InputError(f"{folder} has no .onnx file")
    jobs: dict[Path, Job] = {}
    for name, own in _requests(folder, names, request).items():
        with _naming(folder, name):
            jobs[name] = Job(folder / name, own)
            jobs[name].plan()
    runs = [job.run for job in jobs.values()]
    with ExitStack() as stack:
        for job in jobs.values():
            stack.enter_context(job.explaining_failure())
        build = compile_together(runs, request.progress, request.verify)
    results = {}
    for name, job in jobs.items():
        with _naming(folder, name):
            results[name] = job.finish()
    weights = {path for run in runs for path in run.source.data_files}
    others = [name for name in files if name not in results and folder / name not in weights]
    sources = figures.annotated_sources([run.optimised.graph for run in runs], build)
    stats = _stats(results) | {"seconds": round(time.perf_counter() - started, 3)}
    # A file says nothing of the weights that lie outside it.
    whole = (name for name, job in jobs.items() if not job.run.source.data_files)
    originals = originals_of(folder, whole)
    return FolderResult(folder, results, others, stats, build.libraries, sources, originals)


@contextmanager
def _naming(folder: Path, name: Path) -> Iterator[None]:
    """An error says which model it is about."""
    try:
        with blaming_invalid(folder / name):
            yield
    except VerificationError as error:
        stats = {**error.stats, "model": name.as_posix()}
        detail = f"{folder / name}: {stats['verification']['detail']}"
        raise VerificationError(detail, stats, error.reproducer) from None
    except InputError as error:
        if str(folder / name) in str(error):
            raise
        raise InputError(f"{folder / name}: {error}") from None


def _requests(folder: Path, names: Sequence[Path], request: Request) -> dict[Path, Request]:
    """An option that names an input, a dim or an output goes to the models that have one."""
    feeds, requests = _feeds(names, request), {}
    for name in names:
        with _naming(folder, name):
            requests[name] = replace(_narrowed(request, folder, name), inputs=feeds[name])
    asked = _names_in(request)
    if unknown := asked.difference(*map(_names_in, requests.values())):
        kind, label = min(unknown)
        raise InputError(f"no model in {folder} has the {kind} {label!r}")
    return requests


def _names_in(request: Request) -> set[tuple[str, str]]:
    return {
        *(("input", name) for name in (*request.input_shapes, *request.dynamic)),
        *(("dim", name) for name in request.dims),
        *(("output", name) for name in request.reading.last_token),
        *(("output", limit.output) for limit in request.options.limits),
    }


def _narrowed(request: Request, folder: Path, name: Path) -> Request:
    graph, stem, report = Source(folder / name).proto.graph, name.with_suffix(""), request.report
    inputs, outputs = ({"", *(info.name for info in ends)} for ends in (graph.input, graph.output))
    dims = {dim.dim_param for info in graph.input for dim in info.type.tensor_type.shape.dim}
    limits = tuple(limit for limit in request.options.limits if limit.output in outputs)
    last = tuple(name for name in request.reading.last_token if name in outputs)
    return replace(
        request,
        options=replace(request.options, limits=limits),
        input_shapes={key: own for key, own in request.input_shapes.items() if key in inputs},
        dynamic={key: own for key, own in request.dynamic.items() if key in inputs},
        dims={key: size for key, size in request.dims.items() if key in dims},
        reading=Reading(request.reading.padding, last, is_optional=True),
        dump_dir=request.dump_dir and request.dump_dir / stem,
        report=report and report.with_stem(".".join((report.stem, *stem.parts))),
        progress=lambda stage, fraction: request.progress(f"{stage} {name}", fraction),
    )


def _feeds(names: Sequence[Path], request: Request) -> dict[Path, list[Path]]:
    """Those of `a/b.onnx` are `a/b.npz`, or the folder `a/b`, within each folder that is given."""
    given = request.inputs or ()
    found: dict[Path, list[Path]] = {name: [] for name in names}
    for source in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(source, str | Path):
            raise InputError("the inputs of a folder of models are given as a folder")
        places = {Path(source, n.with_suffix(s)): n for n in names for s in (".npz", "")}
        if not (present := list(filter(Path.exists, places))):
            example = next(iter(places))
            raise InputError(f"{source} has inputs for none of the models, such as {example}")
        for path in present:
            found[places[path]].append(path)
    return found


def _stats(results: Mapping[Path, Result]) -> dict[str, Any]:
    models = {name.as_posix(): result.stats for name, result in results.items()}
    every, checks = list(models.values()), {name: s["verification"] for name, s in models.items()}
    kernels: dict[str, dict[str, Any]] = {}
    for kernel in (kernel for stats in every for kernel in stats["kernels"]):
        earlier = kernels.get(kernel["name"], {"uses": 0})
        kernels[kernel["name"]] = kernel | {"uses": earlier["uses"] + kernel["uses"]}
    status, detail, _ = worst(
        Finding(check["status"], check["detail"] and f"{name}: {check['detail']}")
        for name, check in checks.items()
    )
    errors = [check["max_error"] for check in checks.values() if check["max_error"] is not None]

    def totals(figure: str) -> dict[str, int]:
        return {key: sum(stats[figure][key] for stats in every) for key in every[0][figure]}

    return {
        **{key: every[0][key] for key in _DEFINING},
        "bytes": totals("bytes"),
        "nodes": totals("nodes"),
        "fusions": sum(stats["fusions"] for stats in every),
        "domain": next(filter(None, (stats["domain"] for stats in every)), None),
        "kernels": list(kernels.values()),
        "cuda_architectures": every[0]["cuda_architectures"],
        "verification": {
            "status": status,
            "detail": detail,
            "max_error": max(errors, default=None),
            "kernels_checked": sum(check["kernels_checked"] for check in checks.values()),
            "ran_cuda": any(check["ran_cuda"] for check in checks.values()),
            "outputs": [],
        },
        "models": models,
    }
