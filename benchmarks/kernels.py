"""Times fused kernels beside stock onnxruntime and a plain copy of the same bytes.

python -m benchmarks.kernels [--device cuda] [--dtype float16] [--chart FILE.svg]
python -m benchmarks.kernels --sweep      row counts and lengths from 0 to a million
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

import graphopt
from benchmarks.chart import bar_chart
from benchmarks.subgraphs import SUBGRAPHS

ROUNDS = 9
TOLERANCE = {"float32": 1e-4, "float16": 2e-3}
LENGTHS = (1, 2, 3, 7, 8, 17, 64, 127, 1021, 8191, 8209, 65537, 1_000_000)
FEW_ROWS = ((0, 64), (1, 1), (1, 1021), (1, 1_000_000), (1_000_000, 3), (15, 100_003))
SWEPT_ELEMENTS = 2_000_000
COPY = """<ir_version: 8, opset_import: ["": 17]> copy (float[N] x) => (float[N] y) {
    y = Identity(x) }"""


class Bound:
    """A model with its tensors resident on the device."""

    def __init__(self, path, feeds, device):
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = graphopt.load(path, [f"{device.upper()}ExecutionProvider"], options)
        self.binding = self.session.io_binding()
        self.inputs = {k: ort.OrtValue.ortvalue_from_numpy(v, device) for k, v in feeds.items()}
        for name, value in self.inputs.items():
            self.binding.bind_ortvalue_input(name, value)
        self.binding.bind_output("y", device)
        self.queued = ort.RunOptions()
        self.queued.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.calls = 20 if device == "cuda" else 2
        self.microseconds()

    def microseconds(self):
        start = time.perf_counter()
        for _ in range(self.calls - 1):
            self.session.run_with_iobinding(self.binding, self.queued)
        self.session.run_with_iobinding(self.binding)
        return (time.perf_counter() - start) / self.calls * 1e6

    def output(self):
        return self.binding.copy_outputs_to_cpu()[0]


def measure(subgraph, sizes, options, folder):
    """The least time of the copy, of stock onnxruntime and of graphopt, taken in turns."""
    model, random = subgraph.model(options.dtype), np.random.default_rng(0)
    feeds = {}
    for info in model.graph.input:
        shape = [d.dim_value or sizes[d.dim_param] for d in info.type.tensor_type.shape.dim]
        feeds[info.name] = (random.standard_normal(shape, np.float32) + 0.3).astype(options.dtype)
    onnx.save(model, folder / "stock.onnx")
    onnx.save(subgraph.model("float32"), folder / "wide.onnx")
    onnx.save(onnx.parser.parse_model(COPY), folder / "copy.onnx")
    target = "cpu" if options.device == "cpu" else "all"
    graphopt.optimize(model, target=target, verify=False).save(folder / "fused.onnx")
    stock, fused = (Bound(folder / f"{n}.onnx", feeds, options.device) for n in ("stock", "fused"))
    traffic = sum(array.nbytes for array in (*feeds.values(), stock.output()))
    copy = Bound(folder / "copy.onnx", {"x": np.ones(traffic // 8, np.float32)}, options.device)
    rounds = [[each.microseconds() for each in (copy, stock, fused)] for _ in range(ROUNDS)]
    wide = {name: array.astype(np.float32) for name, array in feeds.items()}
    exact = Bound(folder / "wide.onnx", wide, options.device).output()
    if not np.linalg.norm(fused.output() - exact) <= TOLERANCE[options.dtype] * np.linalg.norm(
        exact
    ):
        sys.exit(f"wrong result at {sizes}")
    return np.min(rounds, 0)


def sweep(options, folder):
    shapes = [*((SWEPT_ELEMENTS // length, length) for length in LENGTHS), *FEW_ROWS]
    dynamic = {name: each for name, each in SUBGRAPHS.items() if "M" in each.sizes}
    print(f"Time over a copy's (speed-up over onnxruntime)\n{'rows x length':>20}", end="")
    print("".join(f"{name:>22}" for name in dynamic))
    for rows, length in shapes:
        times = (
            measure(each, {"N": rows, "M": length}, options, folder) for each in dynamic.values()
        )
        cells = (f"{fused / copy:.1f} ({stock / fused:.1f}x)" for copy, stock, fused in times)
        print(f"{f'{rows} x {length}':>20}", *(f"{cell:>21}" for cell in cells), flush=True)


def race(options, folder):
    print(f"{'microseconds':24}{'copy':>8}{'onnxruntime':>13}{'graphopt':>10}{'speed-up':>10}")
    speedups = {}
    for name, subgraph in SUBGRAPHS.items():
        sizes = subgraph.sizes | {
            "N": subgraph.sizes["N"] * (16 if options.device == "cuda" else 1)
        }
        copy, stock, fused = measure(subgraph, sizes, options, folder)
        speedups[name] = stock / fused
        print(f"{name:24}{copy:8.0f}{stock:13.0f}{fused:10.0f}{stock / fused:9.1f}x", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(speedups.values()):.2f}x")
    if options.chart:
        title = f"Speed-up over stock onnxruntime: {options.device.upper()}, {options.dtype}"
        options.chart.write_text(bar_chart(title, speedups))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=list(TOLERANCE), default="float32")
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (sweep if options.sweep else race)(options, Path(folder))


if __name__ == "__main__":
    main()
