"""The GPUs that this process can use, as the CUDA driver describes them."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass
from functools import cache

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NAME_BYTES = 256
# A device's attributes, as cuda.h numbers them.
_MULTIPROCESSORS, _L2_BYTES, _COMPUTE_MAJOR, _COMPUTE_MINOR, _SHARED_BYTES = 16, 38, 75, 76, 97


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: int  # 90 for sm_90
    shared_bytes: int  # for one block, if its kernel asks for all that it can have
    l2_bytes: int
    multiprocessors: int


def _number(driver: ctypes.CDLL, function: str, *arguments: int) -> int:
    if status := getattr(driver, function)(ctypes.pointer(answer := ctypes.c_int()), *arguments):
        raise OSError(f"the CUDA driver's {function} gave the error {status}")
    return answer.value


def _described(driver: ctypes.CDLL, ordinal: int) -> Gpu:
    device = _number(driver, "cuDeviceGet", ordinal)

    def attribute(which: int) -> int:
        return _number(driver, "cuDeviceGetAttribute", which, device)

    driver.cuDeviceGetName(name := ctypes.create_string_buffer(_NAME_BYTES), _NAME_BYTES, device)
    return Gpu(
        name=name.value.decode(),
        architecture=10 * attribute(_COMPUTE_MAJOR) + attribute(_COMPUTE_MINOR),
        shared_bytes=attribute(_SHARED_BYTES),
        l2_bytes=attribute(_L2_BYTES),
        multiprocessors=attribute(_MULTIPROCESSORS),
    )


@cache
def gpus() -> tuple[Gpu, ...]:
    """Empty without a working driver. This starts it, so a child of `fork` cannot use CUDA."""
    try:
        driver = ctypes.CDLL(_DRIVER)
        count = 0 if driver.cuInit(0) else _number(driver, "cuDeviceGetCount")
        return tuple(_described(driver, ordinal) for ordinal in range(count))
    except OSError:
        return ()
