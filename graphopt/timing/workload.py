"""What to time a model on: which device, and which inputs."""

from __future__ import annotations

from collections.abc import Iterator

from graphopt.errors import InputError
from graphopt.io.runtime import has_gpu
from graphopt.io.shapes import with_fixed_shapes
from graphopt.ir.model import Model
from graphopt.verify.feeds import Feeds, made_up

_USUAL_LENGTH = 128


def working_device(wanted: str | None) -> str:
    """The device that was asked for, or else the best that works."""
    if wanted != "cpu" and has_gpu():
        return "cuda"
    if wanted == "cuda":
        raise InputError(
            "onnxruntime has no working CUDA provider here: it needs a GPU and onnxruntime-gpu"
        )
    return "cpu"


def workloads(model: Model, given: Feeds | None) -> Iterator[Feeds]:
    """The user's feeds; or guesses, the first with a batch of 1 and 128 for the other dims."""
    if given is not None:
        yield given
        return
    shapes = {
        value.name: [
            (_USUAL_LENGTH if axis else 1) if size.static is None else size.static
            for axis, size in enumerate(value.shape)
        ]
        for value in model.graph.inputs
        if value.shape and value.name not in model.defaults
    }
    yield from made_up(with_fixed_shapes(model, shapes, {}))
    yield from made_up(model)
