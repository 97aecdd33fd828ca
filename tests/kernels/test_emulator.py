"""The emulator must catch what it is there to catch."""

import re

import pytest

from tests.emulator import DeviceError, emulate
from tests.helpers import draw
from tests.kernels.test_schedules import CASES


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
