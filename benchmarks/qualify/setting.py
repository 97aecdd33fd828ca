"""What a run was asked for, and what all its steps share."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import graphopt
from benchmarks.language_models import MODELS, Size, tokens

TOLERANCE = 1e-2  # of a float16 model's outputs, relative to their norm
_SMALL = Size(layers=1, heads=2, key_heads=1, hidden=192)


class Failure(Exception):
    """A check did not hold."""


@dataclass(frozen=True)
class Setting:
    device: str
    small: bool
    models: tuple = ()

    @property
    def on_gpu(self):
        return self.device == "cuda"

    @property
    def options(self):
        """For `optimize`. A rehearsal builds for the GPU that the emulator plays."""
        return {} if self.on_gpu else {"arch": "sm_90"}

    @property
    def race_seconds(self):
        return 0 if self.small else 1

    @property
    def batches(self):
        if self.small:
            return [tokens(3, 17)]
        return [tokens(1, 128), tokens(32, 512) if self.on_gpu else tokens(3, 37)]

    def some(self, cases):
        return list(cases)[: 1 if self.small else None]

    def size_of(self, name):
        return _SMALL if self.small else MODELS[name][1]

    def original(self, name, folder):
        build, _ = MODELS[name]
        onnx.save(build(self.size_of(name), "float16"), folder / f"{name}.onnx")
        return folder / f"{name}.onnx"

    def optimised(self, original, folder):
        """Unverified: the first step does that, and each other compares its own outputs."""
        result = graphopt.optimize(original, verify=False, **self.options)
        return result.save(folder / f"{Path(original).stem}.opt.onnx")["model"]


def command_json(*arguments, env=None):
    """What a graphopt command prints."""
    command = [sys.executable, "-m", "graphopt", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    if done.returncode:
        raise Failure(f"graphopt {arguments[0]} exited with {done.returncode}: {done.stderr}")
    return json.loads(done.stdout)


def checked_error(found, wanted):
    """The largest relative error among some outputs, if it is within the tolerance."""
    pairs = ((np.float32(a), np.float32(b)) for a, b in zip(found, wanted, strict=True))
    error = np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs])
    if not error <= TOLERANCE:
        raise Failure(f"the outputs differ by {error:.1e}")
    return float(error)
