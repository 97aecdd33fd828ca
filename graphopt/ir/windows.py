"""The geometry of the operators that slide a window over an image."""

from __future__ import annotations

from typing import NamedTuple

from graphopt.ir import scalar as sc
from graphopt.ir.node import Node
from graphopt.ir.operators import NotKnown, dims
from graphopt.ir.scalar import Expr
from graphopt.ir.types import shape_of


class Window(NamedTuple):
    """Along one axis of this `size`, which is padded by `before` and `after`."""

    size: Expr
    taps: Expr
    stride: int
    dilation: int
    before: Expr
    after: Expr

    @property
    def span(self) -> Expr:
        return (self.taps - 1) * self.dilation + 1

    @property
    def room(self) -> Expr:
        """How far the window can slide."""
        return self.size + self.before + self.after - self.span

    @property
    def always_fits(self) -> bool:
        """Whether it has room in any image that is not empty."""
        return self.room.lo >= 0 or sc.is_nonnegative(self.room - self.size + 1)


def windows(node: Node) -> list[Window]:
    """Raises NotKnown where onnxruntime has its own ideas on the padding."""
    sizes = dims(node)[2:]
    count, mode = len(sizes), node.attribute("auto_pad", b"NOTSET")
    taps = shape_of(node.attribute("kernel_shape", ())) or dims(node, 1)[2:]
    strides, dilations = (node.attribute(name) or (1,) * count for name in ("strides", "dilations"))
    pads = shape_of(node.attribute("pads") or (0,) * 2 * count)
    if node.kind.startswith("Conv") and node.operand(1).type.rank not in (None, count + 2):
        raise NotKnown
    if {len(taps), len(strides), len(dilations), len(pads) / 2} != {count}:
        raise NotKnown
    if not count or min(*strides, *dilations) < 1:
        raise NotKnown
    fields = zip(sizes, taps, strides, dilations, pads[:count], pads[count:], strict=True)
    found = [Window(*each) for each in fields]
    if mode == b"NOTSET":
        return found
    is_plain = node.kind in ("AveragePool", "Conv", "MaxPool") and max(dilations) == 1
    is_plain &= not any(node.attribute("pads", ())) and not node.attribute("ceil_mode")
    if not is_plain or mode not in (b"VALID", b"SAME_UPPER", b"SAME_LOWER"):
        raise NotKnown
    return found if mode == b"VALID" else [_same(each, mode == b"SAME_LOWER") for each in found]


def _same(window: Window, is_lower: bool) -> Window:
    if window.taps.lo < window.stride:  # the padding may be negative, and releases differ on that
        raise NotKnown
    places = sc.ceil_div(window.size, window.stride)
    total = (places - 1) * window.stride + window.taps - window.size  # never negative
    before = (total + int(is_lower)) // 2
    return window._replace(before=before, after=total - before)
