"""The emulator must catch what it is there to catch, and a library must suit its GPU."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from graphopt.gpu import nvrtc
from graphopt.io.runtime import CPU
from tests.devices import kernels_missed
from tests.emulator import DeviceError, Gpu, emulate, image_loaded
from tests.helpers import draw
from tests.kernels.cases import CASES


@pytest.mark.parametrize(
    ("name", "sizes", "pattern", "replacement", "finding"),
    [
        ("softmax", {"N": 2, "M": 2053}, r"__syncthreads\(\);", "", "a race"),
        ("transpose", {"N": 64, "M": 64}, r"__syncthreads\(\);", "", "a race"),
        (
            "normalisation with a residual",
            {"N": 3},
            r"(load_lanes<4>\(x0 [^,]*), s\d+\)",
            r"\1, true)",
            "a read out of bounds",
        ),
        (
            "normalisation with a residual",
            {"N": 3},
            r"(store_lanes<\d>\(y\d \+ [^,]*), s\d+,",
            r"\1, true,",
            "a write out of bounds",
        ),
        (
            "normalisation with a residual",
            {"N": 3},
            r"load_lanes<4>\(x2 \+",
            "load_lanes<4>(x2 + 1 +",
            "a misaligned access",
        ),
        (
            "softmax",
            {"N": 2, "M": 2053},
            r"__syncthreads\(\);",
            "if (thread_y) __syncthreads();",
            "a (race|barrier that part)",
        ),
    ],
)
def test_a_broken_kernel_is_caught(name, sizes, pattern, replacement, finding, compiled):
    model = CASES[name].model("float")
    with pytest.raises(DeviceError, match=finding):
        emulate(
            compiled(model),
            [draw(model, **sizes)],
            edit=lambda text: re.sub(pattern, replacement, text),
        )


@pytest.mark.parametrize(
    ("dropped", "finding"),
    [
        (r"cluster_barrier\(\);(?=\s+max)", "between the blocks|nothing wrote"),
        (r"cluster_barrier\(\);(?=\s+})", "out of bounds"),
    ],
)
def test_a_cluster_that_does_not_wait_is_caught(dropped, finding, compiled):
    model = CASES["softmax"].model("float")
    path, feeds = compiled(model, arch="sm_90"), [draw(model, N=1, M=9001)]
    with pytest.raises(DeviceError, match=finding):
        emulate(path, feeds, gpu=Gpu(90), edit=lambda text: re.sub(dropped, "", text))


def test_each_gpu_is_given_code_that_it_can_run(compiled):
    path = compiled(CASES["less than one vector"].model("float"), arch=["sm_80", "sm_87", "sm_100"])
    wanted = {
        **dict.fromkeys((80, 86, 89), "sm_80.cubin"),
        87: "sm_87.cubin",
        **dict.fromkeys((100, 103), "sm_100.cubin"),
        90: "sm_80.ptx",
        120: "sm_100.ptx",
        75: "",
    }
    assert {gpu: image_loaded(path, gpu) for gpu in wanted} == wanted


def test_a_driver_is_given_only_what_it_can_load(compiled):
    path = compiled(CASES["less than one vector"].model("float"))
    major, minor = nvrtc.release()
    same, oldest, before = (1000 * major + step for step in (10 * minor, 0, -920))
    assert [image_loaded(path, 80, driver=d) for d in (oldest, before)] == ["sm_80.cubin", ""]
    assert [image_loaded(path, 90, driver=d) for d in (same, same - 10)] == ["sm_80.ptx", ""]


def test_a_tegra_is_not_given_a_desktops_machine_code(compiled):
    assert image_loaded(compiled(CASES["less than one vector"].model("float")), 87) == "sm_80.ptx"


def test_a_fusion_that_runs_without_its_kernel_is_caught(compiled, tmp_path):
    path = compiled(CASES["less than one vector"].model("float"), target="cpu")
    assert not kernels_missed(path, CPU)
    stale = shutil.copy(path.with_suffix(".so"), tmp_path / "other.so")
    other = compiled(CASES["pointwise"].model("float"), target="cpu")
    assert kernels_missed(other.rename(stale.with_suffix(".onnx")), CPU)


def test_compiling_leaves_the_driver_alone():
    """Where there is one, it would take the emulator's place, and answer from its cache."""
    code = "from graphopt.gpu.nvrtc import compile_cuda; compile_cuda('', 'empty', 80, [])"
    log = subprocess.check_output(
        [sys.executable, "-c", code],
        env=os.environ | {"LD_DEBUG": "files"},
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert "libnvrtc" in log and "libcuda.so" not in log
