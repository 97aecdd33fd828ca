"""Merkle digests of nodes, which are the same in every process.

The shape hash covers every size. The DAG hash covers ranks but no sizes, so it recognises one
structure at any size. A key chooses what a leaf contributes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from google.protobuf.message import Message

from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.node import ABSENT, Node, Scalar, Value
from graphopt.ir.tensor import Tensor


class Hashes(NamedTuple):
    shape: str
    dag: str


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _attribute(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.digest
    if isinstance(value, Message):
        return value.SerializeToString(deterministic=True)
    return value


def signature(node: Node) -> str:
    """The digest of all that a node is, apart from its operands."""
    if "signature" not in node.memo:
        attributes = sorted((name, _attribute(value)) for name, value in node.attributes.items())
        bodies = sorted((name, graph_hashes(body).shape) for name, body in node.bodies.items())
        operator = (node.op.domain, node.op.name, node.op.version)
        outputs = (node.output_count, sorted(node.omitted))
        node.memo["signature"] = digest(operator, attributes, bodies, outputs)
    return str(node.memo["signature"])


def cse_key(node: Node) -> Hashable:
    """Equal for nodes that apply one operator to the very same values.

    Operands are merged first, so their identities stand in for their own digests.
    """
    return signature(node), node.operands


def by_content(tensor: Tensor) -> object:
    return tensor.digest


def merkle_hashes(nodes: Iterable[Node], leaves: Mapping[Node, Hashes]) -> dict[Node, Hashes]:
    """Both hashes of each node, from those that a key gives the leaves. Operands come first."""
    hashes = {ABSENT.node: Hashes("absent", "absent"), **leaves}
    for node in nodes:
        if node not in hashes:
            operands = [(hashes[value.node], value.slot) for value in node.operands]
            hashes[node] = Hashes(
                digest(signature(node), [(h.shape, slot) for h, slot in operands]),
                digest(node.op.name, _sizeless(node), [(h.dag, slot) for h, slot in operands]),
            )
    return hashes


def node_hashes(
    graph: Graph, weight: Callable[[Tensor], object] = by_content
) -> dict[Node, Hashes]:
    """Both hashes of each node. Parameters count by position, and dim symbols by first use."""
    leaves: dict[Node, Hashes] = {}
    numbered: dict[sc.Expr, sc.Expr] = {}

    def renumber(expr: sc.Expr) -> str:
        for symbol in sorted(expr.free - numbered.keys(), key=sc.by_rank):
            numbered[symbol] = sc.symbol(f"#{len(numbered)}", symbol.dtype, symbol.lo, symbol.hi)
        return str(sc.substitute(expr, numbered) if expr.free else expr)

    def leaf(value: Value, identity: object, content: object = None) -> None:
        type = value.type
        sizes = [list(map(renumber, part or ())) for part in (type.shape, type.values)]
        structure = (identity, type.dtype.code, type.rank, type.is_sequence)
        leaves[value.node] = Hashes(digest(structure, sizes, content), digest(structure))

    for position, parameter in enumerate((*graph.inputs, *graph.captures)):
        leaf(parameter, position)
    for node in graph.nodes:
        if isinstance(node, Scalar):
            leaf(node.out, "scalar", repr(node.value))
        elif node.tensor is not None:
            leaf(node.out, "weight", weight(node.tensor))
    return merkle_hashes(graph.nodes, leaves)


def _sizeless(node: Node) -> object:
    if not node.bodies:
        return signature(node)
    return sorted((name, graph_hashes(body).dag) for name, body in node.bodies.items())


def graph_hashes(graph: Graph) -> Hashes:
    hashes = node_hashes(graph)
    ends = [(hashes[v.node], v.slot) for v in (*graph.inputs, *graph.captures, *graph.outputs)]
    return Hashes(
        digest([(h.shape, slot) for h, slot in ends]), digest([(h.dag, slot) for h, slot in ends])
    )
