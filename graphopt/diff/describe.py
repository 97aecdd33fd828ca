"""Steps in a few words."""

from __future__ import annotations

import re
from collections.abc import Sequence

from graphopt.diff.outline import GRAPH, NAME, SCOPE, Constant, Step
from graphopt.ir.dtypes import UNKNOWN
from graphopt.ir.node import Value

_NAMED = 4
_OPERANDS = 8
_DIGEST = re.compile(r"(#[0-9a-f]{8})[0-9a-f]{24}$")
_ITEM = re.compile(r'(?:"(?:\\.|[^"\\])*"|\[[^]]*]|\{[^}]*}|[^,])+')
_WHOLE_LIST, _SHOWN_ITEMS = 48, 3  # in characters, and in items


def constant(leaf: Constant) -> str:
    return _DIGEST.sub(r"\1", leaf.word)


def _items(word: str) -> list[str]:
    return _ITEM.findall(word[1:-1]) if word.startswith("[") else []


def attribute(word: str, start: int = 0) -> str:
    """A long list is shown by a few items, from `start` on, and a longer one by its digest."""
    items, end = _items(word), start + _SHOWN_ITEMS
    if len(word) <= _WHOLE_LIST or len(items) <= _SHOWN_ITEMS:
        return _DIGEST.sub(r"\1", word)
    shown = [*["..."] * (start > 0), *items[start:end], *["..."] * (end < len(items))]
    return f"[{','.join(shown)}] ({len(items)} items)"


def contrasted(was: str, now: str) -> tuple[str, str]:
    """Two values of an attribute, shortened so that their first difference shows."""
    pairs = list(zip(_items(was), _items(now), strict=False))
    start = next((i for i, (x, y) in enumerate(pairs) if x != y), max(len(pairs) - 1, 0))
    return attribute(was, start), attribute(now, start)


def operand(value: Value) -> str:
    node = value.node
    if isinstance(node, Step):
        return (node.attributes.get(NAME) or title(node)) + (f".{value.slot}" if value.slot else "")
    if not isinstance(node, Constant):
        return "_"
    if node.content.startswith("#"):
        return node.type
    return f"[{node.content[1:-1]}]" if node.dims else node.content[1:-1]


def title(step: Step) -> str:
    if step.kind == GRAPH:
        return str(step.attributes.get(SCOPE, "")).rpartition("/")[2]
    return step.kind.removeprefix("@")


def call(step: Step) -> str:
    operands = list(map(operand, step.operands[:_OPERANDS]))
    operands += ["..."] * (len(step.operands) > _OPERANDS)
    attributes = [f"{k}={attribute(word)}" for k, word in step.attributes.items() if k[0] != "@"]
    named = f" {step.attributes[NAME]}" if step.is_port else ""
    if not operands and not attributes:
        return f"{title(step)}{named}"
    return f"{title(step)}{named}({', '.join(operands + attributes)})"


def operators(steps: Sequence[Step]) -> str:
    names = " ".join(map(title, steps[:_NAMED]))
    return names if len(steps) <= _NAMED else f"{len(steps):,} nodes ({names} ...)"


def marked(sign: str, lines: Sequence[str]) -> list[str]:
    return [f"{sign} {line}" for line in lines]


def result_lines(a: Step, b: Step) -> list[str]:
    was, now = _result_type(a), _result_type(b)
    return [f"- result {was}", f"+ result {now}"] if was and now and was != now else []


def _result_type(step: Step) -> str:
    """Inferred types only illustrate a change. What counts as one never depends on them."""
    if step.original is None or step.inside:
        return ""
    type = step.original.out.type
    if type.dtype is UNKNOWN or type.shape is None:
        return ""
    return f"{type.dtype}[{','.join(str(dim) if dim.is_const else '?' for dim in type.shape)}]"
