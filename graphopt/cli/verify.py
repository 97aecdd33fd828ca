"""`graphopt verify`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from graphopt.cli.common import FILE, Command, check_options, echo_json, reading_options, warn

if TYPE_CHECKING:
    from graphopt.padding.outputs import PaddingOption


@click.command(cls=Command)
@click.argument("a", type=FILE)
@click.argument("b", type=FILE)
@reading_options
@check_options
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")
def verify(
    a: Path,
    b: Path,
    inputs: Sequence[Path],
    strict: bool,
    custom_ops: Sequence[Path],
    rtol: float | None,
    atol: float | None,
    padding: PaddingOption,
    last_token: tuple[str, ...],
    as_json: bool,
    **bounds: Mapping[str, float],
) -> None:
    """Run two models on the same inputs, and name the first tensor in which B differs from A.

    A library beside either model is loaded. Exits 0 if they agree, 1 if they differ, and 2 on
    trouble. An inconclusive check exits 2, or 1 with --strict, which also requires that every
    kernel of either model has run. --padding and --last-token apply to A.
    """
    from graphopt.explain.terminal import show_comparison, warn_if_inconclusive
    from graphopt.padding.outputs import Reading
    from graphopt.verify.judging.measures import limits_of
    from graphopt.verify.judging.reference import Criteria
    from graphopt.verify.pair import verify_files

    criteria = Criteria(rtol, atol, limits_of(**bounds))
    found = verify_files(a, b, inputs, criteria, custom_ops, strict, Reading(padding, last_token))
    warn(found["warnings"])
    (echo_json if as_json else show_comparison)(found)
    warn_if_inconclusive(found, "The models are not known to agree.")
    codes = {"passed": 0, "failed": 1, "inconclusive": 1 if strict else 2}
    click.get_current_context().exit(codes[found["status"]])
