"""graphopt simplifies ONNX models and compiles fused CUDA and CPU kernels for onnxruntime."""

import importlib
from typing import TYPE_CHECKING, Any

from graphopt.errors import BuildError, GraphoptError, InputError, VerificationError
from graphopt.version import VERSION

if TYPE_CHECKING:
    from graphopt.driver.api import extract, optimize
    from graphopt.results.model import Result
    from graphopt.serving.enabling import enable
    from graphopt.serving.sessions import kernels_in_use, load

__version__ = VERSION
__all__ = [
    "BuildError",
    "GraphoptError",
    "InputError",
    "Result",
    "VerificationError",
    "__version__",
    "enable",
    "extract",
    "kernels_in_use",
    "load",
    "optimize",
]

# Imported on first use: onnx takes a second to import, and `--help` should not.
_HOMES = {
    "extract": "driver.api",
    "optimize": "driver.api",
    "Result": "results.model",
    "load": "serving.sessions",
    "kernels_in_use": "serving.sessions",
    "enable": "serving.enabling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphopt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"graphopt.{_HOMES[name]}"), name)
