"""Every command tells the same story of a model."""

import json

import onnx
import pytest
from click.testing import CliRunner

from graphopt.cli import main
from tests.kernels.test_convolutions import network
from tests.kernels.weighted import with_weights


def branching():
    return with_weights(
        """(float[N,64] x, bool a) => (float[N,80] y, float[N,N] z) {
            y = If(a) <then_branch = g () => (float[N,80] p) { p = MatMul(x, w) },
                else_branch = h () => (float[N,80] r) { t = MatMul(x, w) r = Tanh(t) }>
            turned = Transpose(x) z = MatMul(x, turned) }""",
        w=(64, 80),
    )


def command(*words):
    done = CliRunner().invoke(main, list(map(str, words)))
    assert done.exit_code == 0, done.output
    return done.stdout


def counts(account):
    return {
        device: (
            own["calls"],
            own["kernels"],
            sorted((n["operator"], n["count"]) for n in own["left"]),
        )
        for device, own in account.items()
    }


@pytest.mark.parametrize("build", [network, branching])
def test_the_commands_give_the_same_counts(build, tmp_path):
    original, result, dump, report = (tmp_path / n for n in ("m.onnx", "o.onnx", "dump", "r.html"))
    onnx.save(build(), original)
    flags = ["-o", result, "--arch", "sm_80", "--no-verify", "--dump-dir", dump, "--report", report]
    account = json.loads(command("optimize", original, *flags, "--json"))["account"]
    assert json.loads(command("inspect", original, "--json"))["plan"]["account"] == account
    assert json.loads(command("inspect", dump, "--json"))["account"] == account
    stored = json.loads(command("inspect", result, "--json"))
    assert counts(stored["account"]) == counts(account)
    assert all(kernel["uses"] for kernel in stored["cpu_kernels"])
    compared = json.loads(command("diff", result, result, "--json"))["new"]["device_kernels"]
    assert compared["cpu"] == sum(kernel["uses"] for kernel in stored["cpu_kernels"])
    line = f"is in {account['cpu']['calls']} calls of {account['cpu']['kernels']} kernels"
    texts = command("optimize", original, *flags), command("inspect", result), report.read_text()
    assert all(line in text for text in texts)


def test_what_is_left_comes_with_its_share_its_reason_and_its_flag(tmp_path):
    onnx.save(branching(), tmp_path / "m.onnx")
    account = json.loads(command("inspect", tmp_path / "m.onnx", "--json"))["plan"]["account"]
    first = account["cpu"]["left"][0]
    assert (first["operator"], first["count"], first["flag"]) == ("MatMul", 1, "--fuse always")
    assert "not a constant matrix" in first["reason"]
    assert account["cuda"]["left"][0]["count"] == 3
    for own in account.values():
        assert own["share"] + sum(n["share"] for n in own["left"]) == pytest.approx(1, abs=1e-3)
