"""Runs a jaxpr with a rule for each equation that has one. The others get dense operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax_blocked._moves.movement import Movement
from jax_blocked._rewrite import control_flow, elementwise, layers, moves
from jax_blocked._rewrite.constants import is_concrete
from jax_blocked._rewrite.graph import Graph, Node, holds_images
from jax_blocked._rewrite.patterns import recognize
from jax_blocked._rewrite.value import Stored, Value, dense


def interpret(jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
    """Operands and results are arrays, `Value`s or `Stored`s."""
    graph = Graph(jaxpr)
    for node, operand in zip(graph.inputs, operands, strict=True):
        if is_concrete(operand):
            node.recast("constant", [], value=operand)
    if any(isinstance(x, Value) for x in operands) or any(map(holds_images, graph.nodes)):
        recognize(graph)
    values: dict[Node, Any] = {}

    def read(node: Node) -> Any:
        if node not in values:
            values[node] = _used(_evaluated(node, read), node)
        return values[node]

    for node, operand in zip(graph.inputs, operands, strict=True):
        values[node] = _used(operand, node)
    for node in graph.nodes:
        read(node)
    return list(map(read, graph.outputs))


def _evaluated(node: Node, read: Callable[[Node], Any]) -> Any:
    operands = list(map(read, node.inputs))
    if node.name == "constant":
        return node.params["value"]
    if node.name == "result":
        return operands[0][node.params["index"]]
    rule = _RULES.get("move" if isinstance(node.params.get("move"), Movement) else node.name)
    with node.located():
        if rule and (result := rule(node, *operands)) is not None:
            return result
        if not node.original:
            return node.bind(*(dense(x, f"{node.name} takes dense arrays here") for x in operands))
    # The nodes that a pattern replaced are computed after all, and read its operands more often.
    for x in operands if node.original.inputs != node.inputs else ():
        if isinstance(x, Value):
            x.uses += 1
    return _evaluated(node.original, read)


def _used(result: Any, node: Node) -> Any:
    """Tells a new value how often it is read, and its source where it came from."""
    for own in result if isinstance(result, list) else [result]:
        value = own.value if isinstance(own, Stored) else own
        if isinstance(value, Value):
            value.source.node = value.source.node or (node if node.equation else None)
    if node.ends_images:
        with node.located():
            return dense(result, "a transformer follows")
    if isinstance(result, Value) and len(node.users) > 1:
        result = result.simplified  # Or each user would shuffle it anew.
    value = result.value if isinstance(result, Stored) else result
    if isinstance(value, Value):
        value.uses = len(node.users)
    return result


_RULES: dict[str, Callable[..., Any]] = {
    **moves.RULES,
    **elementwise.RULES,
    **layers.RULES,
    **control_flow.rules(interpret),
}
