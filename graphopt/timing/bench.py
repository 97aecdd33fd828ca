"""`graphopt bench`: one model or two, on the same inputs."""

from __future__ import annotations

import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from graphopt.errors import InputError
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.runtime import RuntimeFailure
from graphopt.io.shapes import with_fixed_shapes
from graphopt.serving import find_library
from graphopt.timing.stopwatch import Setup, Spread, Stopwatch, race
from graphopt.timing.workload import working_device, workloads
from graphopt.verify import feeds as inputs
from graphopt.verify.feeds import Feeds
from graphopt.version import FORMAT_VERSION

_PROFILED_RUNS = 5


def bench(
    paths: Sequence[Path],
    *,
    device: str | None,
    threads: int,
    cuda_graph: bool,
    library: bool,
    by_operator: bool,
    seconds: float,
    feeds_file: Path | None,
    input_shapes: Mapping[str, Sequence[int]],
    dims: Mapping[str, int],
) -> dict[str, Any]:
    setup = Setup(working_device(device), threads, cuda_graph)
    if cuda_graph and setup.device != "cuda":
        raise InputError("--cuda-graph needs the CUDA provider")
    model = with_fixed_shapes(import_model(Source(paths[0])), input_shapes, dims)
    given = None if feeds_file is None else inputs.checked(model, feeds_file)
    warnings: list[str] = []
    libraries = [find_library(path, warnings) if library else None for path in paths]
    feeds, rivals = _started(paths, libraries, workloads(model, given), setup)
    samples = race(rivals, seconds)
    del rivals  # the profiled sessions need the memory
    described = [
        {
            "path": str(path),
            "library": used is not None,
            "seconds": asdict(Spread.of(times)),
            "operators": _by_operator(path, used, feeds, setup) if by_operator else None,
        }
        for path, used, times in zip(paths, libraries, samples, strict=True)
    ]
    ratios = [a / b for a, b in zip(samples[0], samples[-1], strict=True)]
    return {
        "format": FORMAT_VERSION,
        **asdict(setup),
        "inputs": {name: list(array.shape) for name, array in feeds.items()},
        "made_up_inputs": given is None,
        "rounds": len(ratios),
        "models": described,
        "speed_up": asdict(Spread.of(ratios)) if len(paths) > 1 else None,
        "warnings": warnings,
    }


def _started(
    paths: Sequence[Path],
    libraries: Sequence[Path | None],
    candidates: Iterator[Feeds],
    setup: Setup,
) -> tuple[Feeds, list[Stopwatch]]:
    """The first feeds on which the first model runs, and all the models on them."""
    complaint = f"graphopt cannot make up inputs for {paths[0]}"
    for feeds in candidates:
        rivals: list[Stopwatch] = []
        try:
            for path, library in zip(paths, libraries, strict=True):
                rivals.append(Stopwatch(path, library, feeds, setup))
        except RuntimeFailure as failure:
            complaint = f"{paths[len(rivals)]} does not run: {failure}"
            if rivals:
                raise InputError(complaint) from None
        else:
            return feeds, rivals
    raise InputError(f"{complaint}; --inputs, --input-shape and --dim set what it is given")


def _by_operator(
    path: Path, library: Path | None, feeds: Feeds, setup: Setup
) -> list[dict[str, Any]]:
    """From onnxruntime's profiler, which adds a microsecond or more to each node."""
    with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
        plain = replace(setup, cuda_graph=False)  # a replayed graph has no nodes to time
        stopwatch = Stopwatch(path, library, feeds, plain, Path(folder) / "profile")
        stopwatch.seconds(_PROFILED_RUNS)
        events = json.loads(Path(stopwatch.session.end_profiling()).read_bytes())
    start = sorted(event["ts"] for event in events if event["name"] == "model_run")[-_PROFILED_RUNS]
    # A node's own time on a GPU is only that of its launch; its kernels are events of their own.
    timed = [e for e in events if e["ts"] >= start and e.get("args", {}).get("op_name")]
    nodes = [event for event in timed if event["cat"] == "Node"]
    kernels = [event for event in timed if event["cat"] == "Kernel"]

    def operator(event: Mapping[str, Any]) -> str:
        return re.sub(r"_[0-9a-f]{16}$", "", event["args"]["op_name"])

    calls, microseconds = Counter(map(operator, nodes)), Counter[str]()
    for event in kernels or nodes:
        microseconds[operator(event)] += event["dur"]
    return [
        {
            "operator": name,
            "calls": calls[name] // _PROFILED_RUNS,
            "seconds": microseconds[name] / _PROFILED_RUNS / 1e6,
        }
        for name in sorted(calls, key=lambda name: -microseconds[name])
    ]
