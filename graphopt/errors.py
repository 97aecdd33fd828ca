"""The errors that graphopt reports to its users."""

from typing import Any


class GraphoptError(Exception):
    """Something that the user can mend; the message names the cause."""


class InputError(GraphoptError):
    """A model, a feeds file or an option is not usable."""


class BuildError(GraphoptError):
    """A compiler failed on the generated kernels."""


class VerificationError(GraphoptError):
    """The optimised model does not compute what the original does."""

    def __init__(self, detail: str, stats: dict[str, Any]) -> None:
        super().__init__(f"verification failed: {detail}")
        self.stats = stats
