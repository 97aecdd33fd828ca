"""The GPU back end: CUDA schedules, their emitter, and NVRTC."""
