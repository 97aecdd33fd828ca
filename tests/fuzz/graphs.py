"""The generator of graphs: one seed, one case."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import onnx

from graphopt.io.runtime import RuntimeFailure
from graphopt.ir.operators import OLDEST_OPSET
from tests.fuzz import rows  # noqa: F401  it adds its patterns
from tests.fuzz.draft import Draft, Rejected
from tests.fuzz.operators import MOVES
from tests.fuzz.oracle import Oracle
from tests.fuzz.patterns import PATTERNS
from tests.fuzz.steps import newest_opset, reads

_EVERY = MOVES | PATTERNS
_COMMON = """Add Add Sub Mul Mul Div Max Where Cast Reshape Transpose Transpose Slice Slice Concat
    Split Pad Expand Gather Unsqueeze Tile""".split()
# Unsimplified, kernels meet the operators that the passes would have removed.
_OPTIONS = [
    {"fuse": "always"},
    {"fuse": "always", "passes": "fuse,fuse-products"},
    {"fuse": "auto"},
]
_ATTEMPTS = 40  # at a seed's own move; this onnxruntime may have no kernel for it


@dataclass(frozen=True)
class Case:
    seed: int
    model: onnx.ModelProto
    feeds: list
    options: dict  # for `optimize`


def _play(g, name):
    """Make a move, and say whether it fitted."""
    try:
        made = _EVERY[name](g)
    except Rejected:
        return False
    g.pool += made if isinstance(made, list) else [made]
    return True


def _wander(g, moves):
    for _ in range(moves):
        _play(g, g.choice(g.choice([_COMMON, list(MOVES), list(PATTERNS)])))


def _draft(g, focus):
    since = onnx.defs.get_schema(focus).since_version if onnx.defs.has(focus) else OLDEST_OPSET
    newest = newest_opset()
    opset = g.randint(OLDEST_OPSET, newest) if g.odds(0.5) else g.randint(13, newest)
    g.begin(
        opset if not onnx.defs.has(focus) or onnx.defs.has(focus, opset) else min(since, newest)
    )
    _wander(g, g.randint(0, 2))
    if not any(_play(g, focus) for _ in range(3)):
        raise Rejected
    _wander(g, g.randint(0, 3))
    read = {name for node in g.nodes for name in reads(node)}
    made = {name for node in g.nodes for name in node.output}
    ends = [x for x in dict.fromkeys(g.pool) if x.name in made]
    return g.finish([x for x in ends if x.name not in read or x is ends[-1] or g.odds(0.1)])


def case(seed, themes=(*MOVES, *PATTERNS, *PATTERNS), options=None):
    """Seeds take the themes in turn, so that a short run of them has every move."""
    g = Draft(seed)
    for attempt in count():
        with suppress(Rejected, RuntimeFailure):
            focus = themes[seed % len(themes)] if attempt < _ATTEMPTS else "Add"
            model, feeds = _draft(g, focus)
            Oracle.for_each(model, feeds)  # onnxruntime's shape inference has its own say
            return Case(seed, model, feeds, options or g.choices(_OPTIONS, [15, 3, 2])[0])
    raise AssertionError
