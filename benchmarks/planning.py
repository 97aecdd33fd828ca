"""A model's kernels without building them, and the sizes that they meet."""

from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.ir import scalar as sc
from graphopt.ir.model import Call, Device
from graphopt.optimization import Optimization, Options


def _planned(model, **options):
    source = Source(model)
    run = Optimization(source, import_model(source), Options(**options))
    run.plan()
    return run


def planned_kernels(model, **options):
    return _planned(model, **options).kernels


def gpu_kernels(model):
    """Those that a session on a GPU runs, under the default options."""

    def called(graph):
        for call in (node for node in graph.operators() if isinstance(node, Call)):
            yield from called(call.function) if call.device is Device.CPU else [call.op.name]

    run = _planned(model)
    names = set(called(run.optimised.graph))
    return [kernel for kernel in run.kernels if kernel.name in names]


def kernel_sizes(kernel, dims):
    """The kernel's own dims, where the model's have these sizes by name."""
    return {
        dim: sc.evaluate(size, {free: dims[free.name] for free in size.free})
        for dim, size in kernel.likely.items()
    }


def taken(choice, sizes):
    """The schedules that a launcher picks at these sizes."""
    return next(found for condition, found in choice.options if sc.evaluate(condition, sizes))
