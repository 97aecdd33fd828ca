"""Timing models and kernels on the device at hand: `graphopt bench` and `--tune`."""
