"""Opening an optimised model with its library. It needs onnxruntime, and no other package."""
