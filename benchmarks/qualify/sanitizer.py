"""Every schedule under compute-sanitizer. Run as a module, it is the process that is watched."""

import multiprocessing
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

import graphopt
from benchmarks.qualify.setting import Failure
from graphopt.timing.stopwatch import PROVIDERS
from graphopt.timing.workload import working_device
from tests.emulator import Gpu, emulate
from tests.helpers import assert_same, draw
from tests.kernels.cases import CASES, TYPED, expected

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")


def _prepare(setting, folder, number):
    """Saves a case's model, and beside it each of its feeds with the outputs that they give."""
    name, dtype = TYPED[number]
    case, path = CASES[name], folder / f"{number}.onnx"
    model = case.model(dtype)
    graphopt.optimize(model, fuse="always", verify=False, **setting.options).save(path)
    runs = [(feeds, expected(case, feeds)) for feeds in (draw(model, **s) for s in case.sizes)]
    whole = [run for run in runs if all(array.size for array in (*run[0].values(), *run[1]))]
    path.with_suffix(".runs").write_bytes(pickle.dumps(whole))
    return path


def _runs(path):
    return pickle.loads(path.with_suffix(".runs").read_bytes())


def _watched(wrapper, setting, paths):
    command = [*wrapper, sys.executable, "-m", __name__, setting.device, *paths]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout, flush=True)
    if done.returncode:
        raise Failure(f"exit status {done.returncode}: {done.stdout}")
    return {"runs": sum(len(_runs(path)) for path in paths)}


def _emulated(setting, paths):
    for path in paths:
        emulate(path, [feeds for feeds, _ in _runs(path)], gpu=Gpu(90))
    return _watched([], setting, paths)


def _under(tool, setting, paths):
    if (program := shutil.which("compute-sanitizer")) is None:
        raise Failure("compute-sanitizer is not on the PATH")
    wrapper = [program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    return _watched(wrapper, setting, paths)


def sanitized(setting, folder):
    """The test cases of every schedule, under each of compute-sanitizer's tools."""
    numbers = [n for n, (_, dtype) in enumerate(TYPED) if dtype != "bfloat16"]  # NumPy's own types
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        paths = list(pool.map(partial(_prepare, setting, folder), setting.some(numbers)))
    if not setting.on_gpu:
        yield "the emulator", partial(_emulated, setting, paths)
        return
    with ThreadPoolExecutor(len(TOOLS)) as pool:
        futures = {tool: pool.submit(_under, tool, setting, paths) for tool in TOOLS}
        yield from ((tool, future.result) for tool, future in futures.items())


def main(device, *paths):
    """Each tensor is an allocation of its own: in onnxruntime's arena, no overrun would show."""
    provider = PROVIDERS[working_device(device)]
    for path in map(Path, paths):
        session = graphopt.load(path, [provider])
        for feeds, wanted in _runs(path):
            binding = session.io_binding()
            inputs = {k: ort.OrtValue.ortvalue_from_numpy(x, device) for k, x in feeds.items()}
            outputs = [
                ort.OrtValue.ortvalue_from_shape_and_type(y.shape, y.dtype.type, device)
                for y in wanted
            ]
            for name, value in inputs.items():
                binding.bind_ortvalue_input(name, value)
            for info, value in zip(session.get_outputs(), outputs, strict=True):
                binding.bind_ortvalue_output(info.name, value)
            session.run_with_iobinding(binding)
            assert_same([np.asarray(value.numpy()) for value in outputs], wanted)


if __name__ == "__main__":
    main(*sys.argv[1:])
