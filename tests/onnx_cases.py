"""onnx's own operator test cases, optimised. `python -m tests.onnx_cases` runs all of them."""

import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import graphopt
from graphopt.io.runtime import RuntimeFailure, Session

MODES = ("as they are", "fused", "with constant inputs")


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases()}


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _matches(got, want, case):
    if isinstance(want, list):
        return len(got) == len(want) and all(
            _matches(a, b, case) for a, b in zip(got, want, strict=True)
        )
    if want is None or got is None:
        return got is want
    if got.shape != want.shape or (got.dtype != want.dtype and want.dtype.kind not in "OU"):
        return False
    if want.dtype.kind not in "fV":
        return np.array_equal(got, want)
    rtol = max(case.rtol, {"bfloat16": 2**-6, "float16": 2**-9}.get(want.dtype.name, 0))
    return np.allclose(
        got.astype(float), want.astype(float), rtol, max(case.atol, 1e-6), equal_nan=True
    )


def check(name, mode):
    """Whether it passed or failed. It is skipped if onnxruntime itself does not pass it."""
    case, model = cases()[name], onnx.ModelProto()
    model.CopyFrom(case.model)
    given, expected = ([_array(value) for value in side] for side in case.data_sets[0])
    feeds = {info.name: value for info, value in zip(model.graph.input, given, strict=True)}
    if mode == "with constant inputs":
        tensors = {key: value for key, value in feeds.items() if isinstance(value, np.ndarray)}
        kept = [
            i
            for i in model.graph.input
            if i.name not in tensors or i.type.HasField("optional_type")
        ]
        feeds = {info.name: feeds[info.name] for info in kept}
        model.graph.initializer.extend(
            numpy_helper.from_array(v, k) for k, v in tensors.items() if k not in feeds
        )
        model.graph.ClearField("input")
        model.graph.input.extend(kept)
        model.ir_version = max(model.ir_version, 4)
    try:
        if not _matches(Session(model.SerializeToString()).run(feeds), expected, case):
            return "skipped"
    except RuntimeFailure:
        return "skipped"
    result = graphopt.optimize(
        model, target="cpu", fuse="always" if mode == "fused" else "auto", verify=False
    )
    got = Session(result.model.SerializeToString(), result.library).run(feeds)
    return "passed" if _matches(got, expected, case) else "failed"


def _reported(job):
    try:
        outcome = check(*job)
    except Exception as error:
        outcome = f"failed: {error!r:.300}"
    if outcome.startswith("failed"):
        print(*job, outcome, flush=True)
    return job[1], outcome.partition(":")[0]


if __name__ == "__main__":
    jobs = [(name, mode) for mode in sys.argv[1:] or MODES for name in cases()]
    with ProcessPoolExecutor() as pool:
        counts = Counter(pool.map(_reported, jobs, chunksize=8))
    for (mode, outcome), count in sorted(counts.items()):
        print(f"{mode}: {count} {outcome}")
    sys.exit(any(outcome == "failed" for _, outcome in counts))
