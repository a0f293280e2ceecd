"""Chooses layouts: gives each node to its rule, and makes the operands of the others dense."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax_blocked._moves.movement import Movement
from jax_blocked._rewrite.graph.graph import Graph, Node, ordered
from jax_blocked._rewrite.graph.jaxprs import holds_images
from jax_blocked._rewrite.rules import (  # noqa: F401
    attention,
    convolutions,
    dense_layers,
    elementwise,
    layers,
    moves,
    reductions,
)
from jax_blocked._rewrite.rules.control_flow import Bodies
from jax_blocked._rewrite.rules.table import RULES, Stays
from jax_blocked._rewrite.values.value import Leaf, Value, dense
from jax_blocked._xla.jaxprs import programs_in


def choose_layouts(
    graph: Graph, operands: Sequence[Any], bodies: Bodies
) -> tuple[list[Any], list[Node]]:
    """The outputs, whose layouts are still open, and the effects."""
    values = _evaluated(graph.nodes, dict(zip(graph.inputs, operands, strict=True)), bodies)
    effects = [getattr(values[node], "call", values[node]) for node in graph.effects]
    return [values[node] for node in graph.outputs], effects


def _evaluated(nodes: Sequence[Node], values: dict[Node, Any], bodies: Bodies) -> dict[Node, Any]:
    for node in nodes:
        if node not in values:
            result = _chosen(node, [values[x] for x in node.inputs], bodies)
            if isinstance(result, Value) and len(node.users) > 1:
                result = result.simplified  # Or each user would look for a shuffle anew.
            values[node] = result
            _locate(result, node)
    return values


def _chosen(node: Node, operands: list[Any], bodies: Bodies) -> Any:
    if node.name == "result" and isinstance(operands[0], list):
        return operands[0][node.params["index"]]
    name = "move" if isinstance(node.params.get("move"), Movement) else node.name
    result = RULES[name](node, *operands) if name in RULES else bodies.rule(node, *operands)
    if result is not None and not isinstance(result, Stays):
        return result
    if node.original:
        root, inputs = node.original
        return _evaluated(ordered([root], inputs), dict(zip(inputs, operands)), bodies)[root]
    reason = f"{node.name} takes dense arrays here"
    is_call = node.equation and programs_in(node.equation) and holds_images(node)
    stays = result.reason if result else reason if is_call else None
    return node.on([dense(x, reason) for x in operands]).but(reason=stays)


def _locate(result: Any, node: Node) -> None:
    """Gives `node`'s source line to the nodes that its rule has made."""
    results = result if isinstance(result, list) else [result]
    values = (x.value if isinstance(x, Leaf) else x for x in results)
    waiting = [x.source if isinstance(x, Value) else x for x in values]
    waiting += [x for made in waiting for x in made.inputs]
    while waiting and node.equation:
        if (made := waiting.pop()).equation is None and made.inputs:
            made.equation, made.origin = node.equation, node.origin
            waiting += made.inputs
