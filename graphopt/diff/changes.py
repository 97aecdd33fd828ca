"""A difference, as reports show it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# In the order of a report. `--ignore` takes any of them.
KINDS = (
    "interface",
    "dim-names",
    "opset",
    "operators",
    "attributes",
    "types",
    "shapes",
    "constants",
    "weights",
    "storage",
    "fusions",
    "metadata",
)


class Magnitude(NamedTuple):
    elements: int
    changed: int
    largest: float  # of the absolute differences
    relative: float  # the norm of the difference over the norm of the old values


@dataclass(frozen=True)
class Change:
    """`summary` has no inner name in it, so that one edit to every layer is told once."""

    kind: str
    action: str
    summary: str
    at: str = ""  # the name of a node, a weight, an input or an output
    inside: str = ""  # the nested graph
    lines: Sequence[str] = ()  # each starts with "- ", "+ " or two spaces
    magnitude: Magnitude | None = None
    of_constant: bool = False  # whatever its kind, a node now gets another value from the author
