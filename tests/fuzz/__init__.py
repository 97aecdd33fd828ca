"""Differential fuzzing. `python -m tests.fuzz --help` has the long runs; see CONTRIBUTING.md."""
