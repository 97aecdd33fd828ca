"""Times fused kernels beside stock onnxruntime and a plain copy of the same bytes.

python -m benchmarks.kernels [--device cuda] [--dtype float16]
python -m benchmarks.kernels --sweep      row counts and lengths from 0 to a million
"""

import argparse
import statistics
import sys

import numpy as np
import onnx.parser

import graphopt
from benchmarks.subgraphs import SUBGRAPHS
from graphopt.timing.stopwatch import Setup, Stopwatch, race

SECONDS = 0.5
TOLERANCE = {"float32": 1e-4, "float16": 2e-3}
LENGTHS = (1, 2, 3, 7, 8, 17, 64, 127, 1021, 8191, 8209, 65537, 1_000_000)
FEW_ROWS = ((0, 64), (1, 1), (1, 1021), (1, 1_000_000), (1_000_000, 3), (15, 100_003))
SWEPT_ELEMENTS = 2_000_000
COPY = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 17]> copy (float[N] x) => (float[N] y) { y = Identity(x) }'
).SerializeToString()


def measure(subgraph, sizes, options):
    """The least time of the copy, of stock onnxruntime and of graphopt, taken in turns."""
    model, random = subgraph.model(options.dtype), np.random.default_rng(0)
    feeds = {}
    for info in model.graph.input:
        shape = [d.dim_value or sizes[d.dim_param] for d in info.type.tensor_type.shape.dim]
        feeds[info.name] = (random.standard_normal(shape, np.float32) + 0.3).astype(options.dtype)
    setup, target = Setup(options.device), "cpu" if options.device == "cpu" else "all"
    result = graphopt.optimize(model, target=target, verify=False)
    stock = Stopwatch(model.SerializeToString(), None, feeds, setup)
    fused = Stopwatch(result.model.SerializeToString(), result.library, feeds, setup)
    traffic = sum(array.nbytes for array in (*feeds.values(), *stock.outputs()))
    copy = Stopwatch(COPY, None, {"x": np.ones(traffic // 8, np.float32)}, setup)
    times = np.min(race([copy, stock, fused], SECONDS), 1) * 1e6
    wide = {name: array.astype(np.float32) for name, array in feeds.items()}
    (exact,) = Stopwatch(subgraph.model("float32").SerializeToString(), None, wide, setup).outputs()
    miss = np.linalg.norm(fused.outputs()[0] - exact)
    if not miss <= TOLERANCE[options.dtype] * np.linalg.norm(exact):
        sys.exit(f"wrong result at {sizes}")
    return times


def sweep(options):
    shapes = [*((SWEPT_ELEMENTS // length, length) for length in LENGTHS), *FEW_ROWS]
    dynamic = {name: each for name, each in SUBGRAPHS.items() if "M" in each.sizes}
    print(f"Time over a copy's (speed-up over onnxruntime)\n{'rows x length':>20}", end="")
    print("".join(f"{name:>22}" for name in dynamic))
    for rows, length in shapes:
        times = (measure(each, {"N": rows, "M": length}, options) for each in dynamic.values())
        cells = (f"{fused / copy:.1f} ({stock / fused:.1f}x)" for copy, stock, fused in times)
        print(f"{f'{rows} x {length}':>20}", *(f"{cell:>21}" for cell in cells), flush=True)


def table(options):
    print(f"{'microseconds':24}{'copy':>8}{'onnxruntime':>13}{'graphopt':>10}{'speed-up':>10}")
    speedups = {}
    for name, subgraph in SUBGRAPHS.items():
        sizes = subgraph.sizes | {
            "N": subgraph.sizes["N"] * (16 if options.device == "cuda" else 1)
        }
        copy, stock, fused = measure(subgraph, sizes, options)
        speedups[name] = stock / fused
        print(f"{name:24}{copy:8.0f}{stock:13.0f}{fused:10.0f}{stock / fused:9.1f}x", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(speedups.values()):.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=list(TOLERANCE), default="float32")
    parser.add_argument("--sweep", action="store_true")
    options = parser.parse_args()
    (sweep if options.sweep else table)(options)


if __name__ == "__main__":
    main()
