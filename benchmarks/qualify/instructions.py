"""The step that checks and times each instruction set that this CPU has."""

import itertools
import os
from functools import cache, partial
from unittest import mock

import numpy as np

import graphopt
from benchmarks.products import model_of
from benchmarks.qualify.setting import Failure
from graphopt.ir.dtypes import FLOAT32
from graphopt.timing.stopwatch import Setup, Stopwatch, race
from tests.fuzz.batches import runnable_targets

# The most that a product of random numbers may err by, relative to its norm.
MOST_ERROR = {"float32": 5e-6, "bf16": 3e-3, "int8": 1.5e-2, "int4": 0.1}


def products(setting, _):
    """A product by each instruction set of this CPU, in each precision. The error is against
    float64, the rate in 10^9 multiply-adds a second, and the speed-up over stock's float32."""
    depth, width = (128, 64) if setting.small else (768, 3072)
    model = model_of(depth, width, 1, FLOAT32)
    weight = np.frombuffer(model.graph.initializer[0].raw_data, np.float32).reshape(depth, width)

    @cache
    def optimised(precision):
        chosen = None if precision == "float32" else precision
        return graphopt.optimize(model, target="cpu", precision=chosen, verify=False)

    def measure(target, precision, rows):
        x = np.random.default_rng(rows).standard_normal((rows, depth), np.float32)
        sides = ((model, None), (optimised(precision).model, optimised(precision).library))
        with mock.patch.dict(os.environ, GRAPHOPT_MAX_ISA=target.name):
            rivals = [Stopwatch(m.SerializeToString(), lib, {"x": x}, Setup()) for m, lib in sides]
        stock, ours = map(min, race(rivals, setting.race_seconds / 4))
        exact = x.astype(np.float64) @ weight
        error = float(np.linalg.norm(rivals[1].outputs()[0] - exact) / np.linalg.norm(exact))
        if not error <= MOST_ERROR[precision]:
            raise Failure(f"it errs by {error:.1e}")
        return {"error": error, "rate": weight.size * rows / ours / 1e9, "speed-up": stock / ours}

    targets = [target for target in runnable_targets() if target.lineage[-1].name != "baseline"]
    cases = itertools.product(targets, setting.some(MOST_ERROR), setting.some((512, 64, 1)))
    return ((f"{t.name}, {p}, {rows} rows", partial(measure, t, p, rows)) for t, p, rows in cases)
