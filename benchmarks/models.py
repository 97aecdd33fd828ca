"""Times whole models: stock onnxruntime, and graphopt's result with its library and without.

python -m benchmarks.models FOLDER... [--device cuda] [--chart FILE.svg]

Each folder holds model.onnx and one or more feeds*.npz.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

import graphopt
from benchmarks.chart import bar_chart
from graphopt.timing.stopwatch import Setup, Stopwatch, race


def speedups(folder, options, scratch):
    """(with the library, without it) for each of the feeds."""
    original, files = folder / "model.onnx", sorted(folder.glob("feeds*.npz"))
    result = graphopt.optimize(original, inputs=files[0])
    optimised, nodes = result.save(scratch / "model.onnx")["model"], result.stats["nodes"]
    for file in files:
        feeds, setup = dict(np.load(file)), Setup(options.device)
        sides = ((original, None), (optimised, result.library), (optimised, None))
        rivals = [Stopwatch(*side, feeds, setup) for side in sides]
        stock, fused, bare = np.array(race(rivals, options.seconds))
        for want, *found in zip(*(rival.outputs() for rival in rivals), strict=True):
            tolerance = 1e-2 if want.dtype == np.float16 else 1e-3
            wide = want.astype(np.float32)
            if not all(np.linalg.norm(x - wide) <= tolerance * np.linalg.norm(wide) for x in found):
                sys.exit(f"wrong result on {file}")
        ratios = np.median(stock / fused), np.median(stock / bare)
        shape = "x".join(map(str, next(iter(feeds.values())).shape))
        counts = f"{nodes['before']} -> {nodes['after']}"
        print(f"{folder.name:18}{shape:14}{counts:>14}{np.median(stock) * 1e3:10.1f}", end="")
        print(*(f"{ratio:11.2f}x" for ratio in ratios), flush=True)
        yield ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=float, default=10, help="for each of a model's feeds")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    print(f"{'':18}{'first input':14}{'nodes':>14}{'stock ms':>10}{'library':>12}{'without':>13}")
    means = {}
    for folder in options.folders:
        with tempfile.TemporaryDirectory() as scratch:
            rows = list(speedups(folder, options, Path(scratch)))
        means[folder.name] = list(map(statistics.geometric_mean, zip(*rows, strict=True)))
    fused, bare = map(statistics.geometric_mean, zip(*means.values(), strict=True))
    print(f"geometric mean: {fused:.3f}x with the library, {bare:.3f}x without")
    if options.chart:
        title = f"Whole models: speed-up over stock onnxruntime, {options.device.upper()}"
        options.chart.write_text(bar_chart(title, {name: m[0] for name, m in means.items()}))


if __name__ == "__main__":
    main()
