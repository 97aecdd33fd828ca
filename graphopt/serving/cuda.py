"""The options under which the CUDA provider serves a model well."""

from __future__ import annotations

import os
from collections.abc import Iterable

from graphopt.serving.header import has_fixed_shape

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


def cuda_options(inputs: Iterable[bytes]) -> dict[str, str]:
    """The CUDA provider's options for a header's inputs, unless the environment has chosen.

    From sm_90, onnxruntime gives 16-bit attention to cuDNN, which takes hundreds of milliseconds
    to plan for each new shape. That pays only if there is one shape.
    """
    is_chosen = bool(os.environ.get("ORT_ENABLE_CUDNN_FLASH_ATTENTION"))
    if is_chosen or all(map(has_fixed_shape, inputs)):
        return {}
    bits = (bit for switch, bit in _ATTENTION_KERNELS.items() if os.environ.get(switch) != "1")
    return {"sdpa_kernel": str(_UNFUSED_ATTENTION + sum(bits))}
