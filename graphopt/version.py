"""The release, and the versions of what graphopt stores."""

import hashlib
from functools import cache
from pathlib import Path

VERSION = "0.1.0"
FORMAT_VERSION = 1  # of optimised models, kernel manifests, reproducers and `--json`
DUMP_FORMAT_VERSION = 2


@cache
def generator_digest() -> str:
    """Changes with any of the code that decides what a kernel is."""
    package, state = Path(__file__).parent, hashlib.sha256()
    for folder in ("ir", "fusion", "gpu", "cpu", "library"):
        for path in sorted((package / folder).rglob("*")):
            if path.suffix in (".py", ".h", ".cc", ".cuh"):
                state.update(path.read_bytes())
    return state.hexdigest()[:16]
