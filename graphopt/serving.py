"""Opening an optimised model with its library."""

from __future__ import annotations

import os
import struct
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from graphopt.io import runtime
from graphopt.io.reading import Source
from graphopt.ir.model import CALL_DOMAIN

_ELF_HEADER = struct.Struct("=4s36xQ10xHH")  # the magic number, and the table of sections
_domains_in: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()  # by SessionOptions


def library_path(model: Path) -> Path:
    return model.with_suffix(".so")


@cache
def _path_by_content(library: bytes) -> str:
    """A path that no other library ever has: `dlopen` knows a file by its name alone."""
    descriptor = os.memfd_create("graphopt")
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(library)
    return f"/proc/self/fd/{descriptor}"


def _is_whole(library: bytes) -> bool:
    """`dlopen` crashes the process on a file that is cut off. A linker writes the sections last."""
    if len(library) < _ELF_HEADER.size:
        return False
    magic, table, entry_bytes, entries = _ELF_HEADER.unpack_from(library)
    return bool(magic == b"\x7fELF" and table + entry_bytes * entries <= len(library))


def _register(library: Path, domain: str, options: Any) -> str | None:
    """What is wrong with the library, if it cannot serve this domain."""
    registered = _domains_in.setdefault(options, set())
    if domain in registered:  # onnxruntime refuses a second time
        return None
    if not library.is_file():
        return "is missing"
    if sys.platform != "linux":
        return "is for Linux"
    if not _is_whole(code := library.read_bytes()):
        return "is cut off, or is not a library"
    if f"{domain}\0".encode() not in code:
        return "is stale: it was built for another model"
    try:
        options.register_custom_ops_library(_path_by_content(code))
    except Exception as error:
        return f"does not load on this machine ({runtime.RuntimeFailure(error)})"
    registered.add(domain)
    return None


def load(
    path: str | os.PathLike[str],
    providers: Sequence[Any] | None = None,
    sess_options: Any = None,
    **arguments: Any,
) -> Any:
    """An onnxruntime InferenceSession for a model, with the library that lies beside it.

    The providers default to CUDA, where onnxruntime has it, and the CPU. If the library is
    missing, stale or unusable, this warns, and the model runs without its kernels. The remaining
    arguments go to InferenceSession.
    """
    import onnxruntime as ort

    options, library = sess_options or ort.SessionOptions(), library_path(Path(path))
    imported = (entry.domain for entry in Source(path).proto.opset_import)
    domain = next((name for name in imported if name.startswith(f"{CALL_DOMAIN}.")), None)
    if domain is not None and (fault := _register(library, domain, options)):
        warnings.warn(f"{library} {fault}, so {path} runs without its kernels", stacklevel=2)
    chosen = runtime.providers() if providers is None else providers
    return ort.InferenceSession(path, options, providers=chosen, **arguments)
