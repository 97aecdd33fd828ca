"""Times fused kernels beside stock onnxruntime and a plain copy of the same bytes.

python -m benchmarks.kernels [--device cuda] [--dtype float16]
python -m benchmarks.kernels --sweep      row counts and lengths from 0 to a million
"""

import argparse
import statistics

import numpy as np
import onnx.parser

import graphopt
from benchmarks.subgraphs import SUBGRAPHS
from graphopt.timing.stopwatch import Setup, Stopwatch, race
from graphopt.timing.workload import working_device

SECONDS = 0.5
TOLERANCE = {"float16": 2e-3, "float32": 1e-4}
CHECKED_ELEMENTS = 4_000_000
LENGTHS = (1, 2, 3, 7, 8, 17, 64, 127, 1021, 8191, 8209, 65537, 1_000_000)
FEW_ROWS = ((0, 64), (1, 1), (1, 1021), (1, 1_000_000), (1_000_000, 3), (15, 100_003))
SWEPT_ELEMENTS = 2_000_000
COPY = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 17]> copy (float[N] x) => (float[N] y) { y = Identity(x) }'
).SerializeToString()


def built(subgraph, dtype, device):
    """The optimised model, and its library."""
    target = "cpu" if device == "cpu" else "all"
    result = graphopt.optimize(subgraph.model(dtype), target=target, verify=False)
    return result.model.SerializeToString(), result.library


def _sample(array):
    """Elements from all over, and the last ones."""
    flat = array.ravel()
    step = flat.size // CHECKED_ELEMENTS | 1
    return np.concatenate([flat[::step], flat[-CHECKED_ELEMENTS // 16 :]], dtype=np.float32)


def measure(subgraph, sizes, dtype, device, optimised):
    """The least microseconds of the copy, of stock onnxruntime and of each optimised model."""
    feeds, setup = subgraph.feeds(sizes, dtype), Setup(device)
    stock = Stopwatch(subgraph.model(dtype).SerializeToString(), None, feeds, setup)
    fused = [Stopwatch(model, library, feeds, setup) for model, library in optimised]
    traffic = sum(array.nbytes for array in (*feeds.values(), *stock.outputs()))
    copy = Stopwatch(COPY, None, {"x": np.ones(traffic // 8, np.float32)}, setup)
    times = np.min(race([copy, stock, *fused], SECONDS), 1) * 1e6
    wide = subgraph.feeds(sizes, "float32")
    (exact,) = Stopwatch(subgraph.model("float32").SerializeToString(), None, wide, setup).outputs()
    for each in fused:
        miss = np.linalg.norm(_sample(each.outputs()[0]) - _sample(exact))
        if not miss <= TOLERANCE[dtype] * np.linalg.norm(_sample(exact)):
            raise ValueError(f"a wrong result at {sizes}")
    return times


def _measured(subgraph, sizes, options):
    optimised = built(subgraph, options.dtype, options.device)
    return measure(subgraph, sizes, options.dtype, options.device, [optimised])


def sweep(options):
    shapes = [*((SWEPT_ELEMENTS // length, length) for length in LENGTHS), *FEW_ROWS]
    dynamic = {name: each for name, each in SUBGRAPHS.items() if "[N,M]" in each.inputs}
    print(f"Time over a copy's (speed-up over onnxruntime)\n{'rows x length':>20}", end="")
    print("".join(f"{name:>22}" for name in dynamic))
    for rows, length in shapes:
        times = (_measured(each, {"N": rows, "M": length}, options) for each in dynamic.values())
        cells = (f"{fused / copy:.1f} ({stock / fused:.1f}x)" for copy, stock, fused in times)
        print(f"{f'{rows} x {length}':>20}", *(f"{cell:>21}" for cell in cells), flush=True)


def table(options):
    print(f"{'microseconds':24}{'copy':>8}{'onnxruntime':>13}{'graphopt':>10}{'speed-up':>10}")
    speedups = {}
    for name, subgraph in SUBGRAPHS.items():
        copy, stock, fused = _measured(subgraph, subgraph.sizes_on(options.device), options)
        speedups[name] = stock / fused
        print(f"{name:24}{copy:8.0f}{stock:13.0f}{fused:10.0f}{stock / fused:9.1f}x", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(speedups.values()):.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=list(TOLERANCE), default="float32")
    parser.add_argument("--sweep", action="store_true")
    options = parser.parse_args()
    working_device(options.device)
    (sweep if options.sweep else table)(options)


if __name__ == "__main__":
    main()
