"""The check of `--dynamic`: in a batch of any size, a sample must get the original's result."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from graphopt.editing.batch import Freed, with_free_batch
from graphopt.editing.batch.places import BatchPlace, obstacle
from graphopt.errors import InputError
from graphopt.io.runtime import RuntimeFailure
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import typed_bodies
from graphopt.ir.model import Model
from graphopt.ir.node import Node, Value, constant, upstream
from graphopt.verify.inputs.feeds import Feeds, Sample
from graphopt.verify.inputs.guessing import Guesser
from graphopt.verify.judging.compare import Tolerance, difference, misfit
from graphopt.verify.running.trials import Runnable, Trials

_RUNS = 3  # of the original, each on samples of its own
_GUESSES = 8
_PROBED_AT_ONCE = 64
_NOISE = 0.01  # of the tolerance, at a tensor's largest value


def _samples(array: Any, place: BatchPlace, batch: int) -> list[Any]:
    """A tensor's share for each sample, with the batch's axis as [outer, 1, inner]."""
    array = array[np.newaxis] if place.is_added else array
    before, after = array.shape[: place.axis], array.shape[place.axis + 1 :]
    inner = array.shape[place.axis] // (place.outer * batch)
    apart = array.reshape(*before, place.outer, batch, inner, *after)
    return np.split(apart, batch, place.axis + 1)


def _batched(samples: Sequence[Any], place: BatchPlace) -> Any:
    joined, axis = np.concatenate(samples, place.axis + 1), place.axis
    size = np.prod(joined.shape[axis : axis + 3])
    return joined.reshape(*joined.shape[:axis], size, *joined.shape[axis + 3 :])


class _Trial:
    """Samples from some sets of feeds, run in batches of the fixed size and in one of any size."""

    def __init__(self, freed: Freed, bench: Trials, sets: Sequence[Feeds]) -> None:
        self._freed, self._bench, self._shared = freed, bench, sets[0]
        self._tolerance = Tolerance.of(freed.fixed.graph)
        self._inputs = {
            v.name: freed.places[v] for v in freed.fixed.graph.inputs if v in freed.places
        }
        self._pools: dict[str, list[Any]] = {name: [] for name in self._inputs}
        for feeds in sets:
            if all(np.shape(feeds[name]) == np.shape(sets[0][name]) for name in self._inputs):
                for name, place in self._inputs.items():
                    self._pools[name] += _samples(feeds[name], place, feeds[name].shape[place.axis])

    def _feeds(self, first: int, count: int) -> Feeds:
        feeds = dict(self._shared)
        for name, pool in self._pools.items():
            chosen = itertools.islice(itertools.cycle(pool), first, first + count)
            feeds[name] = _batched(list(chosen), self._inputs[name])
        return feeds

    def expected(self, values: Sequence[Value]) -> list[Sequence[Any]]:
        """For each value, what it holds in each run of the original."""
        fixed, batch = Runnable(self._freed.fixed), self._freed.batch
        session = self._bench.probe(fixed, values)
        runs = [session.run(self._feeds(run * batch, batch)) for run in range(_RUNS)]
        return list(zip(*runs, strict=True))

    def differences(
        self, values: Sequence[Value], expected: Sequence[Sequence[Any]], size: int
    ) -> Iterator[tuple[Value, str]]:
        freed = self._freed
        probed = [freed.counterparts[value] for value in values]
        found = self._bench.tensors(Runnable(freed.model), probed, self._feeds(0, size))
        for value, got, runs in zip(values, found, expected, strict=True):
            place, wanted = freed.places.get(value), list(runs)
            if place is not None and isinstance(got, np.ndarray):
                if any(misfit(run, runs[0]) for run in runs):
                    yield value, "its shape differs from sample to sample"
                    continue
                with suppress(ValueError, IndexError):  # the batch is not where it was taken to be
                    samples = [s for run in runs for s in _samples(run, place, freed.batch)]
                    wanted = [_batched(samples[:size], place)]
            complaints = (self._complaint(got, want, value.name) for want in wanted)
            if complaint := next(filter(None, complaints), ""):
                yield value, complaint

    def _complaint(self, got: Any, want: Any, name: str) -> str:
        """A product rounds otherwise in another batch, and a gate that saturates magnifies that."""
        complaint = difference(got, want, name, self._tolerance)
        if not complaint or not isinstance(want, np.ndarray) or want.dtype.kind != "f":
            return complaint
        scale = min(1.0, float(np.abs(want).max(initial=0, where=np.isfinite(want))))
        floored = replace(self._tolerance, atol=self._tolerance.rtol * _NOISE * scale)
        return complaint if difference(got, want, name, floored) else ""

    def refusal(self, output: Value, complaint: str, size: int) -> InputError:
        """It names the first node whose samples are not the original's."""
        nodes = (node for node in upstream([output.node], lambda _: True) if not node.is_leaf)
        values = [value for node in nodes for value in node.outputs if value in self._freed.places]
        with suppress(RuntimeFailure):
            for start in range(0, len(values), _PROBED_AT_ONCE):
                some = values[start : start + _PROBED_AT_ONCE]
                if first := next(self.differences(some, self.expected(some), size), None):
                    output, complaint = first
                    break
        return obstacle(output.node, f"gives other results in a batch of {size}: {complaint}")


def _made_up(freed: Freed) -> Iterator[Sequence[Feeds]]:
    guesses = (Guesser(freed.fixed, seed).first() for seed in range(_RUNS))
    return itertools.islice(zip(*guesses, strict=False), _GUESSES)


def freed_and_checked(
    model: Model,
    axes: Mapping[str, Mapping[int, str]],
    samples_for: Callable[[Model], Sequence[Sample]],
    bench: Trials,
) -> Model:
    """The first guess that passes. If none does, the error is that of the likeliest."""
    refusals = []
    for keeps_apart in (False, True):
        try:
            freed = with_free_batch(model, axes, keeps_apart)
            given = samples_for(freed.model)
            if why := _check(freed, given, bench):
                raise InputError(
                    f"--dynamic cannot be checked, as {why}; give real inputs with --inputs"
                )
            for variant in _with_branches_forced(model):
                _check(with_free_batch(variant, axes, keeps_apart), given, bench)
            return freed.model
        except InputError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _with_branches_forced(model: Model) -> Iterator[Model]:
    """The inputs of a check may never take a branch whose samples are not independent."""

    def forced(graph: Graph, condition: bool) -> Graph:
        def visit(old: Node, node: Node) -> Sequence[Value] | None:
            if not node.bodies:
                return None
            bodies = {name: forced(body, condition) for name, body in typed_bodies(node).items()}
            node = node.with_bodies(bodies, node.captured)
            if node.kind == "If" and old.operand(0).ints is None:
                node = node.with_operands([constant(np.array(condition)), *node.captured])
            return node.outputs

        return graph.transform(visit, equivalent=False)

    if any(node.kind == "If" for node in model.graph.operators()):
        yield from (replace(model, graph=forced(model.graph, each)) for each in (True, False))


def _check(freed: Freed, given: Sequence[Sample], bench: Trials) -> str:
    """Raises InputError if it is wrong at some size. Returns why the check shows nothing, if so."""
    outputs, why = freed.fixed.graph.outputs, "graphopt cannot make up its inputs"
    own = [[sample.feeds for sample in given]] if given else []
    for sets in itertools.chain(own, _made_up(freed)):
        trial = _Trial(freed, bench, sets)
        try:
            expected = trial.expected(outputs)
        except RuntimeFailure as failure:
            why = f"the original does not run: {failure}"
            continue
        largest = _RUNS * freed.batch - (freed.batch > 1)
        for size in dict.fromkeys((largest, freed.batch, 1)):
            try:
                wrong = next(trial.differences(outputs, expected, size), None)
            except RuntimeFailure as failure:
                raise InputError(f"the batch cannot be freed: at {size}, {failure}") from None
            if wrong is not None:
                raise trial.refusal(*wrong, size)
        if any(_tells_samples_apart(freed, *pair) for pair in zip(outputs, expected, strict=True)):
            return ""
        why = "every sample gives the same outputs"
    return why


def _tells_samples_apart(freed: Freed, output: Value, runs: Sequence[Any]) -> bool:
    if output not in freed.places or not isinstance(runs[0], np.ndarray):
        return False
    first, *others = (s for run in runs for s in _samples(run, freed.places[output], freed.batch))
    tolerance = Tolerance.of(freed.fixed.graph)
    return any(difference(other, first, "", tolerance) for other in others)
