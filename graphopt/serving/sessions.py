"""Making a session with a model's library, and asking a session what it got."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphopt.io import runtime
from graphopt.serving.cuda import cuda_options
from graphopt.serving.header import Header, read_header
from graphopt.serving.libraries import library_path, loadable, without_kernels

_HOST_PROVIDERS = {runtime.CPU, "AzureExecutionProvider"}  # Azure's takes no node of a model


def _setting(options: Any, key: str) -> str | None:
    with suppress(RuntimeError):
        return str(options.get_session_config_entry(key))
    return None


def _name_of(provider: Any) -> str:
    return str(provider[0] if isinstance(provider, tuple) else provider)


def _declare(options: Any, providers: Sequence[Any] | None) -> None:
    """Whether CUDA will start is left to the library, which asks the driver."""
    import onnxruntime as ort

    others = set(map(_name_of, providers or ())) & set(ort.get_available_providers())
    others -= _HOST_PROVIDERS
    has_plugins = not providers and getattr(options, "has_providers", bool)()
    if others != {runtime.CUDA}:
        runtime.declare_cpu_only(options, not others and not has_plugins)


def is_registered(options: Any, header: Header) -> bool:
    """A library notes its domain in the options."""
    return bool(header.domain and _setting(options, header.domain))


def register_library(
    path: Path, header: Header, options: Any, providers: Sequence[Any] | None
) -> list[str]:
    """For a session that these options and providers are about to make. It gives any complaints."""
    complaints: list[str] = []
    if header.domain is None or is_registered(options, header):  # onnxruntime refuses it twice
        return complaints
    _declare(options, providers)
    stored = library_path(path, header.metadata)
    if library := loadable(path, stored, header.domain, complaints):
        try:
            options.register_custom_ops_library(str(library))
        except Exception as error:
            fault = f"does not load on this machine ({runtime.RuntimeFailure(error)})"
            return [without_kernels(path, stored, fault)]
        if not _setting(options, header.domain):  # it found no use for its kernels, or is old
            options.add_session_config_entry(header.domain, "tried")
    return complaints


def with_cuda_options(
    header: Header, providers: Sequence[Any], apart: Sequence[Any] | None
) -> list[Any]:
    """The providers, with the options that were given `apart` from them, and CUDA's defaults."""

    def completed(provider: Any) -> Any:
        name, options = provider if isinstance(provider, tuple) else (provider, {})
        defaults: Mapping[str, str] = cuda_options(header.inputs) if name == runtime.CUDA else {}
        return (name, {**defaults, **options}) if name == runtime.CUDA else provider

    return list(map(completed, providers if apart is None else zip(providers, apart, strict=True)))


def load(
    path: str | os.PathLike[str],
    providers: Sequence[Any] | None = None,
    sess_options: Any = None,
    **arguments: Any,
) -> Any:
    """An onnxruntime InferenceSession for a model, with the library that lies beside it.

    The providers default to CUDA, where onnxruntime has it, and the CPU. CUDA is kept from
    stalling on new shapes, unless the caller has chosen its attention kernels. If the library is
    missing, stale or unusable, this warns, and the model runs without its kernels. The remaining
    arguments go to InferenceSession.
    """
    import onnxruntime as ort

    options = sess_options or ort.SessionOptions()
    chosen = runtime.providers() if providers is None else providers
    model = runtime.openable(Path(path), options)
    header = read_header(model)
    complaints = register_library(Path(path), header, options, chosen)
    for complaint in (*runtime.installation_warnings(), *complaints):
        warnings.warn(complaint, stacklevel=2)
    chosen = with_cuda_options(header, chosen, arguments.pop("provider_options", None))
    return ort.InferenceSession(model, options, providers=chosen, **arguments)


@dataclass(frozen=True)
class KernelUse:
    """`plan` is "cpu" or "cuda" if the session has that device's own kernels, or else "shared".

    `left_out` counts the CPU's own kernels that this `instruction_set` leaves to onnxruntime.
    """

    plan: str
    instruction_set: str
    left_out: int


def kernels_in_use(session: Any) -> KernelUse | None:
    """Which kernels a session got, however it was made. None if it got none.

    A library from a release that did not report this gives None too.
    """
    header = read_header(session._model_bytes or Path(session._model_path))
    report = header.domain and _setting(session.get_session_options(), header.domain)
    match (report or "").split():
        case [plan, instruction_set, left_out]:
            return KernelUse(plan, instruction_set, int(left_out))
    return None
