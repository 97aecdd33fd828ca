"""The CPU back end: SIMD and thread schedules, and their emitter."""
