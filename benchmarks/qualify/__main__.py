"""Checks and times graphopt on a GPU, most important first, and writes DIR/report.md.

python -m benchmarks.qualify --device cuda --out DIR

It needs no network. Run it again with the same DIR, and it does only what has not passed yet.
`--device cpu` is a rehearsal: the CPU and the emulator stand in for the GPU. On any
machine, `--device cpu --only instructions` checks and times each of the CPU's instruction sets.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from benchmarks.qualify.results import Results, machine
from benchmarks.qualify.setting import Setting
from benchmarks.qualify.steps import STEPS
from graphopt.errors import InputError
from graphopt.timing.workload import working_device


def run_step(name, results, seconds):
    """In a process of its own, which ends with all its children if the time runs out."""
    command = [sys.executable, "-m", "benchmarks.qualify.steps", name, results.folder]
    started = time.monotonic()
    with results.log(name).open("w") as log:
        child = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            code = child.wait(seconds)
            ending = f"crashed with exit status {code}" if code else "finished"
        except subprocess.TimeoutExpired:
            ending = "ran out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    results.end(name, ending, time.monotonic() - started)


@click.command(help=__doc__)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", show_default=True)
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(STEPS)), help="Run just this step.")
@click.option("--skip", multiple=True, type=click.Choice(list(STEPS)), help="Leave this step out.")
@click.option("--seconds", default=560.0, show_default=True, help="For all the steps together.")
@click.option("--small", is_flag=True, help="Tiny sizes, and one case of each kind.")
@click.option(
    "--model",
    "models",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="Also time this model, on the .npz files of inputs that lie beside it.",
)
def main(device, out, only, skip, seconds, small, models):
    deadline = time.monotonic() + seconds
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a step's children end too
    try:
        results = Results.begun(out, Setting(working_device(device), small, models), machine())
    except InputError as error:
        raise click.UsageError(str(error)) from None
    wanted = [name for name in STEPS if name in (only or STEPS) and name not in skip]
    pending = [name for name in wanted if results.verdict(name) != "passed"]
    for number, name in enumerate(pending):
        # A step may overrun its share of what is left, but not so far as to starve the others.
        share = STEPS[name].weight / sum(STEPS[later].weight for later in pending[number:])
        run_step(name, results, (deadline - time.monotonic()) * min(2 * share, 1))
        results.write_report(STEPS)
        click.echo(f"{name}: {results.verdict(name)}", err=True)
    click.echo(results.write_report(STEPS))
    sys.exit(any(results.verdict(name) != "passed" for name in wanted))


if __name__ == "__main__":
    main()
