"""The tables of inference rules, by operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from graphopt.ir.node import Node
from graphopt.ir.types import Type

Rule = TypeVar("Rule")


class Table(dict[str, Rule], Generic[Rule]):
    def on(self, *kinds: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(kinds, rule))
            return rule

        return register


TYPE_RULES: Table[Callable[[Node], Type | Sequence[Type]]] = Table()
