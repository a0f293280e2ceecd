"""Gives one name to several equations. Where that name's rule does not apply, they still run."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np
from jax import lax

from jax_blocked._nn.image import SMALL_INTEGERS
from jax_blocked._nn.lowering import KERNEL_DTYPES
from jax_blocked._rewrite.graph.graph import Graph, Node, shared
from jax_blocked._rewrite.graph.match import ANY, Pattern, Rewrite, rewritten
from jax_blocked._rewrite.passes.activations import ACTIVATIONS
from jax_blocked._rewrite.passes.attention import ATTENTION
from jax_blocked._rewrite.passes.constants import fold_kernels
from jax_blocked._rewrite.passes.norms import NORMS
from jax_blocked._rewrite.passes.quantizing import QUANTIZING, with_shared_rounding
from jax_blocked._rewrite.passes.resizing import recognize_resizing
from jax_blocked._rewrite.passes.softmax import SOFTMAX
from jax_blocked._rewrite.rules.costs import count
from jax_blocked._xla.symbols import is_attribute

# What a norm computes twice: `jnp.var` repeats its caller's mean, and each use widens anew.
_REPEATED = "reduce_sum", "div", "sub", "broadcast_in_dim", "reshape", "convert_element_type"


def recognize(graph: Graph) -> Graph:
    graph = rewritten(recognize_resizing(graph), _CONVERSIONS)
    graph = _with_splits(with_shared_rounding(shared(fold_kernels(graph), _REPEATED)))
    graph = rewritten(graph, [*_SQUARES, *ACTIVATIONS, *NORMS, *QUANTIZING, *SOFTMAX])
    return rewritten(graph, [(Pattern("activation", [_WHOLE]), _activate_parts), *ATTENTION])


def _square(node: Node, x: Node) -> Node | None:
    return node.recognized("square", [x]) if node.dtype == x.dtype else None


def _activate_parts(node: Node, whole: Node) -> Node | None:
    """The activation of a concatenation can then join the post-ops of its parts."""
    if any(len(part.users) > 1 for part in whole.inputs):
        return None
    each = node.but(function=node.params["activation"], original=None)
    return whole.but(inputs=[each.but(inputs=[x], aval=x.aval) for x in whole.inputs])


def _unconverted_weights(node: Node) -> Node | None:
    """The kernels widen small integers as they read."""
    inputs = [
        x.inputs[0]
        if x.name == "convert_element_type"
        and x.inputs[0].dtype in SMALL_INTEGERS
        and x.dtype == node.dtype in KERNEL_DTYPES
        else x
        for x in node.inputs
    ]
    is_one = sum(x is not y for x, y in zip(inputs, node.inputs)) == 1
    return node.recognized(node.name, inputs, **node.params) if is_one else None


def _gather_first(node: Node, whole: Node) -> Node | None:
    """XLA would convert all of an embedding's table in each call. Its gradient then sums in f32."""
    [table] = whole.inputs
    is_plain = (
        table.dtype == np.float32 and whole.dtype in KERNEL_DTYPES and not whole.params["sharding"]
    )
    if not is_plain or count(node.shape) >= count(table.shape) or node.aval.weak_type:
        return None
    if (fill := node.params["fill_value"]) is not None and not math.isnan(fill):
        return None
    rows = node.but(inputs=[table, node.inputs[1]], aval=node.aval.update(dtype=table.dtype))
    return whole.but(inputs=[rows], aval=node.aval, users=node.users)


def _with_splits(graph: Graph) -> Graph:
    """Slices that take all of an axis between them are made in one pass."""
    plans = {node: plan for node in graph.nodes if (plan := _slices_of(node))}
    splits: dict[Node, Node] = {}

    def change(old: Node, node: Node) -> Node | None:
        if old.name != "slice" or old.inputs[0] not in plans:
            return None
        axis, slices = plans[old.inputs[0]]
        params: dict[str, Any] = {"axis": axis, "sizes": [part.shape[axis] for part in slices]}
        split = node.but(
            name="split", aval=None, params=params, function=functools.partial(lax.split, **params)
        )
        return splits.setdefault(old.inputs[0], split).result(slices.index(old), old.aval)

    return graph.mapped(change) if plans else graph


def _slices_of(node: Node) -> tuple[int, list[Node]] | None:
    slices = [user for user in node.users if user and user.name == "slice"]
    if len(slices) < 2 or not all(map(is_attribute, node.shape[1:])):
        return None
    axes = {axis for x in slices for axis, size in enumerate(node.shape) if x.shape[axis] != size}
    if len(axes) != 1 or any(set(x.params["strides"] or [1]) != {1} for x in slices):
        return None
    [axis] = axes
    if not isinstance(node.shape[axis], int):
        return None
    slices.sort(key=lambda x: x.params["start_indices"][axis])
    starts = [*(x.params["start_indices"][axis] for x in slices), node.shape[axis]]
    ends = itertools.accumulate((x.shape[axis] for x in slices), initial=0)
    return (axis, slices) if starts == list(ends) else None


_X = Pattern(label="x")
_SQUARES: list[Rewrite] = [
    (Pattern("integer_pow", [_X], where=lambda node: node.params["y"] == 2), _square),
    (Pattern("mul", [_X, _X]), _square),
]
_WHOLE = Pattern("concatenate", label="whole", alone=True)
_CONVERSIONS: list[Rewrite] = [
    (Pattern("dot_general"), _unconverted_weights),
    (Pattern("gather", [Pattern("convert_element_type", label="whole"), ANY]), _gather_first),
]
