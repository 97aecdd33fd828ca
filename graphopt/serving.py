"""Opening an optimised model with its library."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from graphopt.io import runtime
from graphopt.io.reading import Source
from graphopt.ir.model import CALL_DOMAIN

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


def load(
    path: str | os.PathLike[str],
    providers: Sequence[Any] | None = None,
    sess_options: Any = None,
    **arguments: Any,
) -> Any:
    """An onnxruntime InferenceSession for a model, with the library that lies beside it.

    The providers default to CUDA, where onnxruntime has it, and the CPU. If the library is
    missing or was built for another model, this warns, and the model runs without its kernels.
    The remaining arguments go to InferenceSession.
    """
    import onnxruntime as ort

    options, library = sess_options or ort.SessionOptions(), library_path(Path(path))
    imported = (entry.domain for entry in Source(path).proto.opset_import)
    domain = next((name for name in imported if name.startswith(f"{CALL_DOMAIN}.")), None)
    if domain is not None:
        code = library.read_bytes() if library.is_file() else None
        registered = _domains_in.setdefault(options, set())
        if code is None or f"{domain}\0".encode() not in code:
            fault = "is missing" if code is None else "is stale: it was built for another model"
            warnings.warn(f"{library} {fault}, so {path} runs without its kernels", stacklevel=2)
        elif domain not in registered:  # onnxruntime refuses a second time
            options.register_custom_ops_library(_path_by_content(code))
            registered.add(domain)
    chosen = runtime.providers() if providers is None else providers
    return ort.InferenceSession(path, options, providers=chosen, **arguments)
