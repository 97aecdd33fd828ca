from tests.explain.conftest import cli, save

__all__ = ["cli", "save"]
