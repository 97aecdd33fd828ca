"""Graph passes, one to a file, and the manager that runs them to a fixed point."""
