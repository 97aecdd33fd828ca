"""No pass makes onnxruntime hold more memory than it does for the original."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphopt
from tests.helpers import assert_same, operators, run
from tests.passes.test_constants import noise, with_weights

SERVE = """import sys, numpy, onnxruntime
def resident():
    return int(open("/proc/self/statm").read().split()[1]) << 12
idle = resident()
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
session.run(None, dict(numpy.load(sys.argv[2])))
print(resident() - idle)"""
FEEDS = {"ids": np.int64([3, 1]), "flag": np.array(True)}
WEIGHT_BYTES = 16 << 20


def branches(then, otherwise):
    return f"""y = If(flag) <then_branch = a () => (float[?,?] p) {{ {then} }},
        else_branch = b () => (float[?,?] q) {{ {otherwise} }}>"""


def loop(step):
    return f"""x = Gather(table, ids) trips = Constant<value = int64 {{4}}>()
        y = Loop(trips, "", x) <body = b (int64 i, bool c, float[?,?] s) => (bool go, float[?,?] t)
        {{ go = Identity(c) {step} t = Tanh(u) }}>"""


CASES = {
    "a tied table": ("x = Gather(table, ids) y = MatMul(x, twin)", {"Transpose": 1}),
    "a tied table in both branches": (
        branches(
            "e = Gather(table, ids) p = MatMul(e, twin)",
            "f = Gather(table, ids) g = Neg(f) q = MatMul(g, twin)",
        ),
        {"Transpose": 1},
    ),
    "a product in a loop": (loop("u = MatMul(s, other)"), {"Loop": 1}),
    "by a weight that is moved first": (
        "moved = Transpose(table) " + loop("u = MatMul(s, moved)"),
        {"Loop": 1},
    ),
    "a product for each of a list": (
        """x = Gather(table, ids) a = Neg(x) b = Abs(x) list = SequenceConstruct(x, a, b)
        all = SequenceMap(list) <body = b (float[?,?] s) => (float[?,?] t) { t = MatMul(s, other) }>
        y = ConcatFromSequence<axis = 0>(all)""",
        {"SequenceMap": 1},
    ),
    "a loop that only looks weights up": (
        loop("r = Gather(other, i) u = Add(s, r)"),
        {"Loop": 0},
    ),
}


def held(model, feeds):
    """With a fixed threshold, glibc gives back each large block that is freed."""
    steady = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    return int(subprocess.check_output([sys.executable, "-c", SERVE, model, feeds], env=steady))


@pytest.mark.parametrize(("body", "left"), CASES.values(), ids=list(CASES))
def test_serving_takes_no_more_memory(tmp_path, body, left):
    table = noise(2048, 2048) / 64
    weights = {"table": table, "twin": table.T.copy(), "other": table[::-1].copy()}
    text = f"(int64[N] ids, bool flag) => (float[?,?] y) {{ {body} }}"
    model = with_weights(text, **{name: w for name, w in weights.items() if name in body})
    before, after, feeds = (tmp_path / name for name in ("in.onnx", "out.onnx", "feeds.npz"))
    onnx.save(model, before)
    np.savez(feeds, **FEEDS)
    graphopt.optimize(before, target="onnx", verify=False).save(after)
    assert {name: operators(onnx.load(after))[name] for name in left} == left
    assert_same(run(after, FEEDS), run(before, FEEDS))
    assert held(after, feeds) < held(before, feeds) + WEIGHT_BYTES // 2
