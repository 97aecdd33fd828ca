"""The process that has onnxruntime-gpu and the stand-in. It serves as the README says to."""

import ctypes
import pickle
import sys

import onnxruntime as ort

model, library, all_feeds, architecture, driver, cuda_options = pickle.load(sys.stdin.buffer)
stand_in = ctypes.CDLL("libcuda.so.1")
stand_in.take_events.restype = ctypes.c_char_p
stand_in.choose_gpu(architecture, driver)

options = ort.SessionOptions()
if library is not None:
    options.register_custom_ops_library(str(library))
provider = cuda_options.pop("provider", ("CUDAExecutionProvider", {"sdpa_kernel": "631"}))
if cuda_options:
    provider[1].update(cuda_options)
session = ort.InferenceSession(model, options, [provider], enable_fallback=False)

runs = []
for feeds in all_feeds:
    binding, error = session.io_binding(), ""
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        binding.bind_output(output.name, "cpu" if isinstance(provider, str) else "cuda")
    stand_in.take_events()
    try:
        session.run_with_iobinding(binding)
    except RuntimeError as failure:
        error = str(failure)
    runs.append((stand_in.take_events().decode(), error))
pickle.dump(runs, sys.stdout.buffer)
