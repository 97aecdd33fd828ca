"""Steps in a few words."""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.diff.outline import GRAPH, NAME, SCOPE, Constant, Step
from graphopt.ir.node import Value

_NAMED = 4
_OPERANDS = 8
_DIGEST = 8


def constant(leaf: Constant) -> str:
    if leaf.content.startswith("#"):
        return leaf.type + leaf.content[: 1 + _DIGEST]
    return leaf.word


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
    attributes = [f"{key}={word}" for key, word in step.attributes.items() if key[0] != "@"]
    named = f" {step.attributes[NAME]}" if step.is_port else ""
    if not operands and not attributes:
        return f"{title(step)}{named}"
    return f"{title(step)}{named}({', '.join(operands + attributes)})"


def operators(steps: Sequence[Step]) -> str:
    names = " ".join(map(title, steps[:_NAMED]))
    return names if len(steps) <= _NAMED else f"{len(steps):,} nodes ({names} ...)"


def marked(sign: str, lines: Sequence[str]) -> list[str]:
    return [f"{sign} {line}" for line in lines]
