"""Running a model, or a variant of it, in a process of its own."""
