"""Questions about a record: what became of a node, and why two nodes were not fused."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from graphopt.errors import InputError
from graphopt.explain.listings import Entry, difference, entries
from graphopt.explain.record import Mention, Record, RecordedPass, RecordedRefusal
from graphopt.fusion.decompose import CPU_DECOMPOSITIONS, DECOMPOSITIONS
from graphopt.ir.text import quoted

_SHOWN_BETWEEN = 6


def step(record: Record, wanted: str) -> list[dict[str, Any]]:
    """The rewrites and the diff of the step with this number, or of each run of this pass."""
    stages = record.stages
    found = [
        {
            "step": stage.number,
            "pass": stage.name,
            "rewrites": [asdict(rewrite) for rewrite in stage.rewrites],
            "diff": difference(stages[index - 1].listing if index else [], stage.listing),
        }
        for index, stage in enumerate(stages)
        if wanted in (stage.name, stage.stem, str(stage.number), f"{stage.number:03}")
    ]
    if not found:
        known = ", ".join(stage.stem for stage in stages)
        raise InputError(f"there is no step {wanted!r}; those that changed something: {known}")
    return found


@dataclass(frozen=True)
class _Subject:
    """A node is followed by its original name, and an input or a weight by its value's."""

    name: str
    value: str = ""

    def among(self, found: Sequence[Entry]) -> list[Entry]:
        if self.value:
            return [entry for entry in found if self.value in entry.results]
        return [entry for entry in found if self.name in entry.origins]


def _subject(wanted: str, listed: Sequence[Sequence[Entry]]) -> _Subject:
    everything = [entry for found in listed for entry in found]
    if any(wanted in entry.origins for entry in everything):
        return _Subject(wanted)
    for entry in everything:
        for value in {wanted, f"%{quoted(wanted)}"}.intersection(entry.results):
            name = wanted.removeprefix("%")
            return _Subject(entry.origins[0]) if entry.origins else _Subject(name, value)
    names = dict.fromkeys(name for entry in listed[0] for name in entry.origins[:1])
    close = [name for name in names if wanted in name] or difflib.get_close_matches(wanted, names)
    hint = f"; did you mean {' or '.join(map(repr, close[:3]))}?" if close else ""
    raise InputError(f"no node or value is named {wanted!r}{hint}")


def _is_mentioned(entry: Entry, mention: Mention) -> bool:
    alike = entry.is_fusion or entry.op == quoted(mention.op)
    return alike and not set(mention.names).isdisjoint(entry.origins)


def _left_out(entry: Entry, record: Record) -> list[str]:
    """Why a node is in no fusion, whatever its neighbours are."""
    if entry.is_fusion:
        return []
    if entry.op not in DECOMPOSITIONS and entry.op not in CPU_DECOMPOSITIONS:
        return [f"kernels do not hold any {entry.op}"]
    alone = (refusal for refusal in record.refusals if len(refusal.nodes) == 1)
    return [each.reason for each in alone if _is_mentioned(entry, each.nodes[0])]


def _history(
    subject: _Subject, stages: Sequence[RecordedPass], listed: Sequence[Sequence[Entry]]
) -> Iterator[dict[str, Any]]:
    last: list[str] = []
    for stage, found in zip(stages, listed, strict=True):
        lines = [entry.text for entry in subject.among(found)]
        rewrites = [r for r in stage.rewrites if any(subject.name in m.names for m in r.replaced)]
        if lines != last or rewrites:
            done = [asdict(rewrite) for rewrite in rewrites]
            yield {"step": stage.number, "pass": stage.name, "rewrites": done, "lines": lines}
        last = lines


def fate(record: Record, wanted: str) -> dict[str, Any]:
    """The steps that touched a node, and the lines that stand for it after each."""
    listed = [entries(stage.listing) for stage in record.stages]
    subject = _subject(wanted, listed)
    history, left = list(_history(subject, record.stages, listed)), subject.among(listed[-1])
    heirs = ", ".join(dict.fromkeys(entry.op for entry in left))
    if not left:
        outcome = f"removed by {history[-1]['pass']}"
    elif all(entry.is_fusion for entry in left):
        outcome = f"fused into {heirs}"
    elif rewriting := [event["pass"] for event in history if event["rewrites"]]:
        outcome = f"rewritten by {rewriting[0]}, and is now part of {heirs}"
    else:
        reasons = _left_out(left[-1], record) if record.fusing and not left[-1].is_leaf else []
        outcome = ": ".join([f"left as {left[-1].op}", *reasons[:1]])
    why = next((r.reason for r in record.not_attention if subject.name in r.nodes[0].names), None)
    return {"node": subject.name, "history": history, "outcome": outcome, "not_attention": why}


class _Neighbours:
    """The last listing as a graph."""

    def __init__(self, found: Sequence[Entry]) -> None:
        makers = {(entry.scope, value): entry for entry in found for value in entry.results}
        self.sources = {
            entry: [makers[key] for v in entry.operands if (key := (entry.scope, v)) in makers]
            for entry in found
        }
        self.beside = {entry: list(sources) for entry, sources in self.sources.items()}
        for entry, sources in self.sources.items():
            for source in sources:
                self.beside[source].append(entry)

    def between(self, early: Entry, late: Entry) -> list[Entry] | None:
        """The nodes on a shortest path from one to the other, if there is a path."""
        reader, pending = {late: late}, [late]
        for entry in pending:
            for source in self.sources[entry]:
                if source not in reader:
                    reader[source] = entry
                    pending.append(source)
        if early not in reader:
            return None
        path = [reader[early]]
        while path[-1] is not late:
            path.append(reader[path[-1]])
        return path[:-1]

    def group(self, start: Entry, record: Record) -> list[Entry]:
        """The nodes that may have been in one group with this one, which then did not pay."""
        seen, members = {start}, [start]
        for entry in members if not start.is_fusion else ():
            for other in self.beside[entry]:
                if other not in seen and not other.is_fusion and not _left_out(other, record):
                    members.append(other)
                seen.add(other)
        return members


def _joins(refusal: RecordedRefusal, ours: Sequence[Entry], theirs: Sequence[Entry]) -> bool:
    def holds(group: Sequence[Entry], mention: Mention) -> bool:
        return any(_is_mentioned(entry, mention) for entry in group)

    first, last = refusal.nodes[0], refusal.nodes[-1]
    either_way = ((first, last), (last, first))
    return len(refusal.nodes) > 1 and any(
        holds(ours, a) and holds(theirs, b) for a, b in either_way
    )


def _apart(record: Record, found: Sequence[Entry], ends: dict[str, Entry]) -> list[str]:
    if own := [f"{name}: {why}" for name, end in ends.items() for why in _left_out(end, record)]:
        return own
    a, b = sorted(ends.values(), key=found.index)
    if a.scope != b.scope:
        return ["they are in different graphs"]
    graph = _Neighbours(found)
    ours, theirs = graph.group(a, record), graph.group(b, record)
    reasons = [f"{each}: {each.reason}" for each in record.refusals if _joins(each, ours, theirs)]
    between, shared = graph.between(a, b), set(graph.sources[a]) & set(graph.sources[b])
    if reasons:
        return reasons
    if between and b not in ours:
        shown = [entry.op for entry in between[:_SHOWN_BETWEEN]]
        more = [f"{len(between) - len(shown)} more"] * (len(between) > len(shown))
        return [f"they are not neighbours; between them: {', '.join(shown + more)}"]
    if between is None and b not in ours and all(entry.op == "weight" for entry in shared):
        return ["neither depends on the other, and they share no operand"]
    if record.fusing is None:
        return ["this dump does not record the reason"]
    return ["no rule forbids it, but by the cost model one kernel would not beat onnxruntime"]


def why_apart(record: Record, first: str, second: str) -> dict[str, Any]:
    listed = [entries(stage.listing) for stage in record.stages]
    subjects = [_subject(name, listed) for name in (first, second)]
    ours, theirs = (subject.among(listed[-1]) for subject in subjects)
    together = next((entry for entry in ours if entry in theirs), None)
    if together is not None:
        reasons = [f"both are in {together.op}"]
    elif not ours or not theirs:
        gone = (s.name for s, left in zip(subjects, (ours, theirs), strict=True) if not left)
        reasons = [f"{quoted(name)} was {fate(record, name)['outcome']}" for name in gone]
    elif record.fusing is False:
        reasons = ["the pass fuse did not run"]
    else:
        ends = {quoted(first): ours[-1], quoted(second): theirs[-1]}
        reasons = _apart(record, listed[-1], ends)
    return {"nodes": [first, second], "fused": together is not None, "reasons": reasons}
