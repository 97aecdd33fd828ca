"""A sweep of the constants in graphopt/gpu/sizes.py, one at a time."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import graphopt
from benchmarks import kernels as kernel_race
from benchmarks.qualify.races import sizes_for
from benchmarks.qualify.setting import checked_error
from benchmarks.subgraphs import SUBGRAPHS
from graphopt.gpu import sizes
from graphopt.io.runtime import Session
from tests.emulator import Gpu, emulate

DTYPE = "float16"
# The constants that matter to each subgraph. Each is tried at half its value and at twice it.
SWEPT = {
    "bias + GELU": ["BLOCK"],
    "residual + LayerNorm": ["USUAL_ELEMENTS", "SHORT_ROWS_BLOCK"],
    "masked softmax": ["KEPT_VECTORS", "SHORT_ROWS_BLOCK"],
    "long log-softmax": ["PEER_VECTORS", "KEEPING_TRIPS", "LOADS_AHEAD"],
    "GroupNorm": ["KEEPING_TRIPS", "LOADS_AHEAD"],
    "column dot products": ["BUSY_BLOCKS", "LOADS_AHEAD"],
    "distance": ["SHARE_STEPS", "LOADS_AHEAD", "BLOCK"],
    "transpose + add": ["BLOCK"],
}


def _built(setting, folder, name, changes):
    """With a cache of its own: a kernel's key knows nothing of a constant that is changed here."""
    own = {"GRAPHOPT_CACHE_DIR": str(folder / "cache")} if changes else {}
    with mock.patch.dict(vars(sizes), changes), mock.patch.dict(os.environ, own):
        result = graphopt.optimize(SUBGRAPHS[name].model(DTYPE), verify=False, **setting.options)
    return result.save(folder / "model.onnx")["model"]


def _variants(constants):
    for constant in constants:
        value = getattr(sizes, constant)
        yield from ({constant: value // 2}, {constant: value * 2})


def sweep(setting, folder):
    """The scheduler's constants at half and at twice their values, in float16. Each figure is a
    kernel's time over that with the constant as it is, so that less than 1 is a gain."""
    builds = {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for name in setting.some(SWEPT):
            variants = enumerate([{}, *setting.some(_variants(SWEPT[name]))])
            builds[name] = [
                (
                    changes,
                    pool.submit(_built, setting, folder / f"{len(builds)}-{n}", name, changes),
                )
                for n, changes in variants
            ]

    def measure(name):
        subgraph, paths = SUBGRAPHS[name], [future.result() for _, future in builds[name]]
        if not setting.on_gpu:
            feeds = subgraph.feeds(subgraph.sizes | {"N": 1}, DTYPE)
            wanted = Session(subgraph.model(DTYPE).SerializeToString()).run(feeds)
            for path in paths:
                checked_error(emulate(path, [feeds], gpu=Gpu(90))[0][0], wanted)
        rivals = [(path, path.with_suffix(".so")) for path in paths]
        dims = sizes_for(setting, name)
        _, _, usual, *others = kernel_race.measure(subgraph, dims, DTYPE, setting.device, rivals)
        labels = (
            f"{constant} = {value}"
            for changes, _ in builds[name]
            for constant, value in changes.items()
        )
        ratios = (
            f"{label}: {time / usual:.2f}" for label, time in zip(labels, others, strict=True)
        )
        return {"microseconds": usual, "with other values": "; ".join(ratios)}

    return ((name, partial(measure, name)) for name in builds)
