"""`graphopt diff`."""

from __future__ import annotations

import gc
from pathlib import Path

import click

from graphopt.cli.common import FILE, Command, echo_json
from graphopt.diff.budgets import NAMES, Budget
from graphopt.diff.changes import KINDS


def _listed(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return [word.strip() for part in given for word in part.split(",") if word.strip()]


@click.command(cls=Command)
@click.argument("old", type=FILE)
@click.argument("new", type=FILE)
@click.option(
    "--ignore",
    multiple=True,
    callback=_listed,
    metavar="KIND,...",
    help=f"Do not count these kinds of change: {', '.join(KINDS)}.",
)
@click.option(
    "--budget",
    "limits",
    multiple=True,
    callback=_listed,
    metavar="NAME[=LIMIT],...",
    help=f"Fail only if one of these is exceeded: {', '.join(NAMES)}."
    " A limit is like 500, +10 or +2%; without one, nothing may grow.",
)
@click.option("--update", is_flag=True, help="Write a snapshot of NEW to OLD.")
@click.option("--all", "complete", is_flag=True, help="List every change in full.")
@click.option("--json", "as_json", is_flag=True, help="Print every change as JSON.")
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
def diff(
    old: Path,
    new: Path,
    ignore: list[str],
    limits: list[str],
    update: bool,
    complete: bool,
    as_json: bool,
    markdown: bool,
) -> None:
    """Show what differs between two models, or a snapshot and a model.

    Inner names, the order of nodes and which file holds the weights do not count. Exits 0 if they
    are the same, 1 if they differ, and 2 on trouble.
    """
    if unknown := set(ignore).difference(KINDS):
        raise click.UsageError(f"--ignore takes {', '.join(KINDS)}, not {min(unknown)!r}")
    if as_json and markdown:
        raise click.UsageError("give --json or --markdown, not both")
    budgets = list(map(Budget.parse, limits))
    context = click.get_current_context()
    gc.disable()  # all that is made lives to the end, and each collection would walk it again
    context.call_on_close(gc.enable)
    context.call_on_close(gc.freeze)  # it is called first, and spares the one that is then due
    from graphopt.diff import comparison, snapshot
    from graphopt.diff.render import Report

    before = comparison.load_to_update(old) if update else comparison.load(old)
    after = comparison.load(new)
    compared = comparison.compare(before or after, after, ignore)
    report = Report(compared, [budget.check(compared) for budget in budgets], complete)
    accepted = report.passed or (update and not budgets)
    if update and accepted:
        snapshot.write(after, old)
    if as_json:
        echo_json(report.json())
    elif markdown:
        click.echo(report.markdown())
    elif before or budgets:
        report.show()
    if update:
        click.echo(f"Wrote {old}" if accepted else f"{old} was left as it is", err=True)
    elif before and before.stored_bytes is None:
        lacking = "records neither a device's own kernels nor the weights' size as stored"
        click.echo(f"{old} {lacking}; --update adds them", err=True)
    context.exit(0 if accepted else 1)
