"""Takes masks and biases apart, so that what follows from vectors never becomes a matrix."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._rewrite.graph.facts import ELEMENTWISE, constant, is_known
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.values.nodes import call, converted, known_array
from jax_blocked._rewrite.values.value import Value
from jax_blocked._rewrite.values.view import View
from jax_blocked._xla.symbols import is_attribute, room_for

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


def is_view(node: Node) -> bool:
    shape = getattr(node.inputs[0].aval, "shape", None) if node.inputs else None
    return shape is not None and moved_view(node, View.identity(shape)) is not None


def spread(x: Value, shape: Any) -> Value:
    """As an elementwise operation broadcasts it."""
    return x.viewed(x.view.broadcast(shape, range(len(x.shape))))


def compact(node: Node, depth: int = _DEPTH) -> Value:
    """The same array, as a view of one without the copies that it is known to hold."""
    if node.name == "iota":
        size = node.shape[axis := node.params["dimension"]]
        steps = call(lambda: lax.iota(node.dtype, size), [], (size,), node.dtype)
        return Value(steps, View.identity((size,)).broadcast(node.shape, [axis]))
    if depth and is_view(node):
        x = compact(node.inputs[0], depth - 1)
        if view := moved_view(node, x.view):
            return x.viewed(view)
    elif node.name in (*ELEMENTWISE, "cumsum") and depth >= len(node.inputs):
        each = depth // len(node.inputs) - 1  # Each level may multiply the paths.
        parts = [spread(compact(x, each), node.shape) for x in node.inputs]
        shape = tuple(
            size
            if axis == node.params.get("axis") or any(x.view.varies(axis) for x in parts)
            else 1
            for axis, size in enumerate(node.shape)
        )
        if shape != node.shape:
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
    flags = Value(converted(x.source, np.dtype(bool)), x.view)
    false = spread(Value.whole(known_array(np.zeros((), "int32"))), node.shape)
    return [Condition(True, [flags, false]) if holds else Condition(False, [false, flags])]


def _is_flag(node: Node) -> bool:
    """Whether it is 0 or 1 everywhere."""
    is_move = is_view(node) or node.name in ("convert_element_type", "slice", "pvary")
    return node.dtype == bool or constant(node) in (0, 1) or (is_move and _is_flag(node.inputs[0]))


def _taken_apart(node: Node, holds: bool, depth: int) -> list[Condition] | None:
    name, inputs, parts = node.name, node.inputs, functools.partial(conditions, depth=depth)
    if is_view(node):
        found = parts(inputs[0], holds)
        views: Any = [[moved_view(node, x.view) for x in c.sides] for c in found]
        if not all(map(all, views)):
            return None
        return [c._replace(sides=list(map(Value.viewed, c.sides, v))) for c, v in zip(found, views)]
    if name == "pvary" or (
        name == "convert_element_type" and (node.dtype == bool or _is_flag(inputs[0]))
    ):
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
    if name not in (*_ORDERINGS, "eq" if holds else "ne") or not all(map(_fits_int32, inputs)):
        return None
    if name not in _ORDERINGS:
        return _ordered(False, *inputs) + _ordered(False, *inputs[::-1])
    is_strict, swaps = _ORDERINGS[name]
    return _ordered(is_strict == holds, *inputs[:: -1 if swaps == holds else 1])


def _ordered(is_strict: bool, high: Node, low: Node) -> list[Condition]:
    """A window compares a number with a difference of positions, or with its size."""

    def side(node: Node, shift: Any = 0) -> Value:
        x = compact(node)
        shifted = call(
            lambda data: data.astype("int32") + np.int32(shift),
            [x.source],
            x.source.shape,
            np.dtype("int32"),
        )
        return Value(shifted, x.view)

    for sign, (x, bound) in (1, (high, low)), (-1, (low, high)):
        difference = x.inputs[0] if x.name == "abs" and sign < 0 else x
        number = constant(bound)
        if (
            difference.name == "sub"
            and number is not None
            and _largest(difference) + abs(int(number)) < 2**31
        ):
            pairs = [difference.inputs[::sign], difference.inputs[::-sign]][
                : 1 + (x is not difference)
            ]
            return [Condition(is_strict, [side(a), side(b, sign * int(number))]) for a, b in pairs]
    return [Condition(is_strict, [side(high), side(low)])]


def _largest(node: Node, depth: int = _DEPTH) -> float:
    """The magnitude that an array of signed integers is known not to exceed."""
    if not jnp.issubdtype(node.dtype, jnp.signedinteger) or node.dtype.itemsize < 4 or depth == 0:
        return math.inf
    if node.name == "iota":
        size = node.shape[node.params["dimension"]]
        return room_for([size])[0] if is_attribute(size) else math.inf
    if is_known(node):
        return float(np.abs(np.asarray(node.params["value"], np.float64)).max(initial=0))
    if is_view(node) or node.name in ("add", "sub", "abs", "convert_element_type", "pvary"):
        return sum(_largest(x, depth - 1) for x in node.inputs)
    return math.inf


def _fits_int32(node: Node) -> bool:
    is_narrow = jnp.issubdtype(node.dtype, jnp.integer) and np.can_cast(node.dtype, np.int32)
    return is_narrow or _largest(node) < 2**31
