"""The commands. Anything slow to import is imported inside them, so that `--help` is instant."""

import click

from graphopt.cli.diff import diff
from graphopt.cli.optimize import optimize
from graphopt.cli.passes import passes
from graphopt.version import VERSION


@click.group(
    commands=[diff, optimize, passes], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(VERSION, prog_name="graphopt")
def main() -> None:
    """Simplify ONNX models and compile fused CUDA and CPU kernels for onnxruntime."""
