"""The command for long runs."""

import sys

import click

from tests.fuzz import scalars
from tests.fuzz.batches import QUICK, runnable_instruction_sets
from tests.fuzz.routes import Setup, Tally
from tests.fuzz.running import GENERATORS, Runner
from tests.fuzz.shrinking import show


def _batches(generator, seeds, batch, sanitize, build, gpu, shrink):
    sets = runnable_instruction_sets()
    with Runner(sanitize) as runner:
        for start in range(0, len(seeds), batch):
            setup = Setup(
                isa=sets[seeds[start] // batch % len(sets)],
                flags=QUICK if build == "quick" else (),
                generator=generator,
                released=build == "released" or gpu,
                gpu=gpu,
            )
            tally = runner.run(seeds[start : start + batch], setup)
            for fault in {each.case.seed: each for each in reversed(tally.faults)}.values():
                click.echo(f"\n{show(runner.shrink(fault, setup) if shrink else fault)}")
            yield tally


@click.command()
@click.argument("generator", type=click.Choice([*GENERATORS, "scalars"]))
@click.argument("first", type=int)
@click.argument("stop", type=int)
@click.option("--batch", type=click.IntRange(1), default=50, help="Graphs to a library.")
@click.option(
    "--build",
    type=click.Choice(["quick", "optimised", "released"]),
    default="quick",
    help="A batch at -O0, a batch at -O2, or each graph's own library, as users get it.",
)
@click.option("--sanitize", is_flag=True, help="Build with AddressSanitizer and UBSan.")
@click.option("--gpu", is_flag=True, help="Run released builds on the GPU, not in the emulator.")
@click.option("--shrink/--no-shrink", default=True, help="Make each failing graph small.")
def main(generator, first, stop, **options):
    """Try the seeds from FIRST up to STOP. The exit status is 1 if a fault is found."""
    total, seeds = Tally(), range(first, stop)
    if generator == "scalars":
        for seed in seeds:
            if complaint := scalars.complaint(seed, total.counts):
                click.echo(f"seed {seed}: {complaint}")
                total.faults.append(complaint)
    else:
        for tally in _batches(generator, seeds, **options):
            total.add(tally)
            click.echo(f"{total.counts['graphs']} graphs, {len(total.faults)} faults", err=True)
    for name, count in [*sorted(total.counts.items()), ("faults", len(total.faults))]:
        click.echo(f"{count:>14,}  {name}")
    for stage, seconds in sorted(total.seconds.items()):
        click.echo(f"{seconds / total.counts['graphs']:>14.3f}  CPU seconds a graph, {stage}")
    sys.exit(bool(total.faults))


if __name__ == "__main__":
    main()
