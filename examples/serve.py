"""Serving needs no graphopt: plain onnxruntime, and one call to register the library."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

MODEL = """<ir_version: 8, opset_import: ["": 17]>
swiglu (float[rows, 256] gate, float[rows, 256] up) => (float[rows, 256] y) {
    sigmoid = Sigmoid(gate)
    swish = Mul(gate, sigmoid)
    y = Mul(swish, up)
}"""


def main(folder):
    # Once, on a build machine.
    onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")
    subprocess.run(
        [sys.executable, "-m", "graphopt", "optimize", folder / "model.onnx"], check=True
    )

    # On the server. For a GPU, put ("CUDAExecutionProvider", {"sdpa_kernel": "631"}) first: the
    # option keeps attention from cuDNN, which would stall on each new shape.
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(folder / "model.opt.so"))
    providers = ["CPUExecutionProvider"]
    fast = onnxruntime.InferenceSession(folder / "model.opt.onnx", options, providers=providers)
    plain = onnxruntime.InferenceSession(folder / "model.opt.onnx", providers=providers)

    gate, up = np.random.default_rng(0).standard_normal((2, 5, 256), np.float32)
    for session in (fast, plain):
        (y,) = session.run(None, {"gate": gate, "up": up})
        np.testing.assert_allclose(y, gate / (1 + np.exp(-gate)) * up, atol=1e-5)
    print("The model gives the same result with its library and without it.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
