"""A comparison for a terminal, for a pull request, and as JSON."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.filesize import decimal

from graphopt.diff import words
from graphopt.diff.budgets import Spending
from graphopt.diff.changes import KINDS, Change, Magnitude
from graphopt.diff.comparison import Comparison
from graphopt.diff.outline import Outline
from graphopt.explain.wording import counted
from graphopt.version import FORMAT_VERSION

_SHOWN_CHANGES = 6  # of each kind
_SHOWN_LINES = 5  # removed, and as many added
_SHOWN_NAMES = 8
_SHOWN_CHARACTERS = 300
_MARKDOWN_CHARACTERS = 60_000  # GitHub refuses a comment of more than 65,536
_STYLES = {"-": "red", "+": "green"}


def _moved(magnitude: Magnitude) -> str:
    return (
        f"{magnitude.changed:,} of {magnitude.elements:,} elements, by up to"
        f" {magnitude.largest:.3g}; relative change {magnitude.relative:.3g}"
    )


@dataclass(frozen=True)
class Report:
    comparison: Comparison
    verdicts: Sequence[Spending]
    complete: bool  # or else with like changes told once, and long lists cut short

    @property
    def passed(self) -> bool:
        """With budgets, they alone decide."""
        if self.verdicts:
            return all(verdict.held for verdict in self.verdicts)
        return not self.comparison.changes

    def show(self) -> None:
        console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        for title, lines in self._sections():
            console.print(title, style="bold")
            for line in lines:
                # A pipe gets whole lines, for grep.
                hanging = " " * (len(line) - len(line.lstrip("+- ")) + 2)
                parts = [line]
                if console.is_terminal:
                    parts = textwrap.wrap(
                        line, console.width, subsequent_indent=hanging, break_on_hyphens=False
                    )
                console.print("\n".join(parts), style=_STYLES.get(line[0]))
            console.print()
        console.print(self._headline(), style="bold green" if self.passed else "bold red")

    def markdown(self) -> str:
        """All that comes from a model is inside a fence, on lines that cannot close it."""
        parts, room = [f"### graphopt diff\n\n**{self._headline()}**"], _MARKDOWN_CHARACTERS
        for title, lines in self._sections():
            text = "\n".join(lines)
            if len(text) > room and not self.complete:
                text = text[: max(room, 0)].rpartition("\n")[0] + "\n  ..."
            room -= len(text)
            parts.append(f"#### {title}\n\n```diff\n{text}\n```")
        return "\n\n".join(parts)

    def json(self) -> dict[str, Any]:
        comparison = self.comparison
        return {
            "format": FORMAT_VERSION,
            "same": not comparison.changes,
            "passed": self.passed,
            "old": _totals(comparison.old),
            "new": _totals(comparison.new),
            "changes": list(map(_as_json, comparison.changes)),
            "ignored": Counter(change.kind for change in comparison.ignored),
            "budgets": [{**verdict._asdict(), "held": verdict.held} for verdict in self.verdicts],
        }

    def _headline(self) -> str:
        changes, ignored = self.comparison.changes, self.comparison.ignored
        text = counted(len(changes), "change") if changes else "No changes"
        if ignored:
            text += f", {len(ignored):,} ignored"
        if over := sum(not verdict.held for verdict in self.verdicts):
            return f"{text}; {counted(over, 'budget')} exceeded."
        return f"{text}; within budget." if self.verdicts else f"{text}."

    def _sections(self) -> Iterator[tuple[str, list[str]]]:
        changes = self.comparison.changes
        sections = [
            (kind.capitalize(), self._changes([c for c in changes if c.kind == kind]))
            for kind in KINDS
        ]
        sections += [("Totals", self._totals()), ("Budgets", self._budgets())]
        for title, lines in sections:
            if shown := [words.readable(self._clipped(line)) for line in lines]:
                yield title, shown

    def _clipped(self, line: str) -> str:
        fits = self.complete or len(line) <= _SHOWN_CHARACTERS
        return line if fits else f"{line[:_SHOWN_CHARACTERS]}..."

    def _some(self, items: Sequence[str]) -> str:
        if self.complete or len(items) <= _SHOWN_NAMES:
            return ", ".join(items)
        return f"{', '.join(items[:_SHOWN_NAMES])} and {len(items) - _SHOWN_NAMES:,} more"

    def _changes(self, changes: list[Change]) -> Iterator[str]:
        # The weights that moved most come first.
        changes.sort(key=lambda change: -change.magnitude.relative if change.magnitude else 0)
        alike: dict[object, list[Change]] = {}
        for index, change in enumerate(changes):
            alike.setdefault(index if self.complete else change.summary, []).append(change)
        groups = list(alike.values())
        shown = groups if self.complete else groups[:_SHOWN_CHANGES]
        for group in shown:
            yield from self._change(group[0], len(group))
        if left := len(changes) - sum(map(len, shown)):
            yield f"  and {left:,} more; --all lists them"

    def _change(self, change: Change, count: int) -> Iterator[str]:
        yield f"  {change.summary}" + f"  ({count:,} times)" * (count > 1)
        if change.at:
            which = "" if count == 1 else "most " if change.magnitude else "first "
            yield f"    {which}at {words.name(change.at)}"
        if change.inside:
            yield f"    in {change.inside}"
        if change.magnitude:
            yield f"    {_moved(change.magnitude)}"
        lines = change.lines if self.complete else list(_abridged(change.lines))
        yield from (f"{line[0]}     {line[2:]}" for line in lines)

    def _totals(self) -> Iterator[str]:
        if not self.comparison.changes:
            return
        old, new = self.comparison.old, self.comparison.new
        if old.node_count != new.node_count:
            yield f"  nodes      {old.node_count:,} -> {new.node_count:,}"
        if len(old.fusions) != len(new.fusions):
            yield f"  fusions    {len(old.fusions):,} -> {len(new.fusions):,}"
        for device, kernels in old.device_kernels.items():
            if len(kernels) != len(heirs := new.device_kernels.get(device, kernels)):
                yield f"  {device.upper()} only   {len(kernels):,} -> {len(heirs):,}"
        if (was := decimal(old.weight_bytes)) != (now := decimal(new.weight_bytes)):
            yield f"  weights    {was} -> {now}"
        growth = new.operators.copy()
        growth.subtract(old.operators)
        ranked = sorted(growth.items(), key=lambda item: (-abs(item[1]), item[0]))
        if moved := [f"{name} {count:+,}" for name, count in ranked if count]:
            yield f"  operators  {self._some(moved)}"

    def _budgets(self) -> Iterator[str]:
        for verdict in self.verdicts:
            state = "+ held    " if verdict.held else "- exceeded"
            yield f"{state}  {verdict.name}: {verdict.value:,}, limit {verdict.limit:,}"
            if not verdict.held and verdict.offences:
                yield f"    {self._some(list(dict.fromkeys(verdict.offences)))}"


def _abridged(lines: Sequence[str]) -> Iterator[str]:
    """Long runs of removed or added lines, cut short."""
    totals, seen = Counter(line[0] for line in lines), Counter[str]()
    for line in lines:
        sign = line[0]
        seen[sign] += 1
        if totals[sign] <= _SHOWN_LINES + 1 or seen[sign] <= _SHOWN_LINES:
            yield line
        elif seen[sign] == totals[sign]:
            yield f"{sign} and {totals[sign] - _SHOWN_LINES:,} more"


def _totals(outline: Outline) -> dict[str, Any]:
    return {
        "nodes": outline.node_count,
        "fusions": len(outline.fusions),
        "weight_bytes": outline.weight_bytes,
        "stored_bytes": outline.stored_bytes,
        "device_kernels": {device: len(each) for device, each in outline.device_kernels.items()},
        "operators": dict(sorted(outline.operators.items())),
    }


def _as_json(change: Change) -> dict[str, Any]:
    sizes = change.magnitude._asdict() if change.magnitude else {}
    return {
        "kind": change.kind,
        "action": change.action,
        "summary": words.readable(change.summary),
        "at": change.at or None,
        "inside": words.readable(change.inside) or None,
        "lines": list(map(words.readable, change.lines)),
        # JSON has no infinity.
        "magnitude": {k: v if math.isfinite(v) else None for k, v in sizes.items()} or None,
    }
