"""`graphopt.enable`: the libraries, for the sessions that other packages make."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from graphopt.errors import InputError
from graphopt.ledger import FOLDER_LEDGER, ORIGINALS, fingerprint, read_ledger
from graphopt.serving.header import read_header
from graphopt.serving.sessions import is_registered, register_library, with_cuda_options

_FROM_BYTES = (
    "a model that is opened from bytes has no library beside it, so it runs without its kernels"
)
_active: list[Enabled] = []


class Enabled:
    """It lasts until `disable`, or the end of its `with`. `replacements` are by fingerprint."""

    def __init__(self, replacements: Mapping[str, Path]) -> None:
        self.replacements = replacements

    def disable(self) -> None:
        if self in _active:
            _active.remove(self)

    def __enter__(self) -> Enabled:
        return self

    def __exit__(self, *_: object) -> None:
        self.disable()


def enable(*folders: str | os.PathLike[str]) -> Enabled:
    """From now on, any InferenceSession of an optimised model gets its library and its options.

    The `folders` are results of `optimize`. A session of one of their originals, wherever that
    lies, opens the optimised model instead.
    """
    replacements: dict[str, Path] = {}
    for folder in map(Path, folders):
        originals = read_ledger(folder / FOLDER_LEDGER).get(ORIGINALS)
        if not isinstance(originals, dict):
            raise InputError(f"{folder} is not what this release's `optimize` makes of a folder")
        replacements |= {key: folder.absolute() / name for key, name in originals.items()}
    _install()
    _active.append(enabled := Enabled(replacements))
    return enabled


def _replacement(model: Path | bytes) -> Path | bytes:
    known = {key: path for each in _active for key, path in each.replacements.items()}
    size = len(model) if isinstance(model, bytes) else model.stat().st_size
    may_be_known = any(key.startswith(f"{size}:") for key in known)
    return known.get(fingerprint(model), model) if may_be_known else model


@functools.cache
def _install() -> None:
    """On the class itself, since a package may have imported it already."""
    import onnxruntime as ort

    plain: Callable[..., None] = ort.InferenceSession.__init__

    @functools.wraps(plain)
    def with_library(
        session: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **arguments: Any,
    ) -> None:
        given = path_or_bytes, sess_options, providers, provider_options
        plain(session, *(_completed(*given) if _active else given), **arguments)

    ort.InferenceSession.__init__ = with_library


def _completed(*given: Any) -> tuple[Any, ...]:
    """The arguments of a session. What is not one of our models is onnxruntime's to judge."""
    import onnxruntime as ort

    opened, options, providers, provider_options = given
    try:
        model = _replacement(opened if isinstance(opened, bytes) else Path(opened))
        header = read_header(model)
    except (ImportError, InputError, OSError, TypeError):
        return given
    if isinstance(model, bytes):
        if header.domain and not (options and is_registered(options, header)):
            warnings.warn(_FROM_BYTES, stacklevel=3)
        return given
    if header.domain:
        options = options or ort.SessionOptions()
        for complaint in register_library(model, header, options, providers):
            warnings.warn(complaint, stacklevel=3)
        if providers:
            providers, provider_options = (
                with_cuda_options(header, providers, provider_options or None),
                None,
            )
    return str(model), options, providers, provider_options
