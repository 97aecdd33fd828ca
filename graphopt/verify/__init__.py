"""Checking an optimised model, and each of its kernels, against the original in onnxruntime."""
