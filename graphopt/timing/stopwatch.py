"""Models with their tensors resident on a device, timed in turns."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.errors import InputError
from graphopt.io.runtime import CPU, CUDA, RuntimeFailure, open_session
from graphopt.ir import dtypes
from graphopt.serving.cuda import cuda_options
from graphopt.serving.header import read_header
from graphopt.verify.inputs.feeds import Feeds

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


def _provider_options(model: bytes | Path, setup: Setup) -> dict[str, str]:
    if setup.device != "cuda":
        return {}
    inputs = read_header(model if isinstance(model, bytes) else Path(model)).inputs
    # A captured graph has one shape, whatever the model allows.
    return {"enable_cuda_graph": "1"} if setup.cuda_graph else cuda_options(inputs)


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
        options.intra_op_num_threads = setup.threads
        # A thread that spins after its own run would slow the rival's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        self._device, self._queued = setup.device, ort.RunOptions()
        self._queued.add_run_config_entry("disable_synchronize_execution_providers", "1")
        chosen = (provider, _provider_options(model, setup))
        self.session = open_session(model, options, [library], chosen)
        if self.session.get_providers()[0] != provider:
            raise InputError(f"onnxruntime could not start its {provider}")
        try:
            self.warm_up(feeds)
        except Exception as error:
            raise RuntimeFailure(error) from None

    def warm_up(self, feeds: Feeds) -> None:
        self._outputs = [output.name for output in self.session.get_outputs()]
        self._is_steady = True
        self.bind(feeds)
        self.first_call_seconds = self.seconds(1)
        try:
            self.seconds(1)
        except Exception:  # the outputs are kept from run to run, and random sizes outgrow them
            self._is_steady = False
        self.calls = max(1, round(_TURN_SECONDS / self.seconds(1)))

    def bind(self, feeds: Feeds, places: int = 1) -> None:
        """The calls go round that many copies of the tensors in a GPU's memory."""
        import onnxruntime as ort

        bindings, self._inputs = [self.session.io_binding() for _ in range(places)], list[Any]()
        for name, array in feeds.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind in "OSU":
                raise TypeError(f"{name!r} is not a tensor of numbers, so it cannot be timed")
            array, code = np.asarray(array, order="C"), dtypes.from_numpy(array.dtype).code
            value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, code)
            self._inputs.append((array, value))
            for binding in bindings:
                binding.bind_ortvalue_input(name, value)  # which copies it to the device, once
        for binding, name in itertools.product(bindings, self._outputs):
            binding.bind_output(name, self._device)
        self._bindings = itertools.cycle(bindings)

    def seconds(self, calls: int) -> float:
        """For one call. Only the last waits for the device."""
        start = time.perf_counter()
        for call in range(1, calls + 1):
            self._binding = next(self._bindings)
            for name in () if self._is_steady else self._outputs:
                self._binding.bind_output(name, self._device)
            self.session.run_with_iobinding(self._binding, self._queued if call < calls else None)
        return (time.perf_counter() - start) / calls

    def outputs(self) -> list[Any]:
        return list(self._binding.copy_outputs_to_cpu())


def rounds(rivals: int, seconds: float, least: int = _LEAST_ROUNDS) -> Iterator[list[int]]:
    """The order of each round. The rivals take turns, so that drift hits them alike."""
    end = time.perf_counter() + seconds
    for number in itertools.count():
        if number >= least and time.perf_counter() >= end:
            return
        yield [(number + turn) % rivals for turn in range(rivals)]


def race(rivals: Sequence[Stopwatch], seconds: float) -> list[list[float]]:
    """Each rival's seconds per call, by round."""
    samples: list[list[float]] = [[] for _ in rivals]
    for index in itertools.chain.from_iterable(rounds(len(rivals), seconds)):
        samples[index].append(rivals[index].seconds(rivals[index].calls))
    return samples
