"""The kernels that only one device has. Importing inlines them, so their nodes are marked first."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import onnx

from graphopt.io.validity import as_text, check_expansion, nodes_in
from graphopt.ir.model import CALL_DOMAIN, Device
from graphopt.ir.node import Node

DEVICES = tuple(device.name.lower() for device in Device if device is not Device.ALL)
_MARKED_DOMAIN = f"{CALL_DOMAIN}.marked"
_MARK = f"{CALL_DOMAIN}.launch"


class Launch(NamedTuple):
    """One call of such a function."""

    device: str
    number: int


def launches_of(node: Node) -> tuple[Launch, ...]:
    marks = (text.split() for key, text in node.origin.metadata if key == _MARK)
    return tuple(Launch(device, int(number)) for device, number in marks)


def mark_launches(model: onnx.ModelProto) -> None:
    """Give each call a copy of its function, whose nodes say which calls they are inside."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    check_expansion(model.graph, functions)
    devices = {
        key: device.name.lower()
        for key, function in functions.items()
        if as_text(function.domain).startswith(f"{CALL_DOMAIN}.")
        and (device := Device.of(as_text(function.name))) is not Device.ALL
    }

    def mark(nodes: Iterable[onnx.NodeProto]) -> None:
        for call in nodes_in(nodes):
            if (key := (call.domain, call.op_type, call.overload)) not in devices:
                continue
            number, copy = len(model.functions), model.functions.add()
            copy.CopyFrom(functions[key])
            copy.domain = call.domain = _MARKED_DOMAIN
            copy.overload = call.overload = str(number)
            outer = [entry for entry in call.metadata_props if entry.key == _MARK]
            for node in copy.node:
                node.metadata_props.extend(outer)
                node.metadata_props.add(key=_MARK, value=f"{devices[key]} {number}")
            mark(copy.node)

    if devices:
        mark(model.graph.node)
