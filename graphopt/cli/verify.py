"""`graphopt verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from graphopt.cli.common import FILE, Command, check_options, echo_json, warn

_EXIT_CODES = {"passed": 0, "failed": 1, "inconclusive": 2}


@click.command(cls=Command)
@click.argument("a", type=FILE)
@click.argument("b", type=FILE)
@check_options
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")
def verify(a: Path, b: Path, as_json: bool, **options: Any) -> None:
    """Run two models on the same inputs, and name the first tensor in which B differs from A.

    A library beside either model is loaded. Exits 0 if they agree, 1 if they differ, and 2 on
    trouble or if the check is inconclusive.
    """
    from graphopt.explain.terminal import show_comparison
    from graphopt.verify.pair import verify_files

    found = verify_files(a, b, **options)
    warn(found["warnings"])
    (echo_json if as_json else show_comparison)(found)
    click.get_current_context().exit(_EXIT_CODES[found["status"]])
