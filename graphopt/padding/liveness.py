"""Which tensors have rows that nothing needs.

A row is one token of one sample. It is dead if each of its readers gives it a weight of zero, or
never takes it. What the readers leave open, such as a mask's values, a kernel finds at run time.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown
from graphopt.ir.rows import MASK_SLOTS, follow
from graphopt.ir.text import quoted
from graphopt.padding.keys import MaskedKeys, masked_keys
from graphopt.padding.readers import Reader, Rows, Tokens, sparing_readers
from graphopt.passes.attention.sizes import likely_shape
from graphopt.passes.attention.sources import is_total

_BY_MASK = ("Softmax", *MASK_SLOTS)  # of finite rows, these give a NaN only where the original does


@dataclass(frozen=True)
class Whole:
    """All the rows of a tensor are needed."""

    because: str


def _named(node: Node) -> str:
    return " ".join((node.op.name, *map(quoted, filter(None, node.origin.names[-1:]))))


@dataclass
class Liveness:
    """One sweep from the outputs up. Sizes are taken as likely, which a kernel must confirm."""

    graph: Graph
    needs: dict[Value, Rows | Whole] = field(default_factory=dict)
    readers: list[Reader] = field(default_factory=list)
    attentions: list[MaskedKeys] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.attentions = list(masked_keys(self.graph))
        fixed = {use: need for each in self.attentions for use, need in each.operands.items()}
        for value, info in zip(self.graph.outputs, self.graph.shell.output, strict=True):
            self.needs[value] = Whole(f"the output {quoted(info.name)} needs them all")
        for node in reversed(self.graph.nodes):
            if node.operands and node.out.type.values is None:
                rows, others = self._of_operands(node)
                for slot, operand in enumerate(node.operands):
                    self._demand(operand, fixed.get((node, slot), rows.get(slot)) or others)

    def _demand(self, value: Value, need: Rows | Whole) -> None:
        earlier = self.needs.setdefault(value, need)
        if isinstance(earlier, Rows) and need != earlier:
            differing = Whole(f"the result of {_named(value.node)} is read along two axes")
            self.needs[value] = need if isinstance(need, Whole) else differing

    def _of_operands(self, node: Node) -> tuple[dict[int, Rows], Whole]:
        """The operands of which only live rows are needed, and why the others are whole."""
        mixing = Whole(f"{_named(node)} needs them all")
        needs = {value: self.needs[value] for value in node.outputs if value in self.needs}
        whole = next((need for need in needs.values() if isinstance(need, Whole)), None)
        if whole is None and len(set(needs.values())) == 1:
            result, rows = next(iter(needs.items()))
            assert isinstance(rows, Rows)
            with suppress(NotKnown):
                followed = dict(_followed(result, rows))
                if is_total(node) or node.kind in _BY_MASK:
                    return followed, mixing
                return {}, Whole(f"{_named(node)} may make a NaN of a row that is skipped")
        for slot, reader in sparing_readers(node):
            self.readers.append(reader)
            return {slot: reader.rows}, mixing
        return {}, whole if whole and _keeps_rows(node) else mixing

    def rows_of(self, value: Value) -> Rows | None:
        return need if isinstance(need := self.needs.get(value), Rows) else None

    def attentions_to(self, tokens: Tokens) -> list[MaskedKeys]:
        return [each for each in self.attentions if each.keys.tokens == tokens]

    def sizes_in(self, tokens: Tokens) -> set[sc.Expr]:
        """All that the argument for these tokens has taken to be as is likely."""
        own = [v for v in self.needs if (rows := self.rows_of(v)) and rows.tokens == tokens]
        near = (each for v in own for each in (v, *v.node.operands) if each.type.values is None)
        return {size for value in near for size in value.shape or ()}


def _followed(result: Value, rows: Rows) -> Iterator[tuple[int, Rows]]:
    tokens = follow(result, rows.token, likely_shape)
    batches = follow(result, rows.batch, likely_shape) if rows.batch else {}
    for slot, token in tokens.items():
        own = Rows(batches.get(slot), token)
        if own.tokens == rows.tokens and own.fit(likely_shape(result.node.operands[slot])):
            yield slot, own


def _keeps_rows(node: Node) -> bool:
    """Whether the cause for which its result is whole is the cause for its operands too."""
    if node.out.shape is None or node.operand(0).shape is None:
        return False
    given, made = (sc.product(likely_shape(value)).free for value in (node.operand(0), node.out))
    return given <= made and (is_total(node) or node.kind in _BY_MASK)
