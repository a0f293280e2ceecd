"""Recognizes a softmax by its formula, with whatever moves `vmap` puts between its steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jax_blocked._nn.lowering import KERNEL_DTYPES
from jax_blocked._rewrite.graph.facts import constant
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.graph.jaxprs import graph_of
from jax_blocked._rewrite.graph.match import ANY, Pattern, Rewrite, rewritten
from jax_blocked._rewrite.passes.masks import moved_view
from jax_blocked._rewrite.values.view import View, merged, whole
from jax_blocked._xla.keys import pure_rule

_MOVES = "transpose", "broadcast_in_dim", "reshape", "squeeze"


def followed(moves: Sequence[Node], view: View) -> View | None:
    for move in moves:
        if (moved := moved_view(move, view)) is None:
            return None
        view = moved
    return view


def _traced(node: Node, through: Sequence[str] = ()) -> tuple[Node, list[Node]]:
    """What it holds the elements of, and the moves from there."""
    others = [x for x in node.inputs if node.name != "max" or constant(x) != -np.inf]
    is_widening = node.name == "convert_element_type" and node.dtype == np.float32
    passes = is_widening or node.name in (*_MOVES, *through)
    if not passes or len(others) != 1 or others[0].dtype not in KERNEL_DTYPES:
        return node, []
    root, moves = _traced(others[0], through)
    return root, moves + [node] * (node.name in _MOVES)


def _reduced_axes(node: Node, name: str) -> tuple[int, ...] | None:
    """Where the second operand is that reduction of the first, and each result meets its terms."""
    idle = ("stop_gradient", "max") * (name == "reduce_max")  # Its derivative cancels.
    root, moves = _traced(node.inputs[0])
    reduction, later = _traced(node.inputs[1], ("convert_element_type", *idle))
    if reduction.name != name or node.inputs[0].shape != node.shape:
        return None
    source, earlier = _traced(reduction.inputs[0], idle[:1])
    view, terms = (
        followed(steps, View.identity(root.shape)) if source is root else None
        for steps in (moves, earlier)
    )
    results = followed(later, View.identity(reduction.shape))
    if not (view and terms and results) or view.repeats or terms.repeats or not results.axes:
        return None
    kept = [digits for a, digits in enumerate(terms.axes) if a not in reduction.params["axes"]]
    for axis, digits in enumerate(results.axes):
        if results.varies(axis):
            if any(d.axis is None or d != whole(d.axis, reduction.shape) for d in digits):
                return None
            if merged(each for d in digits for each in kept[d.axis or 0]) != view.axes[axis]:
                return None
    return tuple(a for a, digits in enumerate(view.axes) if digits and not results.varies(a))


def _softmax(node: Node) -> Node | None:
    powers, last = _traced(node.inputs[0])
    if powers.name != "exp" or node.dtype not in KERNEL_DTYPES:
        return None
    difference, middle = _traced(powers.inputs[0])
    if difference.name != "sub":
        return None
    inner, axes = _reduced_axes(difference, "reduce_max"), _reduced_axes(node, "reduce_sum")
    view = followed(middle + last, View.identity(difference.shape))
    if not (inner and axes and view) or view.repeats:
        return None
    if {(a in axes, d.axis in inner) for a, ds in enumerate(view.axes) for d in ds} - {
        (True,) * 2,
        (False,) * 2,
    }:
        return None
    x, first = _traced(difference.inputs[0])
    return node.recognized("softmax", [x], axes=axes, moves=(*first, *middle, *last))


def _softmax_call(node: Node, call: Node) -> Node | None:
    """Only JAX's own has the derivative of its formula for sure."""
    if len(call.equation.outvars) != 1 or not pure_rule(call.equation):
        return None
    body = rewritten(graph_of(call.params["call_jaxpr"]), [_FORMULA])
    y, moves = _traced(body.outputs[0])
    if y.name != "softmax" or moves or y.inputs[0] is not body.inputs[0]:
        return None
    return node.recognized("softmax", call.inputs, **y.params)


_FORMULA: Rewrite = Pattern("div"), _softmax
SOFTMAX = [
    _FORMULA,
    (Pattern("result", [Pattern("custom_jvp_call", [ANY], "call")]), _softmax_call),
]
