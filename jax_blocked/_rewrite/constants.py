"""Computes, while tracing, what depends on no argument: closed-over weights, and tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_blocked._rewrite.elementwise import ELEMENTWISE
from jax_blocked._rewrite.graph import Graph, Node, is_number

_FOLDED = {
    *ELEMENTWISE,
    "iota",
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "transpose",
    "rev",
    "reduce_sum",
} - {"pvary"}
_LARGEST_RESULT = 2**24


def is_concrete(x: Any) -> bool:
    """Whether it is an array in the host's memory."""
    if isinstance(x, jax.core.Tracer | jax.Ref):
        return False
    if isinstance(x, jax.Array):
        return [device.platform for device in x.devices()] == ["cpu"]
    return hasattr(x, "__array__") or np.isscalar(x)


def known_value(node: Node) -> np.ndarray | None:
    known = node.name == "constant" and is_number(node) and is_concrete(node.params["value"])
    return np.asarray(node.params["value"], node.aval.dtype) if known else None


def known_nodes(graph: Graph, *, from_arrays: bool) -> set[Node]:
    """Those that follow from constant numbers, or `from_arrays` too."""
    known: set[Node] = set()
    for node in graph.nodes:
        if node.name == "constant":
            is_known = (from_arrays or node.shape == ()) and known_value(node) is not None
        else:
            is_known = node.name in _FOLDED and known.issuperset(node.inputs) and _is_small(node)
        if is_known:
            known.add(node)
    return known


def _is_small(node: Node) -> bool:
    return isinstance(size := math.prod(node.shape), int) and size <= _LARGEST_RESULT


def evaluated(graph: Graph, nodes: Sequence[Node]) -> list[np.ndarray]:
    """All in one program, since each takes a compilation."""
    live = set(nodes)
    for node in reversed(graph.nodes):
        live.update(node.inputs if node in live else ())
    needed = [node for node in graph.nodes if node in live]

    def evaluate(*arrays: Any) -> list[Any]:
        values = dict(zip(leaves, arrays))
        for node in needed:
            if node not in values:
                values[node] = (
                    node.params["value"]
                    if node.name == "constant"
                    else node.bind(*(values[x] for x in node.inputs))
                )
        return [values[node] for node in nodes]

    if not nodes:
        return []
    leaves = [node for node in needed if node.name == "constant" and node.shape != ()]
    arrays = list(map(known_value, leaves))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), jax.disable_jit(False):
        return list(map(np.asarray, jax.jit(evaluate).lower(*arrays).compile()(*arrays)))


def fold_kernels(graph: Graph) -> None:
    """Makes constants of the kernels that are computed from constants, so that they get packed."""
    known = known_nodes(graph, from_arrays=True)
    kernels = {
        node.inputs[1]: None
        for node in graph.nodes
        if node.name in ("conv_general_dilated", "dot_general")
        and node.inputs[1] in known
        and node.inputs[1].name != "constant"
    }
    for node, value in zip(kernels, evaluated(graph, list(kernels))):
        node.recast("constant", [], value=value)
