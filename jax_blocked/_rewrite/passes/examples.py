"""Which equations keep the indices of their first axis apart, and how they run on some of those."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jax_blocked._moves.movement import Movement
from jax_blocked._nn.operation import Flags
from jax_blocked._nn.stages import leading_shape, operand_slots
from jax_blocked._rewrite.graph.facts import ELEMENTWISE
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.graph.jaxprs import graph_of
from jax_blocked._rewrite.passes.emit import emit
from jax_blocked._xla.sharding import partitions

# The parameter that lists the axes which each works along.
_AXES = dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"), "axes") | {
    "squeeze": "dimensions",
    "rev": "dimensions",
    "concatenate": "dimension",
    "split": "axis",
}
# The parameter that starts with the size of the result's first axis.
_SHAPES = {"reshape": "new_sizes", "broadcast_in_dim": "shape", "slice": "limit_indices"}


class ByExample(NamedTuple):
    cut: Flags  # The operands that have the examples. The others serve all.
    on: Callable[[int], Callable[..., Any]]  # Gives its function for so many.


def by_example(node: Node, batch: int) -> ByExample | None:
    if node.name == "result":
        return ByExample((True,), lambda _: node.function)
    if node.equation is None:
        return None
    results = [var.aval for var in node.equation.outvars]
    if not all(_has_examples(aval, batch) for aval in results):
        return None
    cut = _cut(node, tuple(_has_examples(x.aval, batch) for x in node.inputs))
    if cut is None or not all(_has_examples(x.aval, batch) for x, f in zip(node.inputs, cut) if f):
        return None
    return ByExample(cut, functools.partial(_function, node))


def _has_examples(aval: Any, batch: int) -> bool:
    is_array = isinstance(aval, jax.core.ShapedArray)
    return is_array and aval.shape[:1] == (batch,) and not any(partitions(aval))


def _cut(node: Node, fitting: Flags) -> Flags | None:
    params, everything = node.params, (True,) * len(node.inputs)
    if isinstance(move := params.get("move"), Movement):
        is_plain = len(node.inputs) == len(move.sources) and move.batch_shape(node.inputs[0].aval)
        return everything if is_plain else None
    if node.name in (*ELEMENTWISE, "jax_blocked_keep"):
        return fitting
    if node.name in _AXES:
        return None if 0 in jax.tree.leaves(params[_AXES[node.name]]) else everything
    match node.name:
        case "blocked_nn" if params["batch_ndim"]:
            return everything
        case "blocked_nn" if leading_shape(stages := params["stages"], node.inputs[0].aval):
            is_apart = all(slot.by_example for slot in stages[-1].results)
            return tuple(slot.by_example for slot in operand_slots(stages)) if is_apart else None
        case "blocked_sized" if params["levels"]:
            return params["levels"][0]
        case "broadcast_in_dim":
            return (fitting[0] and params["broadcast_dimensions"][0] == 0,)
        case "reshape" if params["dimensions"] is None:
            return everything
        case "slice":
            return everything
        case "pad" if not any(params["padding_config"][0]):
            return True, False
        case "transpose" if params["permutation"][0] == 0:
            return everything
        case "dot_general":
            (contracted, _), batch = params["dimension_numbers"]
            if all(tuple(axes[:1]) == (0,) for axes in batch):
                return everything
            return None if any(batch) or 0 in contracted else (True, False)
        case "custom_jvp_call":
            body = graph_of(params["call_jaxpr"]).nodes
            is_elementwise = all(
                x.name in ("input", *ELEMENTWISE) or (x.name == "constant" and x.shape == ())
                for x in body
            )
            return everything if is_elementwise else None
    return None


def _function(node: Node, size: int) -> Callable[..., Any]:
    if node.name == "custom_jvp_call":  # The loop has a derivative of its own.
        return functools.partial(emit, graph_of(node.params["call_jaxpr"]))
    if node.name not in _SHAPES:
        return node.function
    name = _SHAPES[node.name]
    params = node.params | {name: (size, *node.params[name][1:])}
    return functools.partial(node.equation.primitive.bind, **params)
