"""Running cases on each route, and collecting what goes wrong."""

import resource
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx

import graphopt
from graphopt.io.runtime import CUDA, RuntimeFailure, Session
from tests import emulator
from tests.fuzz.batches import QUICK, Batch
from tests.fuzz.graphs import Case
from tests.fuzz.oracle import Oracle
from tests.fuzz.schedules import random_schedules
from tests.helpers import operators

WITHOUT, CPU, EMULATOR, GPU = "without the library", "CPU kernels", "emulator", "GPU"


@dataclass(frozen=True)
class Setup:
    isa: str = "baseline"
    flags: tuple = QUICK
    generator: str = "graphs"
    released: bool = False  # each case gets the library that users get, NVRTC included
    gpu: bool = False


@dataclass(frozen=True)
class Fault:
    case: Case
    route: str
    complaint: str


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    seconds: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)

    def add(self, other):
        self.counts.update(other.counts)
        self.seconds.update(other.seconds)
        self.faults += other.faults

    @contextmanager
    def timing(self, stage):
        def spent():
            users = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
            return sum(usage.ru_utime + usage.ru_stime for usage in users)

        start = spent()
        try:
            yield
        finally:
            self.seconds[stage] += spent() - start


def _complaint(open_session, oracles, may_lose_nan):
    try:
        session = open_session()
    except RuntimeFailure as failure:
        return str(failure)
    for number, oracle in enumerate(oracles):
        try:
            complaint = oracle.complaint(session.run(oracle.feeds), may_lose_nan)
        except RuntimeFailure as failure:
            complaint = str(failure)
        if complaint:
            return f"feed {number}: {complaint}"
    return None


def _sessions(library, device_code, folder, setup, tally):
    """How to open a model on each route that has kernels."""
    routes = {CPU: partial(Session, library=library, threads=2)}
    if setup.gpu:
        return routes | {GPU: partial(Session, library=library, provider=CUDA)}
    with tally.timing(f"compiling: {EMULATOR}"):
        level = "-O0" if setup.flags == QUICK else "-Og"
        compiled = emulator.compile_device_code(device_code, level, folder / "device.so")
    return routes | {EMULATOR: emulator.Device([compiled], library).session}


def _within_limits(model, feeds):
    """The standard Attention refuses empty tensors."""
    return not operators(model)["Attention"] or all(array.size for array in feeds.values())


def _may_lose_nan(model):
    """Attention need not pass on a NaN in a value to which it gives no weight."""
    held = [Counter(node.op_type for node in function.node) for function in model.functions]
    made, has_nest = sum(held, operators(model)), any(each["MatMul"] > 1 for each in held)
    return bool(made["Attention"] or made["MultiHeadAttention"] or has_nest)


def _compare(case, model, routes, tally):
    with tally.timing("drawing"):
        feeds = [each for each in case.feeds if _within_limits(model, each)]
        oracles = Oracle.for_each(case.model, feeds)
    tally.counts["feeds beyond attention's limits"] += len(case.feeds) - len(feeds)
    routes = {WITHOUT: partial(Session, threads=1), **(routes if model.functions else {})}
    for route, open_session in routes.items():
        tally.counts[f"graphs: {route}"] += 1
        with tally.timing(f"comparing: {route}"):
            opening = partial(open_session, model.SerializeToString())
            complaint = _complaint(opening, oracles, _may_lose_nan(model))
        if complaint:
            tally.faults.append(Fault(case, route, complaint))
        tally.counts["elements compared"] += sum(y.size for each in oracles for y in each.want)
    tally.counts["elements left open by rounding"] += sum(each.excused for each in oracles)


def _optimised(cases, optimize, setup, tally):
    is_random = setup.generator == "schedules"
    for case in cases:
        tally.counts["graphs"] += 1
        scheduling = random_schedules(case.seed, tally.counts)
        try:
            with tally.timing("optimising"), scheduling if is_random else nullcontext():
                model = optimize(case)
                onnx.checker.check_model(model)
        except Exception:
            tally.faults.append(Fault(case, "optimize", traceback.format_exc(-3)))
        else:
            yield case, model


def _check_released(case, folder, setup, tally):
    path = folder / "model.onnx"

    def optimize(case):
        graphopt.optimize(case.model, verify=False, **case.options).save(path)
        return onnx.load(path)

    for _, model in _optimised([case], optimize, setup, tally):
        routes, library = {}, path.with_suffix(".so")
        if model.functions:
            tally.counts["kernels"] += len(model.functions)
            device_code = "".join(emulator.device_sources(path))
            routes = _sessions(library, device_code, folder, setup, tally)
        _compare(case, model, routes, tally)


def check(cases, setup):
    """This loads the emulator's driver, so it belongs in a worker process."""
    tally = Tally()
    if setup.released:
        for case in cases:
            with tempfile.TemporaryDirectory() as name:
                _check_released(case, Path(name), setup, tally)
        return tally
    with tempfile.TemporaryDirectory() as name:
        batch, routes = Batch(Path(name)), {}
        optimised = list(_optimised(cases, batch.optimize, setup, tally))
        if batch.kernels:
            tally.counts["kernels"] += len(batch.kernels)
            with tally.timing(f"compiling: {CPU}"):
                library = batch.library(setup.isa, setup.flags)
            routes = _sessions(library, "".join(batch.device.values()), batch.folder, setup, tally)
        for case, model in optimised:
            _compare(case, model, routes, tally)
    return tally
