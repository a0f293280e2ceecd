"""Takes masks and biases apart, so that what follows from vectors never becomes a matrix."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._rewrite.graph.facts import constant
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.rules.elementwise import ELEMENTWISE
from jax_blocked._rewrite.values.nodes import call, converted, known_array
from jax_blocked._rewrite.values.value import Value
from jax_blocked._rewrite.values.view import View

_DEPTH = 12  # The most steps back that are looked through.
# For each comparison: whether it is strict, and whether its greater operand comes second.
_ORDERINGS = {"ge": (False, False), "gt": (True, False), "le": (False, True), "lt": (True, True)}


class Condition(NamedTuple):
    """It holds where the first is at least the second, or above it."""

    is_strict: bool
    sides: Sequence[Value]


def moved_view(node: Node, view: View) -> View | None:
    """`view` of its operand as one of its result, if it is a move that a view can follow."""
    if node.name == "transpose":
        return view.transposed(node.params["permutation"])
    if node.name == "broadcast_in_dim":
        return view.broadcast(node.shape, node.params["broadcast_dimensions"])
    is_reshape = node.name == "squeeze" or (
        node.name == "reshape" and not node.params["dimensions"]
    )
    return view.reshaped(node.shape) if is_reshape else None


def spread(x: Value, shape: Any) -> Value:
    """As an elementwise operation broadcasts it."""
    return x.viewed(x.view.broadcast(shape, range(len(x.shape))))


def compact(node: Node, depth: int = _DEPTH) -> Value:
    """The same array, as a view of one without the copies that it is known to hold."""
    if node.name == "iota":
        size = node.shape[axis := node.params["dimension"]]
        steps = call(lambda: lax.iota(node.dtype, size), [], (size,), node.dtype)
        return Value(steps, View.identity((size,)).broadcast(node.shape, [axis]))
    if depth and len(node.inputs) == 1 and moved_view(node, View.identity(node.inputs[0].shape)):
        x = compact(node.inputs[0], depth - 1)
        if view := moved_view(node, x.view):
            return x.viewed(view)
    elif depth and (node.name in ELEMENTWISE or node.name == "cumsum") and node.name != "pvary":
        # Each level may double the paths.
        parts = (
            [
                spread(compact(x, depth // len(node.inputs) - 1 if depth > 1 else 0), node.shape)
                for x in node.inputs
            ]
            if depth >= len(node.inputs)
            else []
        )
        shape = tuple(
            size
            if axis == node.params.get("axis") or any(x.view.varies(axis) for x in parts)
            else 1
            for axis, size in enumerate(node.shape)
        )
        if parts and shape != node.shape:
            inputs = [x.viewed(x.view.fitted(shape)).by_lax() for x in parts]
            return spread(Value.whole(call(node.function, inputs, shape, node.dtype)), node.shape)
    return Value.whole(node)


def conditions(node: Node, holds: bool, depth: int = _DEPTH) -> list[Condition]:
    """All of them hold just where `node` is nonzero, or else where it is zero."""
    if (number := constant(node)) is not None and bool(number) == holds:
        return []
    if depth > 0 and (found := _taken_apart(node, holds, depth - 1)) is not None:
        return [c._replace(sides=[spread(x, node.shape) for x in c.sides]) for c in found]
    x = compact(node)
    is_kept = call(
        lambda data: (data.astype(bool) == holds).astype("int32"),
        [x.source],
        x.source.shape,
        np.dtype("int32"),
    )
    one = Value.whole(known_array(np.ones((), "int32")))
    return [Condition(False, [Value(is_kept, x.view), spread(one, node.shape)])]


def _is_flag(node: Node) -> bool:
    """Whether it is 0 or 1 everywhere."""
    is_move = node.name in (
        "convert_element_type",
        "broadcast_in_dim",
        "reshape",
        "transpose",
        "slice",
    )
    return node.dtype == bool or constant(node) in (0, 1) or (is_move and _is_flag(node.inputs[0]))


def _taken_apart(node: Node, holds: bool, depth: int) -> list[Condition] | None:
    name, inputs, parts = node.name, node.inputs, functools.partial(conditions, depth=depth)
    if len(inputs) == 1 and moved_view(node, View.identity(inputs[0].shape)):
        found = parts(inputs[0], holds)
        views: Any = [[moved_view(node, x.view) for x in c.sides] for c in found]
        if not all(map(all, views)):
            return None
        return [c._replace(sides=list(map(Value.viewed, c.sides, v))) for c, v in zip(found, views)]
    if name == "convert_element_type" and (node.dtype == bool or _is_flag(inputs[0])):
        return parts(inputs[0], holds)
    if name == "not" and node.dtype == bool:
        return parts(inputs[0], not holds)
    if name in (("and", "mul", "min") if holds else ("or", "max")) and all(map(_is_flag, inputs)):
        return [c for x in inputs for c in parts(x, holds)]
    if name == "select_n" and inputs[0].dtype == bool and len(inputs) == 3:
        for side in 0, 1:  # One branch fails everywhere.
            if (number := constant(inputs[1 + side])) is not None and bool(number) != holds:
                return parts(inputs[0], not side) + parts(inputs[2 - side], holds)
    if (
        name in ("ne", "eq", "gt")
        and constant(inputs[1]) == 0
        and (name != "gt" or _is_flag(inputs[0]))
    ):
        return parts(inputs[0], holds != (name == "eq"))
    if name not in (*_ORDERINGS, "eq" if holds else "ne") or not _fits_int32(inputs[0]):
        return None
    sides = [Value(converted(x.source, np.dtype("int32")), x.view) for x in map(compact, inputs)]
    if name not in _ORDERINGS:
        return [Condition(False, sides), Condition(False, sides[::-1])]
    is_strict, swaps = _ORDERINGS[name]
    return [Condition(is_strict == holds, sides[:: -1 if swaps == holds else 1])]


def _fits_int32(node: Node) -> bool:
    return jnp.issubdtype(node.dtype, jnp.integer) and np.can_cast(node.dtype, np.int32)
