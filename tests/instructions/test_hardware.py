"""The instructions themselves: this CPU's, and ARM's under emulation."""

import subprocess

import numpy as np
import pytest

import graphopt
from graphopt.cpu.targets import targets
from graphopt.library.launchers import trial_of
from graphopt.library.toolchain import Compiler
from tests import arm
from tests.fuzz.batches import runnable_targets
from tests.helpers import assert_same, draw
from tests.kernels.test_products import linear
from tests.kernels.test_quantised import with_byte_rows
from tests.kernels.weighted import saved, served

needs_qemu = pytest.mark.skipif(not arm.IS_AVAILABLE, reason="needs qemu-user and ARM's libraries")
CORES = {"neon": "cortex-a72", "dotprod": "cortex-a76", "mmla": "max,sme=off"}


def failed_trials(target, compiler, folder, *runner):
    tried = [each for each in target.instructions if each.word.elements > 1]
    lines = [f'#include "mma_{each.name}.h"' for each in tried]
    lines += [f'#include "{name}"' for name in ("arm.h", "models.h", "x86.h")]
    lines += ["#include <stdio.h>", "using namespace graphopt;", "int main() {"]
    lines += [f"if (!cpu::has_{feature}()) return 1;" for feature in target.features]
    lines += [f'if (!{trial_of(each)}) puts("{each.name}");' for each in tried]
    (folder / "trials.cc").write_text("\n".join([*lines, "}"]))
    compiler.compile(folder / "trials.cc", folder / "trials.o", target.compiler_flags)
    compiler.run([folder / "trials.o", "-o", folder / "trials"])
    return subprocess.check_output([*runner, folder / "trials"], text=True).split()


@pytest.mark.parametrize(
    "target",
    [each for each in runnable_targets()[1:] if each.instructions],
    ids=lambda target: target.name,
)
def test_this_cpus_instructions_agree_with_their_models(target, tmp_path):
    assert not failed_trials(target, Compiler.find(), tmp_path)


@needs_qemu
@pytest.mark.parametrize(
    "target",
    [each for each in targets(arm.ARM) if each.instructions],
    ids=lambda target: target.name,
)
def test_arms_instructions_agree_with_their_models(target, tmp_path):
    runner = ["qemu-aarch64", "-cpu", CORES[target.name], "-L", arm.LIBRARIES.parent]
    assert not failed_trials(target, Compiler.find(arm.ARM), tmp_path, *runner)


def on_arm(model, folder, **options):
    """A function from a target's name to a session on a core that has just that."""
    options |= {"platform": "linux-aarch64", "target": "cpu", "verify": False}
    files = graphopt.optimize(model, **options).save(folder / "arm.onnx")
    return lambda name: arm.ArmSession(files["model"], files["library"], core=CORES[name])


@needs_qemu
@pytest.mark.index
def test_bytes_give_the_same_bits_on_each_arm_core_as_here(tmp_path):
    model = with_byte_rows(300, 50, 8, 128, True)
    session, feeds = on_arm(model, tmp_path), draw(model, B=1, N=11)
    want = served(saved(model, tmp_path)).run(feeds)
    for name in CORES:
        assert_same(session(name).run(None, feeds), want, 0)


@needs_qemu
@pytest.mark.index
def test_bf16_rounds_its_rows_on_the_arm_core_that_multiplies_those(tmp_path):
    model = linear(128, 50)
    session, x = on_arm(model, tmp_path, precision="bf16"), draw(model, N=19)["x"]
    rounded = (x.view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32)
    assert_same(session("mmla").run(None, {"x": x}), session("neon").run(None, {"x": rounded}))
