"""The GPUs that this process can use, as the CUDA driver describes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

_NAME_BYTES = 256


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: int  # 90 for sm_90
    shared_bytes: int  # for one block, if its kernel asks for all that it can have
    l2_bytes: int
    multiprocessors: int


def _answer(reply: Sequence[Any]) -> Any:
    status, *answer = reply
    if status:
        raise RuntimeError(f"the CUDA driver answered {status!r}")
    return answer[0] if answer else None


def _described(driver: Any, ordinal: int) -> Gpu:
    device = _answer(driver.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_answer(driver.cuDeviceGetAttribute(which, device)))

    major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    return Gpu(
        name=_answer(driver.cuDeviceGetName(_NAME_BYTES, device)).partition(b"\0")[0].decode(),
        architecture=10 * major + minor,
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
    )


@cache
def gpus() -> tuple[Gpu, ...]:
    """Empty without a working driver. This starts it, so a child of `fork` cannot use CUDA."""
    try:
        from cuda.bindings import driver

        _answer(driver.cuInit(0))
        return tuple(_described(driver, n) for n in range(_answer(driver.cuDeviceGetCount())))
    except (ImportError, RuntimeError):
        return ()
