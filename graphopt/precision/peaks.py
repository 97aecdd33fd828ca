"""Measuring the largest finite magnitude of values, in nested graphs too."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import onnx

from graphopt.io.lowering import graph_of
from graphopt.ir.graph import Graph
from graphopt.ir.making import Maker
from graphopt.ir.model import Model
from graphopt.ir.node import DeviceData, Node, Value, constant
from graphopt.precision.choices import carried_count
from graphopt.verify.inputs.feeds import Feeds
from graphopt.verify.running.trials import Runnable, Trials

_OPSET_WITH_WHERE = 9
_UNSEEN = -math.inf  # which is also the maximum of an empty tensor

Probes = dict[Value, Value]  # for a value, a vector of one element that holds its peak


def measured_peaks(
    model: Model, values: Collection[Value], trials: Trials, feeds: Sequence[Feeds]
) -> dict[Value, float]:
    """It leaves out the values that are empty, or never computed, on all of the feeds."""
    if not (probes := _Prober(model, values).probes(model.graph)):
        return {}
    session = trials.probe(Runnable(model), list(probes.values()))
    peaks = np.max([session.run(each) for each in feeds], axis=0).ravel().tolist()
    return {value: peak for value, peak in zip(probes, peaks, strict=True) if peak >= 0}


def _unseen(count: int) -> Value:
    return constant(np.full(count, _UNSEEN, np.float32))


def _giving(body: Graph, kept: int, result: Value) -> Graph:
    """The body with its first outputs, and one more."""
    shell = onnx.GraphProto(name=body.shell.name, input=body.shell.input)
    shell.output.extend([*body.shell.output[:kept], *graph_of([], [result]).shell.output])
    return replace(body, outputs=(*body.outputs[:kept], result), shell=shell)


class _Prober:
    """The peaks within an If, a Loop or a Scan come out of a copy of it, as one vector."""

    def __init__(self, model: Model, values: Collection[Value]) -> None:
        self._make, self._values = Maker(model), values

    def probes(self, graph: Graph) -> Probes:
        found: Probes = {}
        for node in graph.nodes:
            found |= {value: self._peak(value) for value in node.outputs if value in self._values}
            if node.kind == "If" or carried_count(node) is not None:
                found |= self._within(node)
        return found

    def _peak(self, value: Value) -> Value:
        make = self._make
        size = make("Abs", value)
        if make.opset >= _OPSET_WITH_WHERE:  # before it, an infinity counts
            size = make("Where", make("Less", size, math.inf), size, 0)
        return make.reshape(make("ReduceMax", size, keepdims=0), 1)

    def _within(self, node: Node) -> Probes:
        inner = {name: self.probes(body) for name, body in node.bodies.items()}
        if not (values := list({value: None for own in inner.values() for value in own})):
            return {}
        vectors = {
            name: self._make("Concat", *(own.get(value) or _unseen(1) for value in values), axis=0)
            for name, own in inner.items()
        }
        if node.kind == "If":
            bodies = {name: _giving(body, 0, vectors[name]) for name, body in node.bodies.items()}
            peaks = Node(node.op, node.operands, bodies=bodies).out
        else:
            peaks = self._over_trips(node, vectors["body"], len(values))
        return {
            value: self._make("Gather", peaks, constant(np.array([index], np.int64)))
            for index, value in enumerate(values)
        }

    def _over_trips(self, node: Node, vector: Value, length: int) -> Value:
        """The largest so far is carried as the last state. The copy has no scan outputs."""
        body, states, start = node.bodies["body"], carried_count(node) or 0, _unseen(length)
        is_loop = node.kind == "Loop"
        place, so_far = states + 2 * is_loop, DeviceData(start.type).out
        body = _giving(body, states + is_loop, self._make("Max", so_far, vector))
        body.shell.input.insert(place, graph_of([so_far], []).shell.input[0])
        body = replace(body, inputs=(*body.inputs[:place], so_far, *body.inputs[place:]))
        operands = (*node.operands[:place], start, *node.operands[place:])
        attributes = {k: v for k, v in node.attributes.items() if not k.startswith("scan_output")}
        return Node(node.op, operands, attributes, states + 1, bodies={"body": body}).outputs[-1]
