"""Opening an optimised model with its library."""

from __future__ import annotations

import hashlib
import os
import re
import struct
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import onnx

from graphopt.io import runtime
from graphopt.io.reading import Source
from graphopt.ir.model import CALL_DOMAIN
from graphopt.library.cache import cache_folder, cached
from graphopt.platforms import host, library_paths

FOLDER_LIBRARY = "graphopt"  # the stem of the one that serves all the models in a folder
LIBRARY_KEY = "graphopt.library"  # in such a model's metadata: the way up to it
_REFERENCE = re.compile(rf"(\.\./)*{FOLDER_LIBRARY}")
_ELF_HEADER = struct.Struct("=4s36xQ10xHH")  # the magic number, and the table of sections
_FAULTS = {
    "missing": "is missing",
    "damaged": "is cut off, or is not a library",
    "stale": "is stale: it was built for another model",
}
# The CUDA provider's `sdpa_kernel` has a bit for each attention kernel. These are the ones that
# are on by default, less cuDNN's, each with the variable that turns it off.
_ATTENTION_KERNELS = {
    "ORT_DISABLE_FLASH_ATTENTION": 1,
    "ORT_DISABLE_MEMORY_EFFICIENT_ATTENTION": 2,
    "ORT_DISABLE_FUSED_ATTENTION": 4,
    "ORT_DISABLE_TRT_FLASH_ATTENTION": 32,
    "ORT_DISABLE_FUSED_CROSS_ATTENTION": 64,
    "ORT_DISABLE_DECODER_ATTENTION": 512,
}
_UNFUSED_ATTENTION = 16
_domains_in: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()  # by SessionOptions


def library_reference(name: Path) -> dict[str, str]:
    """The metadata of a model that has this path within a folder."""
    return {LIBRARY_KEY: "../" * len(name.parent.parts) + FOLDER_LIBRARY}


def library_path(model: Path, proto: onnx.ModelProto) -> Path:
    """Where this machine's library for a model is, or should be."""
    for entry in proto.metadata_props:
        if entry.key == LIBRARY_KEY and _REFERENCE.fullmatch(entry.value):
            model = model.parent / entry.value
    among_several = host().library_path(model, among_several=True)
    return among_several if among_several.is_file() else host().library_path(model)


@cache
def _path_by_content(library: bytes) -> Path:
    """A path that no other library ever has: a loader knows a file by its name alone."""
    if sys.platform != "linux":
        name = hashlib.sha256(library).hexdigest()[:32] + host().suffix
        return cached(cache_folder() / "libraries" / name, lambda path: path.write_bytes(library))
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


def _domain_of(model: onnx.ModelProto) -> str | None:
    imported = (entry.domain for entry in model.opset_import)
    return next((name for name in imported if name.startswith(f"{CALL_DOMAIN}.")), None)


def read_library(library: Path, domain: str) -> tuple[str, bytes]:
    """Whether it is "present", "missing", "damaged" or "stale"; and its bytes."""
    if not library.is_file():
        return "missing", b""
    if not _is_whole(code := library.read_bytes()):
        return "damaged", code
    return "present" if f"{domain}\0".encode() in code else "stale", code


def _without_kernels(model: Path, library: Path, fault: str) -> str:
    return f"{library} {fault}, so {model} runs without its kernels"


def find_library(model: Path, complaints: list[str]) -> Path | None:
    """A path from which to load the model's kernels. If it has some but they cannot be had, why."""
    proto = Source(model).proto
    domain = _domain_of(proto)
    return _loadable(model, library_path(model, proto), domain, complaints) if domain else None


def _loadable(model: Path, library: Path, domain: str, complaints: list[str]) -> Path | None:
    state, code = read_library(library, domain)
    if state == "present":
        return _path_by_content(code)
    fault = _FAULTS[state]
    if state == "missing" and (others := [p.name for p in library_paths(library) if p.exists()]):
        fault += f" (there is {', '.join(others)}, but this machine is {host().name})"
    complaints.append(_without_kernels(model, library, fault))
    return None


def _has_fixed_shape(value: onnx.ValueInfoProto) -> bool:
    tensor = value.type.tensor_type
    return tensor.HasField("shape") and all(dim.dim_value > 0 for dim in tensor.shape.dim)


def cuda_options(graph: onnx.GraphProto) -> dict[str, str]:
    """The CUDA provider's options for serving a model, unless the environment has chosen.

    From sm_90, onnxruntime gives 16-bit attention to cuDNN, which takes hundreds of milliseconds
    to plan for each new shape. That pays only if there is one shape.
    """
    is_chosen = bool(os.environ.get("ORT_ENABLE_CUDNN_FLASH_ATTENTION"))
    if is_chosen or all(map(_has_fixed_shape, graph.input)):
        return {}
    bits = (bit for switch, bit in _ATTENTION_KERNELS.items() if os.environ.get(switch) != "1")
    return {"sdpa_kernel": str(_UNFUSED_ATTENTION + sum(bits))}


def _with_options(provider: Any, defaults: Mapping[str, str]) -> Any:
    name, options = provider if isinstance(provider, tuple) else (provider, {})
    return (name, {**defaults, **options}) if name == runtime.CUDA else provider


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

    options, complaints = sess_options or ort.SessionOptions(), runtime.installation_warnings()
    chosen = runtime.providers() if providers is None else providers
    names = {each[0] if isinstance(each, tuple) else each for each in chosen}
    runtime.declare_providers(options, names if providers is not None or runtime.has_gpu() else ())
    proto = Source(Path(path)).proto
    domain, registered = _domain_of(proto), _domains_in.setdefault(options, set())
    # onnxruntime refuses a domain a second time, and older libraries do not see to that.
    is_new, stored = domain not in registered, library_path(Path(path), proto)
    if domain and is_new and (library := _loadable(Path(path), stored, domain, complaints)):
        try:
            options.register_custom_ops_library(str(library))
            registered.add(domain)
        except Exception as error:
            fault = f"does not load on this machine ({runtime.RuntimeFailure(error)})"
            complaints.append(_without_kernels(Path(path), stored, fault))
    for complaint in complaints:
        warnings.warn(complaint, stacklevel=2)
    model = runtime.openable(Path(path), options)
    if (apart := arguments.pop("provider_options", None)) is not None:
        chosen = list(zip(chosen, apart, strict=True))
    chosen = [_with_options(provider, cuda_options(proto.graph)) for provider in chosen]
    return ort.InferenceSession(model, options, providers=chosen, **arguments)
