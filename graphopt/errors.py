"""The errors that graphopt reports to its users."""

from __future__ import annotations

import os
from typing import Any, Protocol


class Savable(Protocol):
    """A reproducer, as the caller of `optimize` sees it."""

    @property
    def nodes(self) -> int: ...

    def save(self, folder: str | os.PathLike[str]) -> str: ...


class GraphoptError(Exception):
    """Something that the user can mend; the message names the cause."""


class InputError(GraphoptError):
    """A model, a feeds file or an option is not usable."""


class BuildError(GraphoptError):
    """A compiler failed on the generated kernels."""


class VerificationError(GraphoptError):
    """The optimised model does not compute what the original does, or `strict` found no proof.

    `stats["fault"]` says which pass or fusion is wrong, and how to do without it. `reproducer`, if
    one was found, has a method `save(folder)`.
    """

    def __init__(
        self, detail: str, stats: dict[str, Any], reproducer: Savable | None = None
    ) -> None:
        is_doubt = stats.get("verification", {}).get("status") == "inconclusive"
        super().__init__(f"verification {'is inconclusive' if is_doubt else 'failed'}: {detail}")
        self.stats, self.reproducer = stats, reproducer
