"""Making the record of a run, step by step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from graphopt.explain.record import Mention, Record, RecordedPass, RecordedRefusal, RecordedRewrite
from graphopt.ir.model import calls_in, members
from graphopt.ir.node import Node, Origin, Value, upstream
from graphopt.ir.text import Line, Lister, rendered
from graphopt.optimization import FUSING_PASSES, Optimization
from graphopt.passes.manager import PassStep


def identity(node: Node) -> tuple[str, Origin]:
    """It stays the same when a node is rebuilt on other operands."""
    return node.op.name, node.origin


def _rewrites(step: PassStep, names: Mapping[Value, str]) -> Iterator[RecordedRewrite]:
    """Each with the nodes that went with the one that it matched, being of use to nothing else."""
    lasting = set(map(identity, step.graph.operators()))
    claimed = {node for _, node in step.rewrites}

    def went_with(matched: Node) -> list[Node]:
        def is_gone(node: Node) -> bool:
            return not (node.is_leaf or node in claimed or identity(node) in lasting)

        return list(upstream([value.node for value in matched.operands], is_gone))

    def named(values: Iterable[Value]) -> list[str]:
        return [names[value] for value in values if value in names]

    for rule, node in step.rewrites:
        gone = went_with(node)
        claimed.update(gone)
        by = named(step.results.get(node, ()))
        yield RecordedRewrite(rule, [Mention.of(each) for each in (*gone, node)], by)
    for call in calls_in(step.graph):
        if FUSING_PASSES[call.device] == step.name:
            held = list(map(Mention.of, members(call.function)))
            yield RecordedRewrite(
                f"these are one kernel, {call.op.name}", held, named(call.outputs)
            )


class Recorder:
    """Watches a run from before its first stage."""

    def __init__(
        self,
        run: Optimization,
        on_stage: Callable[[RecordedPass, PassStep, list[Line]], None] | None = None,
    ) -> None:
        self._run, self._on_stage, self._lister = run, on_stage, Lister()
        self._stages: list[RecordedPass] = []
        run.observers.append(self._add)

    def _add(self, step: PassStep) -> None:
        lines, figures = self._lister.lines(step.graph), self._run.history.passes[-1]
        stage = RecordedPass(
            number=len(self._stages),
            rewrites=list(_rewrites(step, self._lister.names)),
            listing=rendered(lines, hashes=False),
            name=step.name,
            nodes=figures["nodes"],
            seconds=figures["seconds"],
        )
        self._stages.append(stage)
        if self._on_stage is not None:
            self._on_stage(stage, step, lines)

    def record(self) -> Record:
        run = self._run
        refusals = [
            RecordedRefusal(why, [*map(Mention.of, nodes)]) for nodes, why in run.refusals.items()
        ]
        softmaxes = [
            RecordedRefusal(why, [Mention.of(node)]) for node, why in run.not_attention.items()
        ]
        return Record(self._stages, refusals, "fuse" in run.options.enabled, run.stats(), softmaxes)
