"""Versions of a model whose random operators draw the same numbers on every run.

A call is told to use the key 0, the run 0 and a counter that soon repeats. An operator that a
kernel could stand for is given those very draws, as a table. Any other gets a seed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from graphopt.fusion.decompose.random import reason_to_leave
from graphopt.ir.dtypes import FLOAT32, INT64
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import typed_bodies
from graphopt.ir.making import Maker
from graphopt.ir.model import Call, Model, flattened
from graphopt.ir.node import Node, Value, constant
from graphopt.ir.operators import is_random
from graphopt.ir.tensor import Array, Tensor

_BLOCKS = 1 << 14  # of four draws, before they repeat
_PLACE_SHIFT = 48
_PLACE_BITS = 0x7FFF << _PLACE_SHIFT
_SECOND_OF_PAIR = 1 << _PLACE_SHIFT  # an operator has two places, and a normal one uses both
_WORD = 0xFFFFFFFF


def philox(key: int, low: Array, high: int) -> Array:
    """Philox4x32-10: a row of four words for each counter, which is given in halves."""
    a, b = low & _WORD, low >> 32
    c, d = np.full_like(low, high & _WORD), np.full_like(low, high >> 32)
    key0, key1 = key & _WORD, key >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = (second >> 32) ^ b ^ key0, second & _WORD
        c, d = (first >> 32) ^ d ^ key1, first & _WORD
        key0, key1 = (key0 + 0x9E3779B9) & _WORD, (key1 + 0xBB67AE85) & _WORD
    return np.stack([a, b, c, d], axis=1)


@cache
def _table(place: int) -> Array:
    words = philox(0, np.arange(_BLOCKS, dtype=np.uint64) + (place << _PLACE_SHIFT), 0)
    return np.asarray((words.ravel() >> 8) * 2.0**-24, np.float32)


def _integers(*numbers: int) -> Value:
    return constant(np.array(numbers, np.int64))


def _uniform(node: Node, place: int, make: Maker) -> Value:
    """The table, over and over, in the node's shape. Opset 9 has no Range, and no dynamic Slice."""
    like = node.operand(0)
    shape = make("Shape", like) if like.present else _integers(*node.attribute("shape"))
    # To Reshape, a 0 is not a size.
    filled = make("Add", shape, make.cast(make("Equal", shape, 0), INT64))
    ones = make("ConstantOfShape", filled, value=Tensor.of(np.ones(1, np.float32)))
    copies = make("Add", make("Div", make("Size", ones), 4 * _BLOCKS), _integers(1))
    repeated = make("Tile", constant(_table(place)), copies)
    draws = make("Gather", repeated, make("NonZero", make.reshape(ones, -1)))
    return make("Expand", make("Reshape", draws, filled), shape)


def _dropout(node: Node, uniform: Value, make: Maker) -> list[Value]:
    x, given, training = (node.operand(index) for index in range(3))
    ratio = make.cast(given, FLOAT32) if given.present else 0.5
    dropped = make("Mul", ratio, make.cast(training, FLOAT32))
    kept = make("Not", make("Less", uniform, dropped))
    gain = make("Div", make.cast(kept, FLOAT32), make("Sub", 1, dropped))
    return [make.cast(make("Mul", make.cast(x, FLOAT32), gain), x.dtype), kept]


def _given_draws(node: Node, uniform: Callable[[], Value], make: Maker) -> list[Value]:
    if node.kind == "Dropout":
        return _dropout(node, uniform(), make)
    if node.kind == "Bernoulli":
        result = make("Greater", uniform(), make.cast(node.operand(0), FLOAT32))
    elif node.kind.startswith("RandomUniform"):
        low, high = node.attribute("low", 0.0), node.attribute("high", 1.0)
        result = make("Add", make("Mul", uniform(), high - low), low)
    else:
        radius = make("Sqrt", make("Mul", make("Log", make("Sub", 1, uniform())), -2))
        normal = make("Mul", radius, make("Cos", make("Mul", uniform(), math.tau)))
        scaled = make("Mul", normal, node.attribute("scale", 1.0))
        result = make("Add", scaled, node.attribute("mean", 0.0))
    return [make.cast(result, node.out.dtype)]


def pinned(model: Model, by_place: bool = False) -> Model:
    """All operators get the same draws, since nothing pairs those of two models.

    With `by_place`, each in a call has its own, and the model no longer agrees with an unfused one.
    """
    make = Maker(model)
    mask = (_BLOCKS - 1) | (_PLACE_BITS if by_place else _SECOND_OF_PAIR)

    def rebuilt(graph: Graph) -> Graph:
        firsts = itertools.count(0, 2)

        def visit(_: Node, node: Node) -> Sequence[Value] | None:
            if node.bodies:
                bodies = {name: rebuilt(body) for name, body in typed_bodies(node).items()}
                return node.with_bodies(bodies, node.captured).outputs
            if not is_random(node):
                return None
            if isinstance(node, Call):
                function = flattened(node.function).retyped([v.type for v in node.operands], [])
                call = Call(node.op.name, rebuilt(function), node.operands, node.origin)
                call.attributes, call.known_types = {"pinned_counter_mask": mask}, node.types
                return call.outputs
            if reason_to_leave(node):
                seeded = {"seed": 1 if node.kind == "Dropout" else 1.0, **node.attributes}
                return Node(node.op, node.operands, seeded, node.output_count, node.origin).outputs
            places = itertools.count(next(firsts) if by_place else 0)
            return _given_draws(node, lambda: _uniform(node, next(places), make), make)

        return graph.transform(visit)

    return replace(model, graph=rebuilt(model.graph))
