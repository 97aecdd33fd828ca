"""`graphopt bench`: one model or two, on the same inputs."""

from __future__ import annotations

import json
import os
import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from graphopt.errors import InputError
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.runtime import RuntimeFailure
from graphopt.io.shapes import with_fixed_shapes
from graphopt.serving.libraries import find_library
from graphopt.timing.stopwatch import Setup, Spread, Stopwatch, race, rounds
from graphopt.timing.workload import varied_sizes, working_device, workloads
from graphopt.verify.inputs import feeds as inputs
from graphopt.verify.inputs.feeds import Feeds
from graphopt.version import FORMAT_VERSION

_PROFILED_RUNS = 5
_TAIL_SHARE = 1 / 3  # of the time, when there is one shape
_LEAST_REPEATS = 7


def bench(
    paths: Sequence[Path],
    *,
    device: str | None = None,
    threads: int = 0,
    cuda_graph: bool = False,
    library: bool = True,
    by_operator: bool = False,
    seconds: float = 3,
    feeds_files: Sequence[Path] = (),
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    vary: Mapping[str, tuple[int, int]] | None = None,
) -> dict[str, Any]:
    setup = Setup(working_device(device), threads, cuda_graph)
    if cuda_graph and setup.device != "cuda":
        raise InputError("--cuda-graph needs the CUDA provider")
    if cuda_graph and (vary or len(feeds_files) > 1):
        raise InputError("a CUDA graph replays one set of inputs, so they cannot vary")
    if vary and feeds_files:
        raise InputError("--vary is for made-up inputs; to vary real ones, repeat --inputs")
    if both := set(vary or ()).intersection(dims or ()):
        raise InputError(f"{min(both)!r} is given to both --dim and --vary")
    model = with_fixed_shapes(import_model(Source(paths[0])), input_shapes or {}, dims or {})
    given = [inputs.checked(model, file) for file in feeds_files]
    sized = (with_fixed_shapes(model, {}, sizes) for sizes in varied_sizes(vary or {}))
    guesses = zip(*(workloads(each, None) for each in sized), strict=False)
    warnings: list[str] = []
    libraries = [find_library(path, warnings) if library else None for path in paths]
    cycle, rivals = _started(paths, libraries, [given] if given else guesses, setup)
    calls = _single_calls(paths, rivals, cycle, seconds * (1 if cycle[1:] else _TAIL_SHARE))
    repeats = [times[len(cycle) :] for times in calls]
    samples = repeats if cycle[1:] else race(rivals, seconds * (1 - _TAIL_SHARE))
    described = [
        {
            "path": str(paths[i]),
            "library": libraries[i] is not None,
            "seconds": asdict(Spread.of(samples[i])),
            "first_calls": [rival.first_call_seconds, *calls[i][1 : len(cycle)]],
            "tail": _tail(repeats[i]),
            "operators": None,
            "operator_clock": None,
        }
        for i, rival in enumerate(rivals)
    ]
    del rivals  # the profiled sessions need the memory
    for figures, path, used in zip(described, paths, libraries, strict=True) if by_operator else ():
        figures |= operator_times(_profile(path, used, cycle[0], setup), setup.device)
    ratios = [a / b for a, b in zip(samples[0], samples[-1], strict=True)]
    return {
        "format": FORMAT_VERSION,
        **asdict(setup),
        "inputs": _shapes(cycle[0]),
        "shapes": [_shapes(feeds) for feeds in cycle],
        "made_up_inputs": not given,
        "rounds": len(ratios),
        "models": described,
        "speed_up": asdict(Spread.of(ratios)) if len(paths) > 1 else None,
        "warnings": warnings,
    }


def _shapes(feeds: Feeds) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in feeds.items()}


def _tail(times: Sequence[float]) -> dict[str, float]:
    percentiles = statistics.quantiles(times, n=100, method="inclusive")
    return {"calls": len(times), "p99": min(percentiles[-1], max(times)), "most": max(times)}


def _started(
    paths: Sequence[Path],
    libraries: Sequence[Path | None],
    candidates: Iterable[Sequence[Feeds]],
    setup: Setup,
) -> tuple[Sequence[Feeds], list[Stopwatch]]:
    """The first cycle of feeds on whose start the first model runs, and all the models on that."""
    complaint = f"graphopt cannot make up inputs for {paths[0]}"
    for cycle in candidates:
        rivals: list[Stopwatch] = []
        try:
            for path, library in zip(paths, libraries, strict=True):
                rivals.append(Stopwatch(path, library, cycle[0], setup))
        except RuntimeFailure as failure:
            complaint = f"{paths[len(rivals)]} does not run: {failure}"
            if rivals:
                raise InputError(complaint) from None
        else:
            return cycle, rivals
    raise InputError(f"{complaint}; --inputs, --input-shape and --dim set what it is given")


def _single_calls(
    paths: Sequence[Path], rivals: Sequence[Stopwatch], cycle: Sequence[Feeds], seconds: float
) -> list[list[float]]:
    """Each rival's seconds for calls that wait for the device, going round the feeds."""
    samples: list[list[float]] = [[] for _ in rivals]
    least = len(cycle) + max(len(cycle), _LEAST_REPEATS)
    for number, order in enumerate(rounds(len(rivals), seconds, least)):
        feeds = cycle[number % len(cycle)]
        for index in order:
            try:
                if cycle[1:]:
                    rivals[index].bind(feeds)
                samples[index].append(rivals[index].seconds(1))
            except Exception as error:
                cause = RuntimeFailure(error)
                raise InputError(f"{paths[index]} fails on {_shapes(feeds)}: {cause}") from None
    return samples


def _profile(path: Path, library: Path | None, feeds: Feeds, setup: Setup) -> Any:
    """From onnxruntime's profiler, which adds a microsecond or more to each node."""
    with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
        plain = replace(setup, cuda_graph=False)  # a replayed graph has no nodes to time
        stopwatch = Stopwatch(path, library, feeds, plain, Path(folder) / "profile")
        stopwatch.seconds(_PROFILED_RUNS)
        return json.loads(Path(stopwatch.session.end_profiling()).read_bytes())


def operator_times(events: Sequence[Mapping[str, Any]], device: str) -> dict[str, Any]:
    """The time of each operator in a profile's last runs, and what that is the time of."""
    start = sorted(event["ts"] for event in events if event["name"] == "model_run")[-_PROFILED_RUNS]
    timed = [e for e in events if e["ts"] >= start and e.get("args", {}).get("op_name")]
    nodes = [event for event in timed if event["cat"] == "Node"]
    kernels = [event for event in timed if event["cat"] == "Kernel"]
    # On a GPU a node ends once it is launched. Only a build with CUPTI lists the kernels too.
    clock = "device"
    if device == "cuda" and not kernels:
        clock = "launch and device" if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1" else "launch"

    def operator(event: Mapping[str, Any]) -> str:
        return re.sub(r"_[0-9a-f]{16}$", "", event["args"]["op_name"])

    calls, microseconds = Counter(map(operator, nodes)), Counter[str]()
    for event in kernels or nodes:
        microseconds[operator(event)] += event["dur"]
    operators = [
        {
            "operator": name,
            "calls": calls[name] // _PROFILED_RUNS,
            "seconds": microseconds[name] / _PROFILED_RUNS / 1e6,
        }
        for name in sorted(calls, key=lambda name: -microseconds[name])
    ]
    return {"operators": operators, "operator_clock": clock}
