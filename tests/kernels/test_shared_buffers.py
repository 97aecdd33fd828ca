"""Outputs that the caller binds to the memory of inputs, as streaming models do with state."""

import numpy as np
import onnxruntime as ort
import pytest

from graphopt.io.runtime import CPU, CUDA
from tests import emulator
from tests.devices import DEVICES
from tests.helpers import assert_same, draw, parse, run

K = "<int64[1] start = {0}, int64[1] stop = {-1}>"
STEPS = {
    "a sliding window": "old = Slice(state, start, stop, start) next = Concat<axis = 0>(x, old)",
    "a transpose": "turned = Transpose(state) next = Add(turned, x)",
    "a reduction": "top = ReduceMax(state, start) d = Sub(state, top) next = Mul(d, x)",
}


def stepped(path, library, feeds, device="cpu"):
    """The state after one run in place."""
    options = ort.SessionOptions()
    options.register_custom_ops_library(str(library))
    session = ort.InferenceSession(path, options, [CUDA if device == "cuda" else CPU])
    state = ort.OrtValue.ortvalue_from_numpy(feeds["state"].copy(), device)
    binding = session.io_binding()
    binding.bind_cpu_input("x", feeds["x"])
    binding.bind_ortvalue_input("state", state)
    binding.bind_ortvalue_output("next", state)
    session.run_with_iobinding(binding)
    return state.numpy().copy()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("step", STEPS)
def test_a_state_is_updated_in_place(step, device, compiled):
    model = parse(
        f"(float[1,80] x, float[80,80] state) => (float[80,80] next) {K} {{ {STEPS[step]} }}"
    )
    path, feeds = compiled(model), draw(model)
    if device == "emulator":
        state = emulator.call(stepped, path, feeds)
    else:
        state = stepped(path, path.with_suffix(".so"), feeds, device)
    assert_same([state], run(model, feeds))


def test_an_output_may_overlap_part_of_an_input(compiled):
    path = compiled(parse("(float[N] x) => (float[N] y) { n = Neg(x) y = Abs(n) }"), target="cpu")
    options, memory = ort.SessionOptions(), -np.arange(1000, dtype=np.float32)
    options.register_custom_ops_library(str(path.with_suffix(".so")))
    session = ort.InferenceSession(path, options, [CPU])
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, [900], memory.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, [900], memory[100:].ctypes.data)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(memory[100:], np.arange(900))
