"""Rules for lax's moves."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.form import Form
from jax_blocked._layout.indexing import Range
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._layout.shapes import Dim, Shape
from jax_blocked._moves.slice import plan_slice
from jax_blocked._rewrite.graph.facts import plain_numbers
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.sizes.evaluation import (
    Evaluation,
    Sized,
    Way,
    bound,
    holding,
    is_linear,
    refuse,
    result_shapes,
    rule,
)
from jax_blocked._rewrite.sizes.indices import refilled, regrouped, taken, within
from jax_blocked._xla.blocking import with_zeros
from jax_blocked._xla.symbols import are_equal, has_run_time, is_run_time, room_for


def on_cleared(*names: str) -> Callable[[Callable[..., Any]], Any]:
    """Registers a function of cleared buffers. What is absent of its results may be anything."""

    def register(function: Callable[..., Any]) -> None:
        @rule(*names)
        def _(node: Node, at: Evaluation, *operands: Any) -> Any:
            found = function(node, at, *(jnp.asarray(at.cleared(x)) for x in operands))
            if node.aval:
                return at.result(found, node.shape)
            return list(map(at.result, found, result_shapes(node)))

    return register


# These say only where or when an array is made.
@rule("sharding_constraint", "reshard", "jax_blocked_keep", "jax_blocked_long_call")
def _identity(node: Node, _: Evaluation, x: Any, *others: Any) -> Any:
    return x


@rule("optimization_barrier", "device_put")
def _identities(node: Node, _: Evaluation, *operands: Any) -> list[Any]:
    return list(operands)


@rule("iota")
def _iota(node: Node, _: Evaluation) -> Any:
    return holding(Way.PADDED, bound(node, shape=room_for(node.shape)), node.shape)


@rule("broadcast_in_dim")
def _broadcast(node: Node, at: Evaluation, x: Any) -> Any:
    old, axes = node.inputs[0].shape, list(node.params["broadcast_dimensions"])
    if isinstance(x, Sized) and math.prod(old) == math.prod(node.shape) and axes == sorted(axes):
        return reshaped(at, x, node.shape)
    if not old or (isinstance(x, Sized) and Way.UNIFORM in x.held):
        return holding(Way.UNIFORM, x.held[Way.UNIFORM] if old else jnp.asarray(x), node.shape)
    return at.result(bound(node, at.padded(x), shape=room_for(node.shape)), node.shape)


@rule("tile")
def _tile(node: Node, at: Evaluation, x: Any) -> Any:
    shape = [size for pair in zip(node.params["reps"], node.inputs[0].shape) for size in pair]
    axes = range(1, len(shape), 2)
    return at.call(lambda x: lax.broadcast_in_dim(x, shape, axes).reshape(node.shape), x)[0]


def _transposed(at: Evaluation, x: Sized, order: Sequence[int]) -> Any:
    shape, moving = tuple(x.shape[axis] for axis in order), [a for a in order if x.shape[a] != 1]
    if moving == sorted(moving):
        return reshaped(at, x, shape)
    data = lax.transpose(at.padded(x), order)
    return holding(
        Way.CLEARED if at.padded(x) is x.held.get(Way.CLEARED) else Way.PADDED, data, shape
    )


@rule("transpose")
def _transpose(node: Node, at: Evaluation, x: Sized) -> Any:
    return _transposed(at, x, node.params["permutation"])


@rule("reshape", "squeeze")
def _reshape(node: Node, at: Evaluation, x: Any) -> Any:
    order = node.name == "reshape" and node.params["dimensions"]
    return reshaped(at, _transposed(at, x, order) if order else x, node.shape)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The shortest runs of axes that have the same elements."""
    old, new = (tuple(dim for dim in shape if dim != 1) for shape in (old, new))
    while old:
        cuts = itertools.product(range(1, len(old) + 1), range(1, len(new) + 1))
        i, j = next((i, j) for i, j in cuts if are_equal(math.prod(old[:i]), math.prod(new[:j])))
        yield old[:i], new[:j]
        old, new = old[i:], new[j:]


def reshaped(at: Evaluation, x: Any, shape: Shape) -> Any:
    if not isinstance(x, Sized) or 0 in shape:  # One side is empty.
        return at.result(jnp.zeros(room_for(shape), x.dtype), shape)
    if Way.UNIFORM in x.held:
        return holding(Way.UNIFORM, x.held[Way.UNIFORM], shape)
    groups = list(_groups(x.shape, shape))
    is_view = [
        all(map(is_linear, pair)) and len({math.prod(room_for(side)) for side in pair}) == 1
        for pair in groups
    ]
    if all(is_view):
        return Sized(shape, {way: lax.reshape(y, room_for(shape)) for way, y in x.held.items()})
    if Way.COMPACT in x.held or at.moves(x):
        return holding(Way.COMPACT, refilled(at.compact(x), room_for(shape)), shape)
    y = at.cleared(x).reshape([math.prod(room_for(old)) for old, _ in groups])
    for axis, (old, new) in enumerate(groups):
        y = y if is_view[axis] else regrouped(y, axis, at.axes(old), at.axes(new))
    return at.result(y.reshape(room_for(shape)), shape)


@rule("slice")
def _slice(node: Node, at: Evaluation, x: Any) -> Any:
    starts = plain_numbers(node.params["start_indices"])
    steps = plain_numbers(node.params["strides"] or (1,) * len(starts))
    if isinstance(x, Sized) and x.is_compact and at.moves(x) and not has_run_time(steps):
        forms = Form(ROW_MAJOR, x.shape), Form(ROW_MAJOR, node.shape)
        return at.call(plan_slice(*forms, tuple(map(Range, node.shape, starts, steps))), x)[0]
    y = jnp.asarray(at.cleared(x))
    for axis, length in enumerate(room_for(node.shape)):
        y = taken(y, axis, at.size(starts[axis]), length, at.size(steps[axis]))
    return at.result(y, node.shape)


@on_cleared("split")
def _split(node: Node, at: Evaluation, x: jax.Array) -> list[jax.Array]:
    sizes = node.params["sizes"]
    starts = map(at.size, itertools.accumulate(sizes, initial=0))
    return list(map(functools.partial(taken, x, node.params["axis"]), starts, room_for(sizes)))


def flipped(at: Evaluation, x: jax.Array, axis: int, dim: Dim) -> jax.Array:
    if not is_run_time(dim):
        return lax.rev(x, [axis])
    return taken(x, axis, at.size(dim) - 1, x.shape[axis], -1)


@on_cleared("rev")
def _reverse(node: Node, at: Evaluation, x: jax.Array) -> jax.Array:
    for axis in node.params["dimensions"]:
        x = flipped(at, x, axis, node.shape[axis])
    return x


def padded_along(
    at: Evaluation, x: jax.Array, axis: int, dim: Dim, low: Dim, gap: int, length: int, fill: Any
) -> jax.Array:
    """`lax.pad` of a cleared buffer to that length. A `fill` of None is zero."""
    x = with_zeros(x, [(0, 0, int(gap) * (a == axis)) for a in range(x.ndim)])
    y = taken(x, axis, -at.size(low), length)
    if fill is None:
        return y
    index = lax.broadcasted_iota(jnp.int32, y.shape, axis) - at.size(low)
    is_own = (index >= 0) & (index < at.size(dim) * (gap + 1))
    return jnp.where(
        is_own & (index % (gap + 1) == 0) if gap else is_own, y, jnp.asarray(fill, y.dtype)
    )


@on_cleared("pad")
def _pad(node: Node, at: Evaluation, x: jax.Array, fill: jax.Array) -> jax.Array:
    sides = zip(node.inputs[0].shape, node.params["padding_config"], room_for(node.shape))
    for axis, (dim, (low, high, gap), length) in enumerate(sides):
        if is_run_time(gap):
            refuse(node, "has no rule for a gap that is known only at run time.")
        if (low, high, gap) != (0, 0, 0):
            x = padded_along(at, x, axis, dim, low, gap, length, fill)
    return x


@on_cleared("concatenate")
def _concatenate(node: Node, at: Evaluation, *parts: jax.Array) -> jax.Array:
    axis = node.params["dimension"]
    sizes, length = [x.shape[axis] for x in node.inputs], room_for(node.shape)[axis]
    if not has_run_time(sizes[:-1]):
        return bound(node, *parts)
    y = taken(parts[0], axis, 0, length)
    for start, part in zip(itertools.accumulate(map(at.size, sizes)), parts[1:]):
        y = jnp.where(
            within(start, length, length, axis, y.ndim), taken(part, axis, -start, length), y
        )
    return y


def as_index(x: jax.Array) -> jax.Array:
    """In int32, saturated."""
    limits = jnp.iinfo(x.dtype)
    if limits.bits >= 32 and x.dtype != jnp.int32:
        x = jnp.clip(x, x.dtype.type(max(limits.min, -(2**31))), x.dtype.type(2**31 - 1))
    return x.astype(jnp.int32)


def _clamped(at: Evaluation, start: jax.Array, whole: Dim, part: Dim) -> Any:
    if whole == part:
        return 0
    return jnp.clip(as_index(start), 0, jnp.maximum(at.size(whole) - at.size(part), 0))


@on_cleared("dynamic_slice")
def _dynamic_slice(node: Node, at: Evaluation, x: jax.Array, *starts: jax.Array) -> jax.Array:
    for axis, (start, whole, part) in enumerate(zip(starts, node.inputs[0].shape, node.shape)):
        x = taken(x, axis, _clamped(at, start, whole, part), *room_for([part]))
    return x


@on_cleared("dynamic_update_slice")
def _update(node: Node, at: Evaluation, x: jax.Array, new: jax.Array, *starts: Any) -> jax.Array:
    is_new: Any = True
    for axis, (start, whole, part) in enumerate(zip(starts, node.shape, node.inputs[1].shape)):
        start, length = _clamped(at, start, whole, part), x.shape[axis]
        new = taken(new, axis, -start, length)
        is_new &= within(start, at.size(part), length, axis, x.ndim)
    return jnp.where(is_new, new, x)
