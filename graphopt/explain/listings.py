"""Reading listings back, and comparing two of them."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_STRING = r'"(?:[^"\\]|\\.)*"'
_NAME = rf"(?:{_STRING}|[\w./:-]+)"
_VALUE = rf"%{_NAME}(?:~\d+)?"
_CODE = rf'(?:{_STRING}|[^"])*?'
_NODE = re.compile(rf"( *)(%{_CODE}) = ({_NAME})\(({_CODE})\)(?:  # (.*))?")
_LEAF = re.compile(rf"( *)(input|capture|weight) ({_VALUE}): .*")
_BODY = re.compile(rf"( +){_NAME}:")
_KERNEL = re.compile(r"\w+_[0-9a-f]{16}")
_CONTEXT_LINES = 2


def names_in(text: str) -> list[str]:
    """The words of a text that `quoted` wrote."""
    return [json.loads(name) if name[0] == '"' else name for name in re.findall(_NAME, text)]


@dataclass(frozen=True, eq=False)
class Entry:
    """A node as a listing has it. `scope` tells its graph from the other ones."""

    text: str
    op: str
    results: Sequence[str]
    operands: Sequence[str] = ()
    origins: Sequence[str] = ()
    scope: int = 0

    @property
    def is_fusion(self) -> bool:
        return bool(_KERNEL.fullmatch(self.op))

    @property
    def is_leaf(self) -> bool:
        return not self.text.startswith("%")


def entries(lines: Sequence[str]) -> list[Entry]:
    found, scopes = [], {0: 0}  # by indentation
    for number, line in enumerate(lines, 1):
        if node := _NODE.fullmatch(line):
            results = filter(None, re.findall(rf"({_VALUE}): |{_STRING}", node[2]))
            operands = filter(None, re.findall(rf"({_VALUE})|{_STRING}", node[4]))
            origins, scope = names_in(node[5] or ""), scopes.get(len(node[1]), 0)
            found.append(Entry(line.strip(), node[3], [*results], [*operands], origins, scope))
        elif leaf := _LEAF.fullmatch(line):
            found.append(Entry(line.strip(), leaf[2], [leaf[3]], scope=scopes.get(len(leaf[1]), 0)))
        elif body := _BODY.fullmatch(line):
            scopes[len(body[1]) + 2] = number
    return found


def _edits(before: Sequence[str], after: Sequence[str]) -> Iterator[str]:
    """Listings keep their order, so one sweep does. difflib is quadratic on many small edits."""
    coming, position = Counter(after), 0
    for line in before:
        while coming[line] and after[position] != line:
            coming[after[position]] -= 1
            yield f"+{after[position]}"
            position += 1
        yield f" {line}" if coming[line] else f"-{line}"
        if coming[line]:
            coming[line] -= 1
            position += 1
    yield from (f"+{line}" for line in after[position:])


def difference(before: Sequence[str], after: Sequence[str]) -> list[str]:
    """Lines that start with "-", "+" or a space, and "..." where some are left out."""
    edits = list(_edits(before, after))
    shown: list[str] = []
    for index, line in enumerate(edits):
        near = edits[max(index - _CONTEXT_LINES, 0) : index + _CONTEXT_LINES + 1]
        if any(each[0] != " " for each in near):
            shown.append(line)
        elif shown and shown[-1] != "...":
            shown.append("...")
    return shown
