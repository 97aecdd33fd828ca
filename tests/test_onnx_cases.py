import random

import pytest

from tests.onnx_cases import MODES, cases, check


@pytest.mark.parametrize("mode", MODES)
def test_a_sample_of_onnxs_operator_cases(mode):
    names = random.Random(mode).sample(
        sorted(cases()), 120 if mode == "with constant inputs" else 50
    )
    outcomes = {name: check(name, mode) for name in names}
    assert [name for name, outcome in outcomes.items() if outcome == "failed"] == []
    assert list(outcomes.values()).count("passed") > len(names) // 3
