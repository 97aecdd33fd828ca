"""`graphopt passes`."""

import click

from graphopt.cli.common import Command


@click.command(cls=Command)
def passes() -> None:
    """List the passes, in the order in which they run."""
    from graphopt.optimization import all_passes

    for each in all_passes():
        click.echo(f"{each.name:16}{each.summary}")
