"""The steps that say whether the CUDA path is right."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from xml.etree import ElementTree

import numpy as np
import onnxruntime as ort

import graphopt
from benchmarks.language_models import MODELS, tokens
from benchmarks.qualify.setting import Failure, checked_error, command_json
from graphopt.io.runtime import Session
from graphopt.timing.stopwatch import PROVIDERS
from tests.devices import kernels_missed
from tests.emulator import Gpu, emulate

_REPLAYS = 20


def main_job(setting, folder):
    """`graphopt optimize` on a float16 transformer, verified on the device, and then served there
    through `graphopt.load`. The error is against the original, relative to its norm."""

    def measure(name):
        original, optimised = setting.original(name, folder), folder / "optimised.onnx"
        feeds, provider = tokens(3, 17 if setting.small else 37), PROVIDERS[setting.device]
        np.savez(folder / "feeds.npz", **feeds)
        flags = [f"--{option}={value}" for option, value in setting.options.items()]
        stats = command_json(
            "optimize", original, "-o", optimised, "--inputs", folder / "feeds.npz", *flags
        )
        verdict = stats["verification"]
        if verdict["status"] != "passed" or (setting.on_gpu and not verdict["ran_cuda"]):
            raise Failure(f"it was not verified on the device: {verdict}")
        if missed := kernels_missed(optimised, provider):
            raise Failure(f"{provider} does not run {', '.join(sorted(missed))}")
        wanted = Session(original, provider=provider).run(feeds)
        error = checked_error(graphopt.load(optimised, [provider]).run(None, feeds), wanted)
        if not setting.on_gpu:
            ((emulated, _),) = emulate(optimised, [feeds], gpu=Gpu(90))
            error = max(error, checked_error(emulated, wanted))
        nodes = "{before} to {after}".format(**stats["nodes"])
        kernels = verdict["kernels_checked"]
        return {"nodes": nodes, "kernels": kernels, "seconds": stats["seconds"], "error": error}

    return ((name, partial(measure, name)) for name in setting.some(MODELS))


def _pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout, flush=True)
    return done


def gpu_tests(setting, folder):
    """The tests that need a GPU and no download, by file. One that is skipped counts as failed."""
    selection = ("-m", "gpu and not hub") if setting.on_gpu else ("-m", "not hub", "-k", "emulator")
    place = "tests/kernels/test_shared_buffers.py" if setting.small else "tests"
    listing = _pytest("--collect-only", *selection, place)
    if listing.returncode:
        raise Failure("pytest could not collect the tests")
    by_file = {}
    for test in setting.some(line for line in listing.stdout.splitlines() if "::" in line):
        by_file.setdefault(test.partition("::")[0], []).append(test)

    def run_share(number, tests):
        report = folder / f"{number}.xml"
        report.unlink(missing_ok=True)
        _pytest(f"--junitxml={report}", f"--basetemp={folder / str(number)}", *tests)
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        passed = {case.get("name") for case in cases if not len(case)}
        return [name for test in tests if (name := test.partition("::")[2]) not in passed]

    def measure(tests):
        workers = min(len(tests), len(os.sched_getaffinity(0)))
        with ThreadPoolExecutor(workers) as pool:
            shares = pool.map(
                run_share, range(workers), (tests[i::workers] for i in range(workers))
            )
        if failed := [name for share in shares for name in share]:
            raise Failure(f"{len(failed)} of {len(tests)} did not pass: {', '.join(failed)}")
        return {"passed": len(tests)}

    return ((file, partial(measure, tests)) for file, tests in by_file.items())


def cuda_graph(setting, folder):
    """A model is captured as a CUDA graph, and replayed on other tokens and another mask. Each
    replay is compared with a plain run. The time is that of one replay."""

    def measure(name):
        path, provider = (
            setting.optimised(setting.original(name, folder), folder),
            PROVIDERS[setting.device],
        )
        options = {"enable_cuda_graph": "1"} if setting.on_gpu else {}
        plain, captured = (
            graphopt.load(path, [provider]),
            graphopt.load(path, [(provider, options)]),
        )
        batches = [tokens(3, 24 if setting.small else 128, seed) for seed in range(4)]
        resident = partial(ort.OrtValue.ortvalue_from_numpy, device_type=setting.device)
        inputs = {key: resident(array.copy()) for key, array in batches[0].items()}
        states, binding = resident(0 * plain.run(None, batches[0])[0]), captured.io_binding()
        for key, value in inputs.items():
            binding.bind_ortvalue_input(key, value)
        binding.bind_ortvalue_output("states", states)
        errors = []
        for feeds in batches:
            for key, array in feeds.items():
                inputs[key].update_inplace(array)
            captured.run_with_iobinding(binding)
            errors.append(checked_error([states.numpy()], plain.run(None, feeds)))
        start = time.perf_counter()
        for _ in range(_REPLAYS):
            captured.run_with_iobinding(binding)
        return {"ms": (time.perf_counter() - start) / _REPLAYS * 1e3, "error": max(errors)}

    return ((name, partial(measure, name)) for name in setting.some(MODELS))
