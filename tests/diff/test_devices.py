"""What importing a model hides: the kernels of one device, and how its weights are stored."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphopt
from tests.diff.models import changes
from tests.explain.conftest import cli, save
from tests.helpers import parse

__all__ = ["cli", "save"]

FUNCTIONS = {
    "AbsExp": "t = Abs(p) q = Exp(t)",
    "GpuInner": "t = graphopt.k.AbsExp(p) q = Neg(t)",
    "CpuBoth": "t = graphopt.k.GpuInner(p) q = Sin(t)",
    "CpuAlone": "s = graphopt.k.AbsExp(p) t = Neg(s) q = Sin(t)",
}
LAYERS = {
    "both": "{y} = graphopt.k.CpuBoth({x})",
    "cpu": "{y} = graphopt.k.CpuAlone({x})",
    "gpu": "{y}g = graphopt.k.GpuInner({x}) {y} = Sin({y}g)",
    "neither": "{y}f = graphopt.k.AbsExp({x}) {y}g = Neg({y}f) {y} = Sin({y}g)",
}
CPU_LOST, GPU_LOST = "CPU kernel lost: Abs Exp Neg Sin", "GPU kernel lost: Abs Exp Neg"


def layered(last):
    """Two layers call the same functions, the last of them in a branch."""
    header = '<domain: "graphopt.k", opset_import: ["": 18, "graphopt.k": 1]>'
    functions = (f"{header} {name} (p) => (q) {{ {body} }}" for name, body in FUNCTIONS.items())
    return parse(
        f"""(float[N] x, bool c) => (float[N] y) {{ {LAYERS["both"].format(x="x", y="h")}
        y = If(c) <then_branch = a () => (float[N] r) {{ {LAYERS[last].format(x="h", y="r")} }},
                   else_branch = b () => (float[N] s) {{ s = Cos(h) }}> }} {" ".join(functions)}""",
        domains=', "graphopt.k": 1',
    )


def product(*weights):
    steps = " ".join(f"v{i + 1} = MatMul(v{i}, w{i})" for i in range(len(weights)))
    model = parse(f"(float[N,64] v0) => (float[N,64] v{len(weights)}) {{ {steps} }}")
    for i, weight in enumerate(weights):
        model.graph.initializer.append(numpy_helper.from_array(weight, f"w{i}"))
    return model


WHOLE_NUMBERS = np.random.default_rng(0).integers(-9, 9, (64, 64)).astype("f")


@pytest.fixture(params=["old.onnx", "old.snapshot"])
def report(request, cli, save):
    def compare(old, new, budgets):
        save(old, "old.onnx")
        save(new, "new.onnx")
        cli("diff old.snapshot old.onnx --update")
        cli(f"diff {request.param} old.onnx --budget {budgets}")
        cli(f"diff {request.param} new.onnx", 1)
        return json.loads(cli(f"diff {request.param} new.onnx --budget {budgets} --json", 1).stdout)

    return compare


@pytest.fixture
def packed_and_plain(monkeypatch):
    monkeypatch.setenv("CXX", "no compiler")  # the model is all that is needed
    options = {"target": "cpu", "verify": False}
    model = product(WHOLE_NUMBERS)
    return [graphopt.optimize(model, skip=skip, **options).model for skip in ((), "fuse-products")]


@pytest.mark.parametrize(
    ("last", "lost"), [("gpu", [CPU_LOST]), ("cpu", [GPU_LOST]), ("neither", [CPU_LOST, GPU_LOST])]
)
def test_one_call_that_either_device_loses_breaks_the_budget(report, last, lost):
    said = report(layered("both"), layered(last), "lost-fusions")
    assert said["budgets"][0]["offences"] == [each["summary"] for each in said["changes"]] == lost
    assert all("then_branch" in each["inside"] for each in said["changes"])
    assert said["old"]["device_kernels"] == {"cpu": 2, "gpu": 2}
    assert {change.action for change in changes(layered(last), layered("both"))} == {"gained"}


def test_weights_that_are_no_longer_packed_in_16_bits(report, packed_and_plain):
    said = report(*packed_and_plain, "lost-fusions,weight-bytes")
    assert [each["summary"] for each in said["changes"]] == [
        "weights as stored: 8,192 -> 16,384 bytes",
        "CPU kernel lost: MatMul",
    ]
    assert [each["held"] for each in said["budgets"]] == [False, False]


@pytest.mark.parametrize("is_read", [True, False])
def test_a_second_copy_of_a_weight(report, is_read):
    tied, doubled = (product(WHOLE_NUMBERS, WHOLE_NUMBERS) for _ in range(2))
    tied.graph.node[1].input[1] = "w0"
    del tied.graph.initializer[1]
    doubled.graph.node[1].input[1] = "w1" if is_read else "w0"
    said = report(tied, doubled, "weight-bytes=+50%")
    assert [each["kind"] for each in said["changes"]] == ["storage"]
    assert (said["old"]["stored_bytes"], said["new"]["stored_bytes"]) == (16384, 32768)


def test_more_weights_are_not_a_change_of_storage():
    found = changes(product(WHOLE_NUMBERS), product(WHOLE_NUMBERS, -WHOLE_NUMBERS))
    assert found and "storage" not in {change.kind for change in found}


def test_a_snapshot_of_format_1_is_held_only_to_what_it_records(cli, packed_and_plain):
    onnx.save(packed_and_plain[0], "packed.onnx")
    onnx.save(packed_and_plain[1], "plain.onnx")
    cli("diff s packed.onnx --update")
    lines = Path("s").read_text().replace("snapshot 2", "snapshot 1").splitlines(keepends=True)
    Path("s").write_text("".join(x for x in lines if not x.startswith(("stored", "kernel"))))
    for pair in ("s packed.onnx", "s plain.onnx", "packed.onnx s"):
        cli(f"diff {pair} --budget nodes,weight-bytes,lost-fusions")
        cli(f"diff {pair}")
    assert "--update adds them" in cli("diff s packed.onnx").stderr
    cli("diff s packed.onnx --update")
    cli("diff s plain.onnx --budget lost-fusions", 1)
