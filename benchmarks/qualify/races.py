"""The steps that time kernels and whole models. Each checks the outputs that it times."""

import itertools
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import graphopt
from benchmarks import kernels as kernel_race
from benchmarks.image_models import NETWORKS, images
from benchmarks.language_models import LONGEST, MODELS, decoder, step
from benchmarks.qualify.setting import Failure, checked_error, command_json
from benchmarks.subgraphs import SUBGRAPHS
from graphopt.serving.libraries import find_library
from graphopt.timing.stopwatch import PROVIDERS, Setup, Stopwatch, race

_TYPES = ("float32", "float16")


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


def _raced(setting, optimise, original, feeds):
    optimised = optimise(original)
    sides = ((original, None), (optimised, find_library(optimised, [])))
    rivals = [Stopwatch(*side, feeds, Setup(setting.device)) for side in sides]
    stock, fused = np.median(race(rivals, setting.race_seconds), 1) * 1e3
    error = checked_error(rivals[1].outputs(), rivals[0].outputs())
    return {"onnxruntime": stock, "graphopt": fused, "speed-up": stock / fused, "error": error}


def _saved(model, path):
    onnx.save(model, path)
    return path


def _optimised_side_by_side(setting, originals, folder):
    """A function from each original to its result."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = {path: pool.submit(setting.optimised, path, folder) for path in originals}
    return lambda original: results[original].result()


def convolutions(setting, folder):
    """Convolutional networks beside stock onnxruntime, on batches of 1 and 64. Times are medians,
    in milliseconds."""
    shape = {"stages": 0, "size": 32} if setting.small else {"size": 224}
    originals = {
        (name, dtype): _saved(NETWORKS[name](dtype, **shape), folder / f"{name}-{dtype}.onnx")
        for name, dtype in setting.some(itertools.product(NETWORKS, _TYPES))
    }
    optimise = _optimised_side_by_side(setting, originals.values(), folder)
    for (name, dtype), original in originals.items():
        for batch in setting.some([1, 64 if setting.on_gpu else 2]):
            feeds = images(batch, dtype, shape["size"])
            yield f"{name} {dtype}, {batch}", partial(_raced, setting, optimise, original, feeds)


def _generated(session, device, prompt, new_tokens):
    """The last states, and the seconds for each new token. Caches stay on the device."""
    feeds = {key: ort.OrtValue.ortvalue_from_numpy(array, device) for key, array in prompt.items()}
    outputs, mask, seconds = [each.name for each in session.get_outputs()], prompt["mask"], []
    for token in range(new_tokens + 1):
        start, binding = time.perf_counter(), session.io_binding()
        for name, value in feeds.items():
            binding.bind_ortvalue_input(name, value)
        for name in outputs:
            binding.bind_output(name, device)
        session.run_with_iobinding(binding)
        states, *caches = binding.get_outputs()
        seconds.append(time.perf_counter() - start)
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
        tokens = {"ids": np.full((len(mask), 1), token), "mask": mask}
        feeds = {key: ort.OrtValue.ortvalue_from_numpy(x, device) for key, x in tokens.items()}
        feeds |= {f"past.{number}": value for number, value in enumerate(caches)}
    return states.numpy(), np.median(seconds[1:])


def decoding(setting, folder):
    """A decoder with grouped heads reads a prompt, and then writes a token at a time, each with the
    cache of the step before. Times are medians, in milliseconds."""
    size = setting.size_of("decoder")
    originals = {
        dtype: _saved(decoder(size, dtype, cached=True), folder / f"{dtype}.onnx")
        for dtype in setting.some(_TYPES)
    }
    optimise = _optimised_side_by_side(setting, originals.values(), folder)

    def measure(original, prompt):
        paths, new_tokens = (original, optimise(original)), 3 if setting.small else 64
        (wanted, stock), (found, fused) = (
            _generated(session, setting.device, prompt, new_tokens)
            for session in (graphopt.load(path, [PROVIDERS[setting.device]]) for path in paths)
        )
        times = {"onnxruntime": stock * 1e3, "graphopt": fused * 1e3, "speed-up": stock / fused}
        return times | {"error": checked_error([found], [wanted])}

    prompts = [(1, 128), (1, 2048), (32, 512)] if setting.on_gpu and not setting.small else [(2, 9)]
    for (dtype, original), (batch, length) in itertools.product(originals.items(), prompts):
        prompt, label = step(size, dtype, batch, 0, length), f"{dtype} {batch}x{length}"
        yield f"{label}, the prompt", partial(_raced, setting, optimise, original, prompt)
        yield f"{label}, each token", partial(measure, original, prompt)


def models(setting, folder):
    """Whole models beside stock onnxruntime, with their tensors on the device. Times are medians,
    in milliseconds."""

    measure = partial(_raced, setting, cache(partial(setting.optimised, folder=folder)))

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
