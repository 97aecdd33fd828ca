"""The steps that time kernels and whole models. Each checks the outputs that it times."""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks import kernels as kernel_race
from benchmarks.language_models import LONGEST, MODELS
from benchmarks.qualify.setting import Failure, checked_error, command_json
from benchmarks.subgraphs import SUBGRAPHS
from graphopt.serving import find_library
from graphopt.timing.stopwatch import Setup, Stopwatch, race


def sizes_for(setting, name):
    subgraph = SUBGRAPHS[name]
    return subgraph.sizes | {"N": 2} if setting.small else subgraph.sizes_on(setting.device)


def kernels(setting, folder):
    """Memory-bound subgraphs beside a copy of the same bytes and stock onnxruntime. Times are the
    least, in microseconds."""
    cases = setting.some(itertools.product(kernel_race.TOLERANCE, SUBGRAPHS))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        build = partial(kernel_race.built, device=setting.device)
        builds = {case: pool.submit(build, SUBGRAPHS[case[1]], case[0]) for case in cases}

    def measure(dtype, name):
        copy, stock, fused = kernel_race.measure(
            SUBGRAPHS[name],
            sizes_for(setting, name),
            dtype,
            setting.device,
            [builds[dtype, name].result()],
        )
        figures = {"copy": copy, "onnxruntime": stock, "graphopt": fused}
        return figures | {"over the copy": fused / copy, "speed-up": stock / fused}

    return ((f"{name}, {dtype}", partial(measure, dtype, name)) for dtype, name in cases)


def models(setting, folder):
    """Whole models beside stock onnxruntime, with their tensors on the device. Times are medians,
    in milliseconds."""

    optimise = cache(partial(setting.optimised, folder=folder))

    def measure(original, feeds):
        optimised = optimise(original)
        sides = ((original, None), (optimised, find_library(optimised, [])))
        rivals = [Stopwatch(*side, feeds, Setup(setting.device)) for side in sides]
        stock, fused = np.median(race(rivals, setting.race_seconds), 1) * 1e3
        error = checked_error(rivals[1].outputs(), rivals[0].outputs())
        return {"onnxruntime": stock, "graphopt": fused, "speed-up": stock / fused, "error": error}

    def measure_given(original, file):
        if not file.exists():
            raise Failure(f"no .npz file of inputs lies beside {original.name}")
        return measure(original, dict(np.load(file)))

    for name in setting.some(MODELS):
        original = setting.original(name, folder)
        for feeds in setting.batches:
            yield "{} {}x{}".format(name, *feeds["ids"].shape), partial(measure, original, feeds)
    for path in map(Path, setting.models):
        for file in sorted(path.parent.glob("*.npz")) or [path.with_suffix(".npz")]:
            yield f"{path.parent.name}/{path.name}, {file.name}", partial(measure_given, path, file)


def varying_lengths(setting, folder):
    """`graphopt bench --vary`: another batch and length in each call. Times are milliseconds; the
    first call at a shape is the slowest of those after the session's very first."""
    longest = LONGEST if setting.on_gpu and not setting.small else 24

    def measure(path, environment):
        flags = (
            "--vary",
            "batch=1:8",
            "--vary",
            f"length=8:{longest}",
            "--provider",
            setting.device,
        )
        figures = command_json(
            "bench", path, *flags, "--seconds", setting.race_seconds, env=os.environ | environment
        )
        (times,) = figures["models"]
        seconds = {
            "median": times["seconds"]["median"],
            "99th percentile": times["tail"]["p99"],
            "first call at a shape": max(times["first_calls"][1:]),
        }
        return {title: 1e3 * figure for title, figure in seconds.items()}

    for name in setting.some(MODELS):
        original = setting.original(name, folder)
        optimised = setting.optimised(original, folder)
        sides = {
            "graphopt": (optimised, {}),
            "onnxruntime": (original, {}),
            "graphopt with cuDNN": (optimised, {"ORT_ENABLE_CUDNN_FLASH_ATTENTION": "1"}),
        }
        for side in setting.some(sides):
            yield f"{name}, {side}", partial(measure, *sides[side])
