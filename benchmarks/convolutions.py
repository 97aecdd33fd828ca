"""Times convolutions beside onnxruntime's, over channels, windows and sizes of image.

python -m benchmarks.convolutions [--channels 3 64] [--windows 3x3/2] [--sizes 7 56]

A model is three like layers with a Relu after each, so each side pays for its layout at both ends.
A window is its taps, then /STRIDE, and then `d` for a depthwise one.
"""

import argparse
import re
import statistics

import numpy as np
import onnx.parser
from onnx import numpy_helper

import graphopt
from graphopt.timing.stopwatch import Setup, Stopwatch, race

CHANNELS, SIZES, LAYERS = (8, 19, 64, 200), (7, 20, 57, 112), 3
WINDOWS = ("1x1", "3x3", "3x3/2", "5x5", "3x3d", "7x7d")
_MOST_TERMS = 4e9


def model_of(channels, window):
    height, width, stride, depthwise = re.fullmatch(r"(\d+)x(\d+)(?:/(\d+))?(d?)", window).groups()
    taps, group = [int(height), int(width)], channels if depthwise else 1
    form = (
        f"group = {group}, pads = {[n // 2 for n in taps] * 2}, strides = {[int(stride or 1)] * 2}"
    )
    layers = (f"c{i} = Conv<{form}>(x{i}, w) x{i + 1} = Relu(c{i})" for i in range(LAYERS))
    ends = f"(float[1,{channels},H,W] x0) => (float[1,{channels},?,?] x{LAYERS})"
    header = '<ir_version: 10, opset_import: ["": 18]>'
    model = onnx.parser.parse_model(f"{header} g {ends} {{{' '.join(layers)}}}")
    weight = np.random.default_rng(0).standard_normal((channels, channels // group, *taps))
    weight /= weight[0].size ** 0.5
    model.graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), "w"))
    return model, weight.size


def gains(channels, window, options):
    """The speed-up for each size. A case that would take too long is left out."""
    model, terms = model_of(channels, window)
    result = graphopt.optimize(model, target="cpu", verify=False)
    sides, watches = ((model, None), (result.model, result.library)), []
    for size in (size for size in options.sizes if terms * size**2 < _MOST_TERMS):
        feeds = {"x0": np.random.default_rng(0).standard_normal((1, channels, size, size), "f4")}
        watches = watches or [
            Stopwatch(each.SerializeToString(), library, feeds, Setup()) for each, library in sides
        ]
        for watch in watches:
            watch.warm_up(feeds)
        stock, ours = map(min, race(watches, options.seconds))
        np.testing.assert_allclose(*(watch.outputs()[0] for watch in watches), atol=1e-3)
        yield stock / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--channels", type=int, nargs="+", default=CHANNELS)
    parser.add_argument("--windows", nargs="+", default=WINDOWS)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--seconds", type=float, default=0.2)
    options, found = parser.parse_args(), []
    print(f"{'side of the image':18}", *(f"{size:>6}" for size in options.sizes))
    for window in options.windows:
        for channels in options.channels:
            found += (row := list(gains(channels, window, options)))
            print(f"{window:7}{channels:>5} wide ", *(f"{gain:5.2f}x" for gain in row), flush=True)
    print(f"Geometric mean {statistics.geometric_mean(found):.2f}x, least {min(found):.2f}x")


if __name__ == "__main__":
    main()
