"""Attributes as Python values. A kind that no rule reads stays an AttributeProto."""

from __future__ import annotations

from typing import Any

from onnx import AttributeProto, helper

from graphopt.ir.tensor import Tensor


def from_attribute(proto: AttributeProto) -> Any:
    if proto.type in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING):
        return helper.get_attribute_value(proto)
    if proto.type == AttributeProto.INTS:
        return tuple(proto.ints)
    if proto.type == AttributeProto.FLOATS and proto.floats:
        return tuple(proto.floats)
    return proto


def to_attribute(name: str, value: Any) -> AttributeProto:
    if isinstance(value, AttributeProto):
        proto = AttributeProto()
        proto.CopyFrom(value)
        proto.name = name
        return proto
    if isinstance(value, Tensor):
        return helper.make_attribute(name, value.to_proto())
    return helper.make_attribute(
        name, value, attr_type=AttributeProto.INTS if value == () else None
    )
