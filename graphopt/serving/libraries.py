"""Finding a model's library, and telling whether it can be loaded."""

from __future__ import annotations

import hashlib
import os
import re
import struct
import sys
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from graphopt.platforms import host, library_paths
from graphopt.serving.header import read_header

FOLDER_LIBRARY = "graphopt"  # the stem of the one that serves all the models in a folder
LIBRARY_KEY = "graphopt.library"  # in such a model's metadata: the way up to it
_REFERENCE = re.compile(rf"(\.\./)*{FOLDER_LIBRARY}")
_ELF_HEADER = struct.Struct("=4s36xQ10xHH")  # the magic number, and the table of sections
_FAULTS = {
    "missing": "is missing",
    "damaged": "is cut off, or is not a library",
    "stale": "is stale: it was built for another model",
}


def library_reference(name: Path) -> dict[str, str]:
    """The metadata of a model that has this path within a folder."""
    return {LIBRARY_KEY: "../" * len(name.parent.parts) + FOLDER_LIBRARY}


def library_path(model: Path, metadata: Mapping[str, str]) -> Path:
    """Where this machine's library for a model is, or should be."""
    if _REFERENCE.fullmatch(reference := metadata.get(LIBRARY_KEY, "")):
        model = model.parent / reference
    among_several = host().library_path(model, among_several=True)
    return among_several if among_several.is_file() else host().library_path(model)


@cache
def _path_by_content(library: bytes) -> Path:
    """A path that no other library ever has: a loader knows a file by its name alone."""
    if sys.platform != "linux":  # where each user has a temporary folder of their own
        name = f"graphopt-{hashlib.sha256(library).hexdigest()[:32]}{host().suffix}"
        path = Path(tempfile.gettempdir(), name)
        if not path.exists() or path.read_bytes() != library:
            with tempfile.NamedTemporaryFile(delete=False) as draft:
                draft.write(library)
            Path(draft.name).replace(path)
        return path
    descriptor = os.memfd_create("graphopt")  # a server may have no folder that it can write
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(library)
    return Path(f"/proc/self/fd/{descriptor}")


def _is_whole(library: bytes) -> bool:
    """Linux crashes on loading a file that is cut off. A linker writes the sections last."""
    if host().suffix != ".so":
        return True
    if len(library) < _ELF_HEADER.size:
        return False
    magic, table, entry_bytes, entries = _ELF_HEADER.unpack_from(library)
    return bool(magic == b"\x7fELF" and table + entry_bytes * entries <= len(library))


def read_library(library: Path, domain: str) -> tuple[str, bytes]:
    """Whether it is "present", "missing", "damaged" or "stale"; and its bytes."""
    if not library.is_file():
        return "missing", b""
    if not _is_whole(code := library.read_bytes()):
        return "damaged", code
    return "present" if f"{domain}\0".encode() in code else "stale", code


def without_kernels(model: Path, library: Path, fault: str) -> str:
    return f"{library} {fault}, so {model} runs without its kernels"


def find_library(model: Path, complaints: list[str]) -> Path | None:
    """A path from which to load the model's kernels. If it has some but they cannot be had, why."""
    header = read_header(model)
    stored = library_path(model, header.metadata)
    return loadable(model, stored, header.domain, complaints) if header.domain else None


def loadable(model: Path, library: Path, domain: str, complaints: list[str]) -> Path | None:
    state, code = read_library(library, domain)
    if state == "present":
        return _path_by_content(code)
    fault = _FAULTS[state]
    if state == "missing" and (others := [p.name for p in library_paths(library) if p.exists()]):
        fault += f" (there is {', '.join(others)}, but this machine is {host().name})"
    complaints.append(without_kernels(model, library, fault))
    return None
