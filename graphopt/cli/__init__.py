"""The commands. Anything slow to import is imported inside them, so that `--help` is instant."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from graphopt.cli.bench import bench
from graphopt.cli.diff import diff
from graphopt.cli.extract import extract
from graphopt.cli.inspect import inspect
from graphopt.cli.optimize import optimize
from graphopt.cli.passes import passes
from graphopt.cli.verify import verify
from graphopt.version import VERSION

_BROKEN_PIPE = 141  # what a shell reports for SIGPIPE


@contextmanager
def _minding_the_pipe() -> Iterator[None]:
    """click and rich exit 1 if the reader has gone, and CI would take that for a verdict."""
    try:
        yield
    except (BrokenPipeError, SystemExit) as end:
        if not any(isinstance(each, BrokenPipeError) for each in (end, end.__context__)):
            raise
        for descriptor in (1, 2):  # or Python would try to flush them again
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        sys.exit(_BROKEN_PIPE)


class _Program(click.Group):
    """Its help, a command's output and an error are each printed by another method."""

    parse_args = _minding_the_pipe()(click.Group.parse_args)
    invoke = _minding_the_pipe()(click.Group.invoke)

    @_minding_the_pipe()
    def main(self, *args: Any, **options: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # The locale may have no spelling for a name. And a closed pipe must show before exit.
            sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
        return super().main(*args, **options)


@click.group(
    cls=_Program,
    commands=[bench, diff, extract, inspect, optimize, passes, verify],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, prog_name="graphopt")
def main() -> None:
    """Simplify ONNX models and compile fused CUDA and CPU kernels for onnxruntime."""
    # Or onnxruntime reports each session that folds or verifies a part of the user's model.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
