"""Making a failing case small, and showing it."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from graphopt.io.runtime import RuntimeFailure
from tests.fuzz import steps
from tests.fuzz.draft import pruned
from tests.fuzz.oracle import Oracle


def _edited(case, values, outputs=None, cut=None):
    """With these outputs, or with the results of the node `cut` as inputs."""
    graph, opset = case.model.graph, case.model.opset_import[0].version
    inputs = list(graph.input)
    for name in cut.output if cut else ():
        dims = zip(*(each[name].shape for each in values), strict=True)
        shape = [dim[0] if len(set(dim)) == 1 else None for dim in dims]
        code = steps.code_of(values[0][name].dtype)
        inputs.append(helper.make_tensor_value_info(name, code, shape))
    infos = [steps.declared(name, values[0][name]) for name in outputs] if outputs else graph.output
    nodes = [node for node in graph.node if node is not cut]
    model = pruned(steps.model_of(nodes, inputs, infos, opset, graph.initializer))
    feeds = [{info.name: each[info.name] for info in model.graph.input} for each in values]
    return replace(case, model=model, feeds=feeds)


def _weight(case):
    return len(case.model.graph.node), len(case.model.graph.output), len(case.feeds)


def smaller(case):
    """Valid cases that are one step smaller, the smallest first."""
    values = [steps.interpret(case.model, feeds) for feeds in case.feeds]
    nodes = [node for node in case.model.graph.node if node.op_type not in steps.MAKES_A_LIST]
    outputs = [info.name for info in case.model.graph.output]
    found = [_edited(case, values, outputs=[name]) for node in nodes for name in node.output]
    found += [_edited(case, values, [o for o in outputs if o != gone]) for gone in outputs]
    found += [_edited(case, values, cut=n) for n in nodes if not set(n.output) & set(outputs)]
    found += [replace(case, feeds=[feeds]) for feeds in case.feeds]
    valid = []
    for candidate in sorted(found, key=_weight):
        try:
            Oracle.for_each(candidate.model, candidate.feeds)
        except RuntimeFailure:
            continue
        if _weight(candidate) < _weight(case):
            valid.append(candidate)
    return valid


def shrink(fault, check):
    """`check` gives the faults among some cases. One on the same route counts as the same."""
    while alike := [each for each in check(smaller(fault.case)) if each.route == fault.route]:
        fault = min(alike, key=lambda each: _weight(each.case))
    return fault


def show(fault):
    lines = [f"seed {fault.case.seed}, {fault.route}: {fault.complaint}", str(fault.case.options)]
    lines.append(onnx.printer.to_text(fault.case.model))
    with np.printoptions(threshold=24, edgeitems=3, linewidth=200):
        for number, feeds in enumerate(fault.case.feeds):
            shown = (f"{name}{list(x.shape)} = {x.ravel()}" for name, x in feeds.items())
            lines += [f"feed {number}: {text}" for text in shown]
    return "\n".join(lines)
