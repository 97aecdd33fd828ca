import json

import pytest

from tests.explain.conftest import cli, save, wrong_rule, wrong_softsign

__all__ = ["cli", "save", "wrong_rule", "wrong_softsign"]


@pytest.fixture
def compare(cli, save):
    """`graphopt verify` on two models, which must exit with this code."""

    def run(a, b, code, words=""):
        save(a, "a.onnx")
        save(b, "b.onnx")
        return json.loads(cli(f"verify a.onnx b.onnx --json {words}", code).stdout)

    return run
