"""After a failed verification: the pass or the fusion at fault, and how to do without it."""

from __future__ import annotations

import bisect
import glob
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from graphopt.explain.record import Mention
from graphopt.explain.recorder import identity
from graphopt.explain.reproducer import Reproducer, cuts, storable
from graphopt.ir.model import Call, Device, Model, members
from graphopt.ir.node import Node
from graphopt.optimization import FUSING_PASSES, OPSET_STEP, Optimization, Options
from graphopt.passes.manager import PassStep
from graphopt.results.figures import calls_by_kernel
from graphopt.verify.divergence import first_divergence
from graphopt.verify.judging.reference import Reference
from graphopt.verify.running.trials import Runnable
from graphopt.verify.running.variants import inlined

_MAX_FAULTS = 4  # that are looked for, one behind another
_MAX_GLOBS = 4  # beyond which one --skip is the shorter way out
_MAX_SUSPECTS = 8
_DEPTHS: Sequence[int] = (0, 1, 2, 4, 8, 16)


@dataclass(frozen=True)
class _Culprit:
    """A pass, or some kernels that it made. `model` is what a reproducer is cut from.

    `suspects` are nodes of its main graph, each with the rewrite that it is suspected of, if any.
    """

    name: str
    step: int
    model: Model
    suspects: dict[Node, tuple[str, Node] | None] = field(default_factory=dict)
    kernels: Sequence[str] = ()
    tensor: str | None = None


def blame(
    run: Optimization, steps: Sequence[PassStep]
) -> tuple[dict[str, Any] | None, Reproducer | None]:
    """What `--json` prints under "fault". None if the failure does not happen again."""
    run.progress("Blaming", None)
    with run.reference() as reference:
        if (culprit := _locate(run, steps, reference)) is None:
            return None, None
        reproducer, seed = _reproduce(run, culprit, reference)
        advice, works = _advise(run, culprit, reference)
    likeliest = [culprit.suspects[seed]] if seed else culprit.suspects.values()
    calls = calls_by_kernel(run.optimised.graph)
    bodies = {name: calls[name][0].function for name in culprit.kernels}
    return {
        "pass": culprit.name,
        "step": culprit.step,
        "rewrites": [
            {"rule": rule, "node": asdict(Mention.of(node))}
            for rule, node in filter(None, likeliest)
        ],
        "kernels": [
            {"name": name, "nodes": [asdict(Mention.of(n)) for n in members(body)]}
            for name, body in bodies.items()
        ],
        "tensor": culprit.tensor,
        "advice": advice.flags(),
        "advice_verified": works,
        "reproducer_nodes": reproducer and reproducer.nodes,
    }, reproducer


def _with_nested(node: Node) -> list[Node]:
    graphs = [*node.bodies.values(), *([node.function] if isinstance(node, Call) else [])]
    return [
        node,
        *(inner for graph in graphs for top in graph.operators() for inner in _with_nested(top)),
    ]


def _locate(run: Optimization, steps: Sequence[PassStep], reference: Reference) -> _Culprit | None:
    def fusion(kernels: Sequence[str]) -> _Culprit:
        holders = (
            node
            for node in run.optimised.graph.nodes
            if any(inner.op.name == kernels[0] for inner in _with_nested(node))
        )
        name = FUSING_PASSES[Device.of(kernels[0])]
        step = [step.name for step in steps].index(name)
        return _Culprit(name, step, run.optimised, {next(holders): None}, kernels)

    def fails(model: Model, served_on: str | None = None) -> bool:
        if served_on is None:
            return reference.fails(Runnable(model))
        return reference.fails(Runnable(model, library=run.build.library), served_on)

    if fails(run.optimised):
        index = bisect.bisect(steps[:-1], False, key=lambda step: fails(run.model_of(step.graph)))
        if index == 0:
            return _Culprit("import", 0, run.original)
        before, after = (run.model_of(step.graph) for step in steps[index - 1 : index + 1])
        divergence = first_divergence(reference, Runnable(before), Runnable(after))
        if divergence is None:
            return _Culprit(steps[index].name, index, before)
        if steps[index].name.startswith("fuse") and isinstance(divergence.b.node, Call):
            return replace(fusion([divergence.b.node.op.name]), tensor=divergence.name)
        suspects = _rewritten(divergence.suspects, steps[index])
        return _Culprit(steps[index].name, index, before, suspects, tensor=divergence.name)

    findings = dict(run.subject.kernel_findings(reference.trials))
    if wrong := [name for name, found in findings.items() if found.status == "failed"]:
        return fusion(wrong)
    # A kernel may be wrong only on the model's own data.
    names = [kernel.name for kernel in run.kernels]
    provider = next((p for p in run.subject.providers if names and fails(run.optimised, p)), None)
    if provider is None:  # it may be one that the library does not serve on this machine
        unchecked = (name for name, found in findings.items() if found.status != "passed")
        wrong = [name for name in unchecked if reference.fails(run.subject.with_only([name]))]
        return fusion(wrong) if wrong else None

    def fails_with(count: int) -> bool:
        graph = inlined(run.optimised.graph, names[:count])
        return fails(replace(run.optimised, graph=graph), provider)

    return fusion([names[bisect.bisect(range(1, len(names)), False, key=fails_with)]])


def _rewritten(nodes: Sequence[Node], step: PassStep) -> dict[Node, tuple[str, Node] | None]:
    """Those of the nodes that the step rewrote, or something within; else just the last."""
    logged = {identity(node): (rule, node) for rule, node in step.rewrites}
    found: dict[Node, tuple[str, Node] | None] = {}
    for node in nodes:
        for key in map(identity, _with_nested(node)):
            if key in logged and not node.is_leaf:
                found.setdefault(node, logged[key])
    return dict(list(found.items())[-_MAX_SUSPECTS:]) or {nodes[-1]: None}


def _reproduce(
    run: Optimization, culprit: _Culprit, reference: Reference
) -> tuple[Reproducer | None, Node | None]:
    """A piece that fails with the guilty pass alone, and the suspect that it ends in."""
    if culprit.name == "import":
        return None, None
    needs = {"fuse-products": ("fuse", "fuse-products"), OPSET_STEP: ()}
    passes = needs.get(culprit.name, (culprit.name,))
    whole = replace(run.options, passes=passes, skip=(), tune=False, platform=())
    alone, depths = replace(whole, keep=(), limits=()), _DEPTHS
    if culprit.kernels:  # each try is a build
        target = run.options.target if len(run.subject.providers) > 1 else "cpu"
        alone, depths = replace(alone, fuse="always", target=target), _DEPTHS[:1]
    folder = reference.trials.folder / "reproducer"
    for seed, model, feeds in cuts(reference, culprit.model, list(culprit.suspects), depths):
        if (piece := Reproducer(model, feeds, alone)).fails(folder):
            return piece, seed
    model = replace(culprit.model, graph=inlined(culprit.model.graph))
    entire = Reproducer(model, storable(reference.feeds), whole)
    return entire if entire.fails(folder) else None, None


def _advise(
    run: Optimization, culprit: _Culprit | None, reference: Reference
) -> tuple[Options, bool]:
    """What to add to the options, and whether a run with that has not failed."""
    advice, given = Options(), run.options

    def rerun(added: Options) -> Optimization:
        options = replace(given, skip=given.skip + added.skip, keep=given.keep + added.keep)
        return Optimization(run.source, run.original, options, run.samples)

    for attempt in range(_MAX_FAULTS):
        if culprit is None or culprit.name in ("import", OPSET_STEP):
            break
        globs = _globs(run, culprit.kernels) if attempt < _MAX_FAULTS - 1 else []
        if globs and len(advice.keep) + len(globs) <= _MAX_GLOBS:
            latest = Options(keep=tuple(globs))
        else:
            latest = Options(skip=(culprit.name,))
        keep = () if "fuse" in latest.skip else advice.keep + latest.keep
        advice = Options(skip=advice.skip + latest.skip, keep=keep)
        run = rerun(advice)
        steps = run.keep_steps()
        try:
            if not run.fails():
                # What was added last may make the rest needless.
                return latest if latest != advice and not rerun(latest).fails() else advice, True
        except Exception:  # it must not hide the first failure
            break
        culprit = _locate(run, steps, reference)
    return advice, False


def _globs(run: Optimization, kernels: Iterable[str]) -> list[str]:
    """Patterns for `--keep` that cover the nodes of these kernels; none if a node has no name."""
    calls = calls_by_kernel(run.optimised.graph)
    nodes = [
        node for kernel in kernels for call in calls[kernel] for node in members(call.function)
    ]
    if not all(any(node.origin.names) for node in nodes):
        return []
    guilty = {name for node in nodes for name in node.origin.names}
    others = {name for n in run.optimised.graph.operators() for name in n.origin.names} - guilty
    # One pattern serves for all the layers, if it takes in nothing else.
    families: dict[str, list[str]] = {}
    for name in dict.fromkeys(node.origin.names[-1] for node in nodes):
        exact = "".join(c if c.isprintable() else "?" for c in glob.escape(name))
        families.setdefault(re.sub(r"\d+", "[0-9]*", exact), []).append(exact)
    globs = []
    for pattern, names in list(families.items())[: _MAX_GLOBS + 1]:
        serves = len(names) > 1 and not any(fnmatchcase(name, pattern) for name in others)
        globs += [pattern] if serves else names
    return globs
