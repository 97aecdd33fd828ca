"""The build cache. Entries are named by what they are made from, and never change."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from graphopt.errors import BuildError
from graphopt.files import replacing, staging_beside, sweep

MAX_BYTES = 2 << 30
MAX_IDLE_DAYS = 30
_DAY = 24 * 60 * 60
_SHELVES = ("kernels", "libraries", "runtime", "tuning")
_ENTRY = re.compile(r"[0-9a-f]{12,32}(\.o|\.so|\.dll|\.dylib|\.json)?")


def cache_folder() -> Path:
    given = os.environ.get("GRAPHOPT_CACHE_DIR")
    return Path(given).absolute() if given else platformdirs.user_cache_path("graphopt")


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, made first if it is not there. Two runs may race: they make the same bytes."""
    with suppress(OSError):  # a cache that is filled need not be writable
        os.utime(path)
    if not path.exists():
        try:
            with replacing(path) as draft:
                make(draft)
        except OSError as error:
            hint = "GRAPHOPT_CACHE_DIR puts the cache elsewhere"
            raise BuildError(f"the build cache cannot be filled: {error}; {hint}") from None
    return path


def prune() -> None:
    """Once a day, remove the entries that are long unused, and the oldest of a cache too large.

    Whatever was used in the last day stays: another run, or a Result, may be counting on it.
    """
    stamp, now = cache_folder() / "pruned", time.time()
    with suppress(OSError):  # another run is pruning too, or the cache is not ours to change
        if stamp.exists() and now - stamp.stat().st_mtime < _DAY:
            return
        stamp.touch()
        total = 0
        for used, size, entry in sorted(_entries(), reverse=True):
            total += size
            if now - used > (_DAY if total > MAX_BYTES else MAX_IDLE_DAYS * _DAY):
                with staging_beside(entry) as folder:  # so that it goes whole
                    entry.rename(folder / entry.name)


def _entries() -> Iterator[tuple[float, int, Path]]:
    """When each was last used, its size, and its path."""
    for shelf in (cache_folder() / name for name in _SHELVES):
        sweep(shelf)
        for entry in filter(lambda path: _ENTRY.fullmatch(path.name), shelf.glob("*")):
            found = [path.stat() for path in (entry, *entry.rglob("*"))]
            yield max(s.st_mtime for s in found), sum(s.st_size for s in found), entry
