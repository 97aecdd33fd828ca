"""The steps in their order. Run as a module, it is the process of one step."""

import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.qualify import checks, constants, instructions, races, sanitizer
from benchmarks.qualify.results import FAILURE, Results
from graphopt.timing.workload import working_device

_LONGEST_COMPLAINT = 400


@dataclass(frozen=True)
class Step:
    rows: Callable  # of the setting and a scratch folder: yields (a name, what measures that row)
    weight: int  # about its seconds with an H100 and 16 cores


STEPS = {
    "optimize": Step(checks.main_job, 50),
    "tests": Step(checks.gpu_tests, 100),
    "cuda-graph": Step(checks.cuda_graph, 25),
    "sanitizer": Step(sanitizer.sanitized, 60),
    "kernels": Step(races.kernels, 90),
    "models": Step(races.models, 30),
    "convolutions": Step(races.convolutions, 50),
    "decoding": Step(races.decoding, 50),
    "lengths": Step(races.varying_lengths, 50),
    "constants": Step(constants.sweep, 100),
    "instructions": Step(instructions.products, 40),
}


def main(step, folder):
    results = Results(folder)
    working_device(results.setting.device)  # which also finds CUDA's libraries
    with tempfile.TemporaryDirectory() as scratch:
        for name, measure in STEPS[step].rows(results.setting, Path(scratch)):
            if results.has_passed(step, name):
                continue
            try:
                row = measure()
            except Exception as error:
                traceback.print_exc()
                row = {FAILURE: f"{type(error).__name__}: {error}"[:_LONGEST_COMPLAINT]}
            results.add(step, name, row)


if __name__ == "__main__":
    main(*sys.argv[1:])
