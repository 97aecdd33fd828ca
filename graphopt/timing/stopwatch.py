"""Models with their tensors resident on a device, timed in turns."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.errors import InputError
from graphopt.io.runtime import CPU, CUDA, RuntimeFailure, openable
from graphopt.ir import dtypes
from graphopt.verify.feeds import Feeds

PROVIDERS = {"cpu": CPU, "cuda": CUDA}
_TURN_SECONDS = 0.005  # long enough to hide the clock, and the wait for a GPU
_LEAST_ROUNDS = 7


@dataclass(frozen=True)
class Setup:
    device: str = "cpu"
    threads: int = 0  # 0 leaves it to onnxruntime
    cuda_graph: bool = False


@dataclass(frozen=True)
class Spread:
    least: float
    low: float  # the lower quartile
    median: float
    high: float

    @staticmethod
    def of(samples: Sequence[float]) -> Spread:
        return Spread(min(samples), *statistics.quantiles(samples, method="inclusive"))


class Stopwatch:
    """A model as it would be served: fully optimised, its inputs and outputs on the device."""

    def __init__(
        self,
        model: bytes | Path,
        library: Path | None,
        feeds: Feeds,
        setup: Setup,
        profile: Path | None = None,
    ) -> None:
        import onnxruntime as ort

        options, provider = ort.SessionOptions(), PROVIDERS[setup.device]
        options.log_severity_level = 4
        options.intra_op_num_threads = setup.threads
        # A thread that spins after its own run would slow the rival's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        self._queued = ort.RunOptions()
        self._queued.add_run_config_entry("disable_synchronize_execution_providers", "1")
        chosen = [(provider, {"enable_cuda_graph": "1"} if setup.cuda_graph else {})]
        model = openable(model, options)
        try:
            if library is not None:
                options.register_custom_ops_library(os.fsencode(library))
            self.session = ort.InferenceSession(model, options, chosen, enable_fallback=False)
            if self.session.get_providers()[0] == provider:
                self._bind(feeds, setup.device)
                return
        except Exception as error:
            raise RuntimeFailure(error) from None
        raise InputError(f"onnxruntime could not start its {provider}")

    def _bind(self, feeds: Feeds, device: str) -> None:
        import onnxruntime as ort

        self._binding, self._inputs = self.session.io_binding(), list[Any]()
        for name, array in feeds.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind in "OSU":
                raise TypeError(f"{name!r} is not a tensor of numbers, so it cannot be timed")
            array, code = np.asarray(array, order="C"), dtypes.from_numpy(array.dtype).code
            value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, code)
            self._inputs.append((array, value))
            self._binding.bind_ortvalue_input(name, value)  # which copies it to the device, once
        self._outputs = [(output.name, device) for output in self.session.get_outputs()]
        for output in self._outputs:
            self._binding.bind_output(*output)
        self._is_steady = True
        self.seconds(1)
        try:
            self.seconds(1)
        except Exception:  # the outputs are kept from run to run, and random sizes outgrow them
            self._is_steady = False
        self.calls = max(1, round(_TURN_SECONDS / self.seconds(1)))

    def seconds(self, calls: int) -> float:
        """For one call. Only the last waits for the device."""
        start = time.perf_counter()
        for call in range(1, calls + 1):
            for output in () if self._is_steady else self._outputs:
                self._binding.bind_output(*output)
            self.session.run_with_iobinding(self._binding, self._queued if call < calls else None)
        return (time.perf_counter() - start) / calls

    def outputs(self) -> list[Any]:
        return list(self._binding.copy_outputs_to_cpu())


def race(rivals: Sequence[Stopwatch], seconds: float) -> list[list[float]]:
    """Each rival's seconds per call, by round. They take turns, so that drift hits them alike."""
    samples: list[list[float]] = [[] for _ in rivals]
    turns, end = list(zip(rivals, samples, strict=True)), time.perf_counter() + seconds
    while len(samples[0]) < _LEAST_ROUNDS or time.perf_counter() < end:
        for rival, times in turns:
            times.append(rival.seconds(rival.calls))
        turns = [*turns[1:], turns[0]]
    return samples
