"""The build cache. Entries are named by what they are made from, and never change."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from graphopt.files import replacing


def cache_folder() -> Path:
    given = os.environ.get("GRAPHOPT_CACHE_DIR")
    return Path(given).absolute() if given else platformdirs.user_cache_path("graphopt")


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, made first if it is not there. Two runs may race: they make the same bytes."""
    if not path.exists():
        with replacing(path) as draft:
            make(draft)
    return path
