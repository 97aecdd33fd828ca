"""On the CPU, a padding mask takes memory in step with the length."""

import subprocess
import sys

import pytest

import graphopt
from tests.padding.models import Transformer

LENGTH = 4096
SERVE = f"""
import resource, sys, graphopt
from tests.padding.models import PATTERNS, feed
session = graphopt.load(sys.argv[1], ["CPUExecutionProvider"])
session.run(None, feed(8, PATTERNS[:1]))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
session.run(None, feed({LENGTH}, PATTERNS[:1]))
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
"""


@pytest.mark.parametrize("kept", ["repeated", "causal"])
def test_no_mask_of_queries_by_keys_is_in_memory(kept, tmp_path):
    model = Transformer("all", kept).model
    graphopt.optimize(model, target="cpu", strict=True).save(tmp_path / "m.onnx")
    command = [sys.executable, "-c", SERVE, tmp_path / "m.onnx"]
    grown = int(subprocess.run(command, check=True, capture_output=True).stdout)
    assert grown < LENGTH**2  # which is one byte for each score
