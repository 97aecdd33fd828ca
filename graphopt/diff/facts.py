"""Changes outside the graph: to the interface, the opsets and the metadata."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from graphopt.diff.changes import Change

if TYPE_CHECKING:
    from graphopt.diff.outline import Facts

_KINDS = {
    "input": "interface",
    "output": "interface",
    "version": "opset",
    "opset": "opset",
    "function": "operators",
    "metadata": "metadata",
}
_DIM_NAME = re.compile(r'(?<=[\[,])("(\\.|[^"\\])*"|[A-Za-z_/][\w./:-]*)(?=[,\]])')


def fact_changes(old: Facts, new: Facts, sections: Iterable[str] = _KINDS) -> Iterator[Change]:
    for section in sections:
        before, after, kind = old[section], new[section], _KINDS[section]
        for name in {**before, **after}:
            was, now = before.get(name), after.get(name)
            if was == now:
                continue
            action = "added" if was is None else "removed" if now is None else "changed"
            lines = [f"{sign} {word}" for sign, word in (("-", was), ("+", now)) if word]
            subject = "IR version" if section == "version" else f"{section} {name}"
            exact = _kind_of_retyping(was, now) if kind == "interface" and was and now else kind
            yield Change(exact, action, f"{subject} {action}", lines=lines)
        # Callers bind inputs and read outputs by position too.
        orders = [name for name in before if name in after], [n for n in after if n in before]
        if kind == "interface" and orders[0] != orders[1]:
            lines = [f"{sign} {', '.join(order)}" for sign, order in zip("-+", orders, strict=True)]
            yield Change(kind, "reordered", f"{section}s reordered", lines=lines)


def _kind_of_retyping(was: str, now: str) -> str:
    before, after = (_DIM_NAME.sub("?", type) for type in (was, now))
    if before == after:
        return "dim-names"
    same_elements = re.sub(r"\[.*\]", "", before) == re.sub(r"\[.*\]", "", after)
    return "shapes" if same_elements else "interface"
