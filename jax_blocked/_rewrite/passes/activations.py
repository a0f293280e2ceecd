"""Recognizes activations by what they compute, never by their names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_blocked._nn.lowering import KERNEL_DTYPES
from jax_blocked._nn.post_ops import Activation
from jax_blocked._rewrite.graph.facts import constant
from jax_blocked._rewrite.graph.graph import Graph, Node
from jax_blocked._rewrite.graph.jaxprs import graph_of
from jax_blocked._rewrite.graph.match import ANY, Pattern, Rewrite, match_all, rewritten

_ANY_SLOPE = 0.34375  # Stands for any constant. Every float type holds it.
_SPELLINGS: list[tuple[str, Callable[[Any], Any]]] = [
    ("silu", jax.nn.silu),
    ("gelu", jax.nn.gelu),
    ("gelu", lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))),
    ("exact_gelu", functools.partial(jax.nn.gelu, approximate=False)),
    ("hard_swish", jax.nn.hard_swish),
    ("hard_swish", lambda x: x * (jax.nn.relu6(x + 3) * (1 / 6))),
    ("hard_swish", lambda x: x * jax.nn.relu6(x + 3) / 6),
    ("leaky_relu", lambda x: jax.nn.leaky_relu(x, _ANY_SLOPE)),
]


def _activation(node: Node, x: Node, activation: Activation) -> Node:
    return node.recognized("activation", [x], activation=activation)


def _formula(node: Node) -> Node | None:
    for name, pattern in _formulas(node.dtype) if node.dtype in KERNEL_DTYPES else ():
        for found in pattern.matches(node, {}):
            if (found["0"].shape, found["0"].dtype) == (node.shape, node.dtype):
                slope = [float(constant(found["slope"]))] if "slope" in found else []
                return _activation(node, found["0"], Activation(name, *slope))
    return None


@functools.cache
def _formulas(dtype: Any) -> list[tuple[str, Pattern]]:
    aval = jax.ShapeDtypeStruct((2,), dtype)
    graphs = ((name, graph_of(jax.make_jaxpr(function)(aval))) for name, function in _SPELLINGS)
    return [(name, _patterns(rewritten(graph, [_CLAMP]))[0]) for name, graph in graphs]


def _clamp(node: Node, call: Node) -> Node | None:
    """`relu` and `relu6` differ from `maximum` in their derivatives, so both halves must match."""
    if len(call.equation.outvars) != 1 or node.dtype not in KERNEL_DTYPES:
        return None
    [x], body = call.inputs, graph_of(call.params["call_jaxpr"])
    for name in "relu", "relu6":
        value, derivative = _halves(name, node.dtype)
        if _is(value, body) and _is(
            derivative, _without_transposes(_derivative(lambda x: call.function(x)[0], x.aval))
        ):
            return _activation(node, x, Activation(name))
    return None


@functools.cache
def _halves(name: str, dtype: Any) -> tuple[list[Pattern], list[Pattern]]:
    function, aval = getattr(jax.nn, name), jax.core.ShapedArray((2,), dtype)
    [call] = graph_of(jax.make_jaxpr(function)(aval)).outputs[0].inputs
    return _patterns(graph_of(call.params["call_jaxpr"])), _patterns(_derivative(function, aval))


def _derivative(function: Callable[..., Any], aval: Any) -> Graph:
    return graph_of(jax.make_jaxpr(lambda x, dx: jax.jvp(function, [x], [dx]))(aval, aval))


def _without_transposes(graph: Graph) -> Graph:
    """Those that `vmap` puts around elementwise work, if all of them cancel."""
    orders: dict[Node, Any] = {}  # Of the inputs' axes. None if it is the same everywhere.
    for node in graph.nodes:
        given = {orders[x] for x in node.inputs} - {None}
        if len(given) > 1:
            return graph
        order = (
            given.pop()
            if given
            else tuple(range(len(node.shape)))
            if node.name == "input"
            else None
        )
        if order and node.name == "transpose":
            order = tuple(order[axis] for axis in node.params["permutation"])
        orders[node] = order
    if any(orders[y] != orders[graph.inputs[0]] for y in graph.outputs):
        return graph
    return graph.mapped(lambda _, node: node.inputs[0] if node.name == "transpose" else None)


def _is(patterns: list[Pattern], graph: Graph) -> bool:
    inputs = {str(index): node for index, node in enumerate(graph.inputs)}
    return any(match_all(patterns, graph.outputs, inputs))


def _patterns(graph: Graph) -> list[Pattern]:
    """One for each output. The inputs' labels are their positions."""

    def pattern(node: Node) -> Pattern:
        if node.name == "input":
            return Pattern(label=str(graph.inputs.index(node)))
        if (number := constant(node)) == _ANY_SLOPE:
            return Pattern(label="slope", where=lambda other: constant(other) is not None)
        if number is not None:
            return Pattern(where=lambda other: constant(other) == number)
        body = node.name == "custom_jvp_call" and _patterns(graph_of(node.params["call_jaxpr"]))

        def is_alike(other: Node) -> bool:
            keys = "y", "activation", "index", "out_dtype"
            is_same = all(node.params.get(key) == other.params.get(key) for key in keys)
            return is_same and (not body or _is(body, graph_of(other.params["call_jaxpr"])))

        return Pattern(node.name, list(map(pattern, node.inputs)), where=is_alike)

    return list(map(pattern, graph.outputs))


_CLAMP: Rewrite = Pattern("result", [Pattern("custom_jvp_call", [ANY], "call")]), _clamp
ACTIVATIONS = [_CLAMP, *((Pattern(name), _formula) for name in ("mul", "div", "select_n"))]
