"""The kernel library: launchers, host code for onnxruntime, the build and its cache."""
