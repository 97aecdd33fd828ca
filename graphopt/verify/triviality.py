"""When agreement on made-up inputs proves little."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphopt.ir.graph import Graph
from graphopt.ir.node import Value
from graphopt.ir.tensor import Array
from graphopt.ir.types import input_number
from graphopt.verify.compare import as_float, is_float, tensors
from graphopt.verify.uses import Use


def _arrays(outputs: Sequence[Any]) -> list[Array]:
    return [array for _, array in tensors(list(outputs))]


def _floats(outputs: Sequence[Any]) -> list[Array]:
    return [as_float(array) for array in _arrays(outputs) if is_float(array)]


def has_nan(outputs: Sequence[Any]) -> bool:
    return any(np.isnan(array).any() for array in _floats(outputs))


def triviality(outputs: Sequence[Any]) -> str:
    """Why agreement on these outputs would prove little, if it would."""
    arrays, floats = _arrays(outputs), _floats(outputs)
    if not any(array.size for array in arrays):
        return "made-up inputs give empty outputs"
    if len(floats) == len(arrays) and not any((np.isfinite(a) & (a != 0)).any() for a in floats):
        return "made-up inputs give only zeros, infinities or NaN"
    if any(array.size and np.isnan(array).all() for array in floats):
        return "made-up inputs make an output all NaN"
    return ""


def blind_steering(graph: Graph, uses: Mapping[Value, Use]) -> str:
    """An integer input may be a length. A size can also be one that we merely cannot infer."""
    sizes = (dim for value in graph.outputs for dim in value.shape or ())
    unknown = any(input_number(symbol) is None for dim in sizes for symbol in dim.free)
    blind = any(v.dtype.is_integer and u.steers and not u.is_understood for v, u in uses.items())
    if unknown and blind:
        return "the outputs' sizes depend on the inputs' values, which were made up"
    return ""
