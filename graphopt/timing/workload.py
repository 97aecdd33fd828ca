"""What to time a model on: which device, and which inputs."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping

from graphopt.errors import InputError
from graphopt.io.runtime import has_gpu
from graphopt.io.shapes import with_fixed_shapes
from graphopt.ir.model import Model
from graphopt.ir.scalar import Expr
from graphopt.ir.types import input_label
from graphopt.verify.inputs.feeds import Feeds, made_up
from graphopt.verify.inputs.guessing import Guesser

_USUAL_LENGTH = 128
_VARIED_SHAPES = 16


def working_device(wanted: str | None) -> str:
    """The device that was asked for, or else the best that works."""
    if wanted != "cpu" and has_gpu():
        return "cuda"
    if wanted == "cuda":
        raise InputError(
            "onnxruntime has no working CUDA provider here: it needs a GPU and onnxruntime-gpu"
        )
    return "cpu"


def varied_sizes(ranges: Mapping[str, tuple[int, int]]) -> list[dict[str, int]]:
    """The greatest sizes, the least, and different ones between: the same each time."""
    draws = random.Random(0)
    found = [{name: ends[end] for name, ends in ranges.items()} for end in (1, 0)]
    for _ in range(_VARIED_SHAPES**2):
        found.append({name: draws.randint(*ends) for name, ends in ranges.items()})
    different = {tuple(sizes.values()): sizes for sizes in found}
    return list(different.values())[:_VARIED_SHAPES]


def workloads(model: Model, given: Feeds | None) -> Iterator[Feeds]:
    """The user's feeds; or guesses, the first with a batch of 1 and 128 for the other dims."""
    if given is not None:
        yield given
        return
    inputs = [v for v in model.graph.inputs if v.shape and v.name not in model.defaults]
    sizes: dict[str, int] = {}

    def size_of(dim: Expr, axis: int) -> int:
        if dim.is_const:
            return int(dim)
        return sizes.setdefault(input_label(dim) or dim.name, _USUAL_LENGTH if axis else 1)

    shapes = {v.name: [size_of(d, axis) for axis, d in enumerate(v.shape or ())] for v in inputs}
    usual = {d: n for v in inputs for d, n in zip(v.shape or (), shapes[v.name], strict=True)}
    if Guesser(model).can_afford(usual):
        yield from made_up(with_fixed_shapes(model, shapes, {}))
    yield from made_up(model)
