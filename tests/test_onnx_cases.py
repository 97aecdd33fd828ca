import random

import pytest

from tests.onnx_cases import MODES, cases, check


@pytest.mark.parametrize(
    "name",
    [
        "test_affine_grid_3d_expanded",  # an invalid Split, in a branch that never runs
        "test_logsoftmax_small_log_probability_float16_axis_0_expanded",
        "test_loop16_seq_none",
    ],
)
def test_cases_that_are_hard_to_fold(name):
    if name not in cases():
        pytest.skip("this onnx has no such case")
    assert check(name, "with constant inputs") != "failed"


@pytest.mark.parametrize("mode", MODES)
def test_a_sample_of_onnxs_operator_cases(mode):
    names = random.Random(mode).sample(
        sorted(cases()), 120 if mode == "with constant inputs" else 30
    )
    outcomes = {name: check(name, mode) for name in names}
    assert [name for name, outcome in outcomes.items() if outcome == "failed"] == []
    assert list(outcomes.values()).count("passed") > len(names) // 3
