"""The same input and options give the same bytes, whatever the hash seed, folder or cache."""

import os
import subprocess
import sys

import onnx
import pytest

from examples import transformer_block
from tests.helpers import parse

pytestmark = pytest.mark.every_target

TWO_KERNELS = """(float[B,16] x, float[B,16] z) => (float[B,16] y, float[B,16] w) {
    a = Sigmoid(x) y = Mul(a, z) b = Abs(z) w = Neg(b) }"""


def outputs(model, folder, seed, cache, *options, **variables):
    """Every file that `optimize` writes, in a process of its own."""
    folder.mkdir(parents=True)
    onnx.save(model, folder / "in.onnx")
    variables |= {"PYTHONHASHSEED": str(seed), "GRAPHOPT_CACHE_DIR": str(cache)}
    words = ["optimize", folder / "in.onnx", "-o", "out/m.onnx", "--no-verify", *options]
    command = [sys.executable, "-m", "graphopt", *words]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True)
    files = (path for path in (folder / "out").rglob("*") if path.is_file())
    return {str(path.relative_to(folder / "out")): path.read_bytes() for path in files}


def differing(first, second):
    return sorted(name for name in first | second if first.get(name) != second.get(name))


def test_the_model_and_the_library(tmp_path):
    model, options = parse(TWO_KERNELS), ["--fuse", "always", "--arch", "sm_80"]
    cache, other_cache = tmp_path / "cache", tmp_path / "another caché"
    cold = outputs(model, tmp_path / "a", 1, cache, *options)
    assert {"m.onnx", "m.so"} < cold.keys()
    warm = outputs(model, tmp_path / "b", 2, cache, *options)
    assert differing(cold, warm) == []
    # This cache has only what another model left there, which shares a kernel with ours.
    neighbour = parse(TWO_KERNELS.replace("w = Neg(b)", "w = Identity(z)"))
    outputs(neighbour, tmp_path / "c", 3, other_cache, *options)
    partly_warm = outputs(model, tmp_path / "d é" / "deeper", 4, other_cache, *options)
    assert differing(cold, partly_warm) == []


def test_the_plan_and_the_sources_of_a_transformer_block(tmp_path):
    """Many more choices are made here. Compiling them too would only take long."""
    first, second = (
        outputs(
            transformer_block.build(),
            tmp_path / str(seed),
            seed,
            tmp_path / f"cache{seed}",
            *("--target", "cpu"),
            CXX="no-such-compiler",
        )
        for seed in (1, 2)
    )
    assert sum(name.endswith(".cc") and "support" not in name for name in first) > 2
    assert differing(first, second) == []
