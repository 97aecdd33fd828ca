import shlex

import onnx
import pytest
from click.testing import CliRunner

from graphopt.cli import main
from graphopt.fusion import kernel
from graphopt.fusion.decompose import pointwise
from graphopt.passes import algebra
from graphopt.passes.rewriter import Rule
from tests.helpers import parse


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line, split as a shell would, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line, code=0, **environment):
        words = shlex.split(line.removeprefix("graphopt "))
        result = CliRunner().invoke(main, words, catch_exceptions=False, env=environment)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def save(tmp_path):
    def write(model, name="m.onnx"):
        onnx.save(parse(model) if isinstance(model, str) else model, tmp_path / name)

    return write


@pytest.fixture
def wrong_rule(monkeypatch):
    """Adds a rule to a pass. By default it drops the node."""

    def add(kind, apply=lambda node, _: node.operand(0), rules=algebra.RULES):
        monkeypatch.setitem(rules._by_kind, kind, [Rule(f"a wrong {kind}", apply)])

    return add


@pytest.fixture
def wrong_softsign(monkeypatch):
    """Makes kernels compute something else. `label` keeps them apart in the cache."""

    def install(label="the identity", formula=lambda x: x):
        monkeypatch.setitem(pointwise._PLAIN, "Softsign", formula)
        monkeypatch.setattr(kernel, "generator_digest", lambda: f"Softsign is {label}")

    return install
