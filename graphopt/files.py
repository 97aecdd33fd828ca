"""Files that appear whole or not at all."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staging_beside(path: Path) -> Iterator[Path]:
    """A folder on the file system of `path`, from which files can be renamed into place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".graphopt-", dir=path.parent) as folder:
        yield Path(folder)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write, which becomes `path` if the block ends well."""
    with staging_beside(path) as folder:
        yield folder / path.name
        (folder / path.name).replace(path)
