"""The record of a run: what a dump folder holds, and what the report and `inspect` show."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphopt.ir.node import Node
from graphopt.ir.text import quoted


@dataclass(frozen=True)
class Mention:
    """A node, by its operator and the original nodes that it stands for."""

    op: str
    names: Sequence[str]

    @staticmethod
    def of(node: Node) -> Mention:
        op = "constant" if node.tensor is not None else node.op.name
        return Mention(op, [name for name in node.origin.names if name])

    def __str__(self) -> str:
        return " ".join(map(quoted, (self.op, *self.names)))


@dataclass(frozen=True)
class RecordedRewrite:
    """`replaced` ends with the node that the rule matched. `by` are values of the next listing."""

    rule: str
    replaced: Sequence[Mention]
    by: Sequence[str] = ()

    def lines(self) -> list[str]:
        replaced = (f"  - {mention}" for mention in self.replaced)
        return [self.rule, *replaced, *(f"  + {value}" for value in self.by)]


@dataclass(frozen=True)
class RecordedRefusal:
    """Why one node is in no fusion or no attention, or why two nodes' groups are not one."""

    reason: str
    nodes: Sequence[Mention]

    def __str__(self) -> str:
        return " with ".join(map(str, self.nodes))


@dataclass(frozen=True)
class RecordedPass:
    """A pass that changed something, and the listing after it, without hashes."""

    number: int
    name: str
    nodes: int
    seconds: float | None
    rewrites: Sequence[RecordedRewrite]
    listing: Sequence[str]

    @property
    def stem(self) -> str:
        return f"{self.number:03}-{self.name}"


@dataclass
class Record:
    """`stats` is what `optimize --json` prints. `fusing` is whether fusion was tried, if known."""

    stages: list[RecordedPass] = field(default_factory=list)
    refusals: list[RecordedRefusal] = field(default_factory=list)
    fusing: bool | None = None
    stats: dict[str, Any] = field(default_factory=dict)
    not_attention: list[RecordedRefusal] = field(default_factory=list)


def by_reason(refusals: Iterable[RecordedRefusal]) -> dict[str, list[RecordedRefusal]]:
    """The commonest reason first."""
    groups: dict[str, list[RecordedRefusal]] = {}
    for refusal in refusals:
        groups.setdefault(refusal.reason, []).append(refusal)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))
