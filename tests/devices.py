"""One way to run an optimised model on the CPU, in the emulator, or on a GPU."""

import pytest

from graphopt.io.runtime import CUDA, Session
from tests.emulator import emulate

DEVICES = ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def run_on(device, path, feeds):
    """The outputs for each of the feeds."""
    if device == "emulator":
        return [outputs for outputs, _ in emulate(path, feeds)]
    library = path.with_suffix(".so")
    session = Session(path, library, CUDA) if device == "cuda" else Session(path, library)
    assert (session.provider == CUDA) == (device == "cuda")
    return [session.run(each) for each in feeds]
