"""A model's kernels without building them, and the sizes that they meet."""

from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.ir import scalar as sc
from graphopt.optimization import Optimization, Options


def planned_kernels(model, **options):
    source = Source(model)
    run = Optimization(source, import_model(source), Options(**options))
    run.plan()
    return run.kernels


def kernel_sizes(kernel, dims):
    """The kernel's own dims, where the model's have these sizes by name."""
    return {
        dim: sc.evaluate(size, {free: dims[free.name] for free in size.free})
        for dim, size in kernel.likely.items()
    }
