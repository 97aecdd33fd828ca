"""Long runs. Cases are checked in a worker process, so that a crash is a find like any other."""

import multiprocessing
import os
import shlex
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from unittest import mock

from graphopt.errors import BuildError
from graphopt.library.toolchain import Compiler
from tests.fuzz import graphs, routes, schedules
from tests.fuzz.patterns import PATTERNS
from tests.fuzz.routes import Fault, Tally
from tests.fuzz.shrinking import shrink

_SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_PRODUCTS = "images images plain_convolution linear_layer two_towers products_of_bytes".split()
_CALLS_PER_WORKER = 40  # a library is never unloaded

GENERATORS = {
    "graphs": graphs.case,
    "passes": partial(graphs.case, themes=tuple(PATTERNS), options={"target": "onnx"}),
    "products": partial(graphs.case, themes=_PRODUCTS),
    "attention": partial(graphs.case, themes=("attention", "attention", "attention_operator")),
    "rows": partial(graphs.case, themes=("padded_batch", "padded_batch", "chosen_rows")),
    "schedules": partial(graphs.case, themes=schedules.THEMES),
}


def _sanitizing():
    """The environment of a worker whose libraries are built with the sanitizers."""
    with mock.patch.dict(os.environ, CXX=os.environ.get("CXX", "g++")):  # zig has no ASan
        compiler = Compiler.find()
    # AddressSanitizer must be loaded first, and must find the C++ runtime's `throw` when it starts.
    found = (compiler.run([f"-print-file-name={lib}"]) for lib in ("libasan.so", "libstdc++.so"))
    return {
        "CXX": shlex.join([*compiler.command, *_SANITIZE]),
        "LD_PRELOAD": " ".join(path.strip() for path in found),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }


def _start():
    """Without onnxruntime's arena, each tensor is an allocation whose ends are watched."""
    import onnxruntime

    class Options(onnxruntime.SessionOptions):
        def __init__(self):
            super().__init__()
            self.enable_cpu_mem_arena = self.enable_mem_pattern = False

    onnxruntime.SessionOptions = Options
    os.environ.pop("LD_PRELOAD", None)  # the compiler needs no watching


def _draw(seeds, setup):
    tally = Tally()
    with tally.timing("drawing"):
        return list(map(GENERATORS[setup.generator], seeds)), tally


class Runner:
    def __init__(self, sanitize=False):
        self._environment, self._pool = _sanitizing() if sanitize else {}, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._pool:
            self._pool.shutdown()
        self._pool = None

    def call(self, function, *arguments):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)
            self._calls = 0
        self._calls += 1
        try:
            with mock.patch.dict(os.environ, self._environment):
                future = self._pool.submit(function, *arguments)
            return future.result()
        except BrokenProcessPool:
            self._calls = _CALLS_PER_WORKER
            raise
        finally:
            if self._calls == _CALLS_PER_WORKER:
                self.__exit__()

    def check(self, cases, setup):
        """A batch that crashes, or does not compile, is halved until the case is found."""
        try:
            return self.call(routes.check, cases, setup)
        except (BrokenProcessPool, BuildError) as error:
            tally = Tally()
            if len(cases) == 1:
                tally.counts["graphs"] += 1
                route = "compiling" if isinstance(error, BuildError) else "crash"
                tally.faults.append(Fault(cases[0], route, str(error)))
                return tally
        for half in (cases[: len(cases) // 2], cases[len(cases) // 2 :]):
            tally.add(self.check(half, setup))
        return tally

    def draw(self, seeds, setup):
        try:
            return self.call(_draw, seeds, setup)
        except BrokenProcessPool:
            cases, tally = [], Tally()
            if len(seeds) == 1:
                tally.counts["seeds on which onnxruntime itself crashed"] += 1
                return cases, tally
        for half in (seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]):
            more, counted = self.draw(half, setup)
            cases += more
            tally.add(counted)
        return cases, tally

    def run(self, seeds, setup):
        cases, tally = self.draw(seeds, setup)
        tally.add(self.check(cases, setup))
        return tally

    def shrink(self, fault, setup):
        return shrink(fault, lambda cases: self.check(cases, setup).faults)
