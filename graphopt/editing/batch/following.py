"""Rebuilding a graph for any batch, node by node, with a note of where each value has it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import onnx

from graphopt.editing.batch.lifting import LIFTINGS, Lifting, squeezed_axes
from graphopt.editing.batch.places import ADDED, BatchMaker, BatchPlace, Followed, obstacle
from graphopt.editing.batch.rules import RULES, Rebuilding, place_in_view, sample_axis
from graphopt.editing.opset.respelling import Inexpressible, integers
from graphopt.errors import InputError
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import typed_bodies
from graphopt.ir.node import ABSENT, DeviceData, Node, Value
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Type, input_number

_SIZES = ("Shape", "Size")


class Follower:
    """With `keeps_apart`, a batch of 1 gets an axis of its own where a Reshape leaves it none."""

    def __init__(
        self, to: BatchMaker, symbol: Expr, fed: Sequence[Value], keeps_apart: bool
    ) -> None:
        self._to, self._symbol, self._keeps_apart = to, symbol, keeps_apart and to.batch == 1
        self.followed = {ABSENT: Followed(ABSENT)}  # by the values of the fixed model
        self._fed = set(fed)  # and all that is computed from their elements

    def graph(self, graph: Graph, given: Sequence[Followed]) -> list[Followed]:
        """Its results, from these values for its inputs and captures."""
        self.followed.update(zip((*graph.inputs, *graph.captures), given, strict=True))
        for node in graph.nodes:
            if node.is_leaf:
                self.followed.setdefault(node.out, Followed(node.out))
                continue
            try:
                results = self._node(node, graph)
            except NotKnown:
                raise obstacle(node, "has sizes that cannot be inferred") from None
            except Inexpressible:
                raise obstacle(node, "needs operators that its opset lacks") from None
            self.followed.update(zip(node.outputs, results, strict=True))
            if node.kind not in _SIZES and not self._fed.isdisjoint(node.operands):
                self._fed.update(node.outputs)
        return [self.followed[value] for value in graph.outputs]

    def _node(self, node: Node, graph: Graph) -> Sequence[Followed]:
        to, given = self._to, [self.followed[value] for value in node.operands]
        if node.kind in ("If", "Loop") and any(each.place for each in given):
            with suppress(InputError, NotKnown):  # it may well work as it is
                return (self._if if node.kind == "If" else self._loop)(node, given)
        to.at = node
        if any(map(self._is_apart, given)) or self._drops_batch(node, given):
            if node.kind in LIFTINGS:
                with suppress(NotKnown):
                    return self._lifted(node, given)
            for index, each in enumerate(given):
                if each.place == ADDED:
                    known(node.operand(index).shape or None)
                    given[index] = to.merged(each.value, sample_axis(node, index))
        site, places = Rebuilding(node, given, to, self._fed), [e.place for e in given if e.place]
        results = RULES[node.kind](site) if places and node.kind in RULES else None
        results = results or site.again(site.operands)
        if node.kind in _SIZES:
            return results
        return [
            each._replace(place=each.place or self._place_of(node, each.value, places))
            if graph.use_count(old)
            else each
            for old, each in zip(node.outputs, results, strict=True)
        ]

    def _is_apart(self, operand: Followed) -> bool:
        place = operand.place
        return place == ADDED or (self._keeps_apart and place is not None and place.size > 1)

    def _drops_batch(self, node: Node, given: Sequence[Followed]) -> bool:
        """Whether the fixed model goes on with its one sample, and no axis for it."""
        place = given[0].place if given else None
        if place is None or self._to.batch > 1 or None in (node.operand(0).shape, node.out.shape):
            return False
        if node.kind in ("Reshape", "Flatten"):
            found = place_in_view(node, place, 1)
            return found is None or (self._keeps_apart and found.size > 1)
        if node.kind == "Gather":
            is_one = place.size == 1 and node.operand(1).shape == () and not given[1].place
            return is_one and ops.axis_of(node) == place.axis
        return node.kind == "Squeeze" and place.axis in squeezed_axes(node)

    def _lifted(self, node: Node, given: Sequence[Followed]) -> Sequence[Followed]:
        results = LIFTINGS[node.kind](Lifting(node, given, self._to))
        if node.kind in _SIZES:
            return [Followed(results[0])]
        restores = node.kind in ("Reshape", "Unsqueeze") or sum(bool(e.place) for e in given) > 1
        if restores and not self._keeps_apart and (node.out.shape or ())[:1] == (sc.ONE,):
            return [self._to.merged(results[0], 0)]
        return [Followed(value, ADDED) for value in results]

    def _place_of(
        self, node: Node, result: Value, places: Sequence[BatchPlace]
    ) -> BatchPlace | None:
        """`places` are those of the node's operands."""
        if result.type.values is not None and not places:  # it is made of sizes
            return None
        axes = [i for i, size in enumerate(result.shape or ()) if self._symbol in size.free]
        if len(axes) > 1:
            raise obstacle(node, "sets its samples against each other")
        if axes:
            size = self._fixed_size(node, known(result.shape)[axes[0]])
            outer = next((place.outer for place in places if place.size == size), 1)
            return BatchPlace(axes[0], size, outer)
        if not places:
            return None
        # Inference may have lost track of it. If so, it is likely to be where it was.
        sizes = (result.shape or ())[places[0].axis : places[0].axis + 1]
        if result.shape is not None and not any(map(_is_unknown, sizes)):
            raise obstacle(node, "takes the batch's axis away")
        return places[0]

    def _fixed_size(self, node: Node, size: Expr) -> int:
        one, two, many = (sc.substitute(size, {self._symbol: sc.const(n)}) for n in (1, 2, 97))
        if not one.is_const:
            one, two, many = (_unbroadcast(each) for each in (one, two, many))
        if not one.static or (two.static, many.static) != (2 * int(one), 97 * int(one)):
            raise obstacle(node, "gives a size that does not grow with the batch")
        return int(one) * self._to.batch

    def _bodies(self, node: Node) -> dict[str, Graph]:
        bodies = typed_bodies(node)
        for body in bodies.values():
            pairs = zip(
                reversed((*body.inputs, *body.captures)), reversed(node.operands), strict=False
            )
            self._fed.update(parameter for parameter, operand in pairs if operand in self._fed)
        return bodies

    def _body(self, body: Graph, given: Sequence[Followed]) -> tuple[Graph, list[Followed]]:
        """`given` stands for its inputs and captures, by their types and places."""
        named = zip((*body.inputs, *body.captures), given, strict=True)
        own = [e._replace(value=DeviceData(e.value.type, old.name).out) for old, e in named]
        results, count, shell = self.graph(body, own), len(body.inputs), onnx.GraphProto()
        shell.CopyFrom(body.shell)
        for info, each in zip((*shell.input, *shell.output), (*own[:count], *results), strict=True):
            if each.place and info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
        parameters, outputs = (tuple(each.value for each in side) for side in (own, results))
        return Graph(parameters[:count], outputs, shell, parameters[count:]), results

    def _if(self, node: Node, given: Sequence[Followed]) -> Sequence[Followed]:
        bodies, condition = self._bodies(node), node.operand(0).ints
        if condition is not None:  # it asks about sizes, which are to stay as they were
            return self.graph(bodies["then_branch" if condition[0] else "else_branch"], given[1:])
        rebuilt = {name: self._body(body, given[1:]) for name, body in bodies.items()}
        first, second = ([each.place for each in results] for _, results in rebuilt.values())
        new = node.with_operands([each.value for each in given])
        new = new.with_bodies({name: body for name, (body, _) in rebuilt.items()}, new.captured)
        return [Followed(v, a or b) for v, a, b in zip(new.outputs, first, second, strict=True)]

    def _loop(self, node: Node, given: Sequence[Followed]) -> Sequence[Followed]:
        body, count = self._bodies(node)["body"], len(node.inputs)
        like, states = next(each for each in given if each.place), list(given[2:count])
        while True:
            carried = map(_carried, body.inputs[2:], states)
            inputs = [*map(Followed, body.inputs[:2]), *carried]
            rebuilt, (_, *results) = self._body(body, [*inputs, *given[count:]])
            pairs = enumerate(zip(states, results, strict=False))
            # A state may start out the same for every sample.
            grown = {
                i: after.place for i, (before, after) in pairs if after.place and not before.place
            }
            if not grown:
                break
            self._to.at = node
            for index, place in grown.items():
                start = states[index].value
                start = self._to("Unsqueeze", start, integers(0)) if place.is_added else start
                states[index] = self._to.repeated(start, place, like)
        new = node.with_operands([each.value for each in (*given[:2], *states, *given[count:])])
        places = [each.place for each in results]
        places[len(states) :] = map(_stacked, places[len(states) :])
        return list(map(Followed, new.with_bodies({"body": rebuilt}, new.captured).outputs, places))


def _carried(parameter: Value, state: Followed) -> Followed:
    """It has the batch as its initial value does, and no other size that varies between trips."""
    if state.place is None or parameter.shape is None:
        return Followed(parameter, state.place)
    axis, shape = state.place.axis, list(parameter.shape)
    shape[axis : axis + (not state.place.is_added)] = [known(state.value.shape)[axis]]
    return Followed(DeviceData(Type(parameter.dtype, tuple(shape))).out, state.place)


def _stacked(place: BatchPlace | None) -> BatchPlace | None:
    """The place in a Loop's output that has a row for each trip."""
    if place == ADDED:
        raise NotKnown
    return place and place._replace(axis=place.axis + 1)


def _is_unknown(size: Expr) -> bool:
    return any(input_number(symbol) is None for symbol in size.free)


def _unbroadcast(size: Expr) -> Expr:
    """Of sizes that broadcast together, the one that is known."""
    if size.op != "broadcast":
        return size
    return next((member for member in size.args if member.is_const), size)
