"""Running models in onnxruntime, for constant folding and for verification.

onnx is imported late: it is most of what a verification's worker would take to start.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.errors import GraphoptError, InputError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
CPU_ONLY_KEY = "graphopt.cpu_only"
EVERY_KERNEL_KEY = "graphopt.every_kernel"
PATIENCE_SECONDS = 300  # a made-up input can keep a Loop going for ever
_INVALID = re.compile("INVALID_GRAPH|InferenceError|Type Error")


class RuntimeFailure(Exception):
    """onnxruntime refused a model or its inputs. Its own errors share no base class."""

    def __init__(self, cause: Exception | str) -> None:
        super().__init__(" ".join(str(cause).split()))


def providers() -> list[str]:
    """The providers that this onnxruntime has and that a library has kernels for, best first."""
    import onnxruntime as ort

    if CUDA not in ort.get_available_providers():
        return [CPU]
    with contextlib.redirect_stdout(sys.stderr):  # where its complaints cannot spoil --json
        ort.preload_dlls()  # or the provider does not find CUDA's libraries as pip installs them
    return [CUDA, CPU]


def trivial_model() -> bytes:
    import onnx.parser

    text = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    return onnx.parser.parse_model(text).SerializeToString()


@functools.cache
def has_gpu() -> bool:
    """onnxruntime lists its CUDA provider even where that cannot start."""
    try:
        return CUDA in providers() and Session(trivial_model(), provider=CUDA).provider == CUDA
    except RuntimeFailure:
        return False


def installation_warnings() -> list[str]:
    """graphopt requires onnxruntime, whose files have the same names as onnxruntime-gpu's."""
    import onnxruntime as ort

    gpu = next(iter(importlib.metadata.distributions(name="onnxruntime-gpu")), None)
    if gpu is None or CUDA in ort.get_available_providers():
        return []
    cure = f"-m pip install --force-reinstall --no-deps onnxruntime-gpu=={gpu.version}"
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return [f"onnxruntime has overwritten onnxruntime-gpu; to restore it: {python} {cure}"]


def as_binary(model: Path) -> bytes | None:
    """A model that was saved as text. Only for such a name is onnx imported."""
    if model.suffix in (".onnx", ".ort"):
        return None
    from graphopt.io.formats import is_text, parse_text

    return parse_text(model).SerializeToString() if is_text(model) else None


def openable(model: bytes | Path, options: Any) -> bytes | Path:
    """onnxruntime opens only a binary model with a UTF-8 path, but its data in any folder."""
    if isinstance(model, bytes):
        return model
    model = Path(model)
    if (binary := as_binary(model)) is None and str(model).isprintable():
        return model
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, os.fsencode(model.absolute().parent))
    return binary or model.read_bytes()


def declare_cpu_only(options: Any, is_cpu_only: bool) -> None:
    """Tell a library whether to register the kernels that only the CPU has, unless it is told."""
    try:
        options.get_session_config_entry(CPU_ONLY_KEY)
    except RuntimeError:
        options.add_session_config_entry(CPU_ONLY_KEY, str(int(is_cpu_only)))


def open_session(
    model: bytes | Path,
    options: Any,
    libraries: Iterable[Path | None],
    provider: tuple[str, Mapping[str, str]],
) -> Any:
    """A quiet session on one provider. A fallback to another would print."""
    import onnxruntime as ort

    options.log_severity_level = 4
    declare_cpu_only(options, provider[0] == CPU)
    model = openable(model, options)
    try:
        for path in filter(None, libraries):
            options.register_custom_ops_library(os.fsencode(path))
        return ort.InferenceSession(model, options, [provider], enable_fallback=False)
    except Exception as error:
        raise RuntimeFailure(error) from None


class Session:
    """A model as it is written: onnxruntime's own graph optimisations are off."""

    def __init__(
        self,
        model: bytes | Path,
        library: Path | None = None,
        provider: str = CPU,
        *,
        custom_ops: Sequence[Path] = (),
        threads: int = 0,
        cuda_options: Mapping[str, str] | None = None,
        every_kernel: bool = False,
        profile: Path | None = None,
    ) -> None:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if every_kernel:
            options.add_session_config_entry(EVERY_KERNEL_KEY, "1")
        if profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        # TF32 would drown the differences that a check looks for.
        chosen = (provider, {**(cuda_options or {}), "use_tf32": "0"} if provider == CUDA else {})
        self._session = open_session(model, options, (*custom_ops, library), chosen)
        self.provider: str = self._session.get_providers()[0]

    def run(self, feeds: Mapping[str, Any]) -> Sequence[Any]:
        import onnxruntime as ort

        options = ort.RunOptions()
        options.log_severity_level = 4
        # On a thread of its own, so that this one can be interrupted, and can stop it.
        with ThreadPoolExecutor(1) as pool:
            try:
                return pool.submit(self.run_here, feeds, options).result(PATIENCE_SECONDS)
            except TimeoutError:
                raise RuntimeFailure(f"it ran for more than {PATIENCE_SECONDS} seconds") from None
            finally:
                options.terminate = True

    def run_here(self, feeds: Mapping[str, Any], options: Any = None) -> Sequence[Any]:
        """On the calling thread, for as long as it takes."""
        session = self._session
        ends = (*session.get_inputs(), *session.get_outputs())
        try:
            if all(end.type != "tensor(bfloat16)" for end in ends):
                return list(session.run(None, feeds, options))
            values = {name: _to_value(array) for name, array in feeds.items()}
            return list(map(_from_value, session.run_with_ort_values(None, values, options)))
        except Exception as error:
            raise RuntimeFailure(error) from None

    def operators_run(self) -> set[str]:
        """Ends the profile. An operator whose results were all empty has not computed anything."""
        path = Path(self._session.end_profiling())
        events = json.loads(path.read_text("utf-8", errors="replace"), strict=False)
        path.unlink()
        runs = (event["args"] for event in events if event["cat"] == "Node")
        return {run["op_name"] for run in runs if int(run.get("output_size", 0))}


@contextlib.contextmanager
def blaming_invalid(model: Any) -> Iterator[None]:
    """If work on a model crashes, and the model is invalid, that is the error.

    The rules take operands to have the types and ranks that their operators allow. Checking that
    ahead of time would cost every valid model a load in onnxruntime.
    """
    try:
        yield
    except (GraphoptError, OSError, MemoryError):
        raise
    except Exception as error:
        import onnx

        try:
            Session(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
        except RuntimeFailure as failure:
            if _INVALID.search(str(failure)):
                raise InputError(f"the model is not valid: {failure}") from error
        raise


# `run` has no NumPy type for bfloat16, so such models exchange raw memory.
def _to_value(array: Any) -> Any:
    import onnxruntime as ort

    from graphopt.ir import dtypes

    code = dtypes.from_numpy(array.dtype).code
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.asarray(array, order="C"), code)


def _from_value(value: Any) -> Any:
    from graphopt.ir import dtypes

    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, dtypes.from_code(value.element_type()).numpy).reshape(value.shape())
