"""A real export: opset 11, dynamic shapes."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from huggingface_hub import hf_hub_download

import graphopt
from graphopt.io.fused import import_with_calls
from graphopt.io.reading import Source
from graphopt.io.runtime import CPU, CUDA
from tests.devices import run_on
from tests.helpers import operators, run

pytestmark = pytest.mark.hub


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(1000, 30000, (batch, length))
    mask = np.ones_like(ids)
    mask[1:, length // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


FEEDS = [tokens(1, 128), tokens(3, 37)]


@pytest.fixture(scope="module")
def original():
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


@pytest.fixture(scope="module")
def optimised(original, tmp_path_factory):
    result = graphopt.optimize(original)
    return result.stats, result.save(tmp_path_factory.mktemp("minilm") / "model.onnx")["model"]


def test_a_layer_is_nine_nodes_on_a_gpu_and_seven_on_a_cpu(optimised):
    stats, path = optimised
    onnx.checker.check_model(path, full_check=True)
    assert stats["verification"]["status"] == "passed"
    left = Counter(node.op.name for node in import_with_calls(Source(path)).graph.operators())
    assert not {"ReduceMean", "Erf", "Softmax", "Add", "Mul", "Transpose"} & set(left)
    uses = Counter()
    for kernel in stats["kernels"]:
        uses[" ".join(kernel["operators"][:3])] += kernel["uses"] * (not kernel["cpu_only"])
    on_cpu = operators(onnx.load(path))
    assert sum(count for name, count in on_cpu.items() if name.startswith("CpuM")) == 6 * 5
    assert not {"MatMul", "MultiHeadAttention"} & set(on_cpu)
    assert (uses["Add Add ReduceMean"], uses["Add Div Erf"], uses["Add Split Reshape"]) == (
        12,
        6,
        6,
    )
    assert (left["MultiHeadAttention"], left["MatMul"]) == (6, 24)
    functions = [f for k in stats["kernels"] for arch in k["cuda"].values() for f in arch.values()]
    assert functions
    assert not any(function["spill_bytes"] for function in functions)


@pytest.mark.parametrize(
    "how", ["without the library", CPU, "emulator", pytest.param(CUDA, marks=pytest.mark.gpu)]
)
def test_it_matches_the_original(how, original, optimised):
    _, path = optimised
    for feeds in [tokens(2, 9)] if how == "emulator" else FEEDS:
        if how == "without the library":
            got = run(path, feeds)
        elif how == "emulator":
            (got,) = run_on(how, path, [feeds])
        else:
            got = graphopt.load(path, [(how, {"use_tf32": "0"} if how == CUDA else {})]).run(
                None, feeds
            )
        assert abs(got[0] - run(original, feeds)[0]).max() < 1e-4


def test_the_kernels_and_not_the_function_bodies_do_the_work(optimised, tmp_path):
    stats, path = optimised
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = graphopt.load(path, [CPU], options)
    session.run(None, FEEDS[0])
    events = json.loads(Path(session.end_profiling()).read_text())
    ran = Counter(
        event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time")
    )
    called = operators(onnx.load(path))
    assert all(ran[kernel["name"]] == called[kernel["name"]] for kernel in stats["kernels"])
    assert not {"MatMul", "Softmax", "LayerNormalization", "BiasGelu", "Erf"} & set(ran)
