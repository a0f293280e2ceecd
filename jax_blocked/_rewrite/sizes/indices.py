"""Moves along the axes of a buffer, by offsets that may be known only at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.shapes import Shape
from jax_blocked._xla.blocking import with_zeros, zero_unless


def fitted(x: jax.Array, shape: Shape) -> jax.Array:
    """With the end of each axis cut off, or padded with zeros."""
    return with_zeros(x, [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)])


def refilled(x: jax.Array, shape: Shape) -> jax.Array:
    """Its first elements in a buffer of another shape."""
    count = math.prod(shape)
    return lax.reshape(x if x.size == count else fitted(x.ravel(), (count,)), shape)


def positions(length: int, axis: int, ndim: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, [length if a == axis else 1 for a in range(ndim)], axis)


def within(start: Any, size: Any, length: int, axis: int, ndim: int) -> jax.Array:
    """Which of `length` positions lie among the `size` from `start` on."""
    index = positions(length, axis, ndim) - start
    return (index >= 0) & (index < size)


def gathered(x: jax.Array, axis: int, index: jax.Array) -> jax.Array:
    return jnp.take(x, jnp.clip(index, 0, x.shape[axis] - 1), axis, mode="clip")


def taken(x: jax.Array, axis: int, start: Any, length: int, step: Any = 1) -> jax.Array:
    """So many positions from `start` on. Those outside the buffer are zeros."""
    room = x.shape[axis]
    shape = [length if a == axis else size for a, size in enumerate(x.shape)]
    if room == 0 or not (isinstance(start, int) and isinstance(step, int) and step > 0):
        index = start + step * jnp.arange(length, dtype=jnp.int32)
        is_inside = lax.broadcast_in_dim((index >= 0) & (index < room), shape, [axis])
        return zero_unless(is_inside, gathered(x, axis, index)) if room else fitted(x, tuple(shape))
    x = with_zeros(x, [(max(-start, 0) * (a == axis), 0, 0) for a in range(x.ndim)])
    first = min(max(start, 0), room)
    return fitted(lax.slice_in_dim(x, first, None, step, axis), tuple(shape))


def regrouped(
    x: jax.Array, axis: int, old: Sequence[tuple[Any, int]], new: Sequence[tuple[Any, int]]
) -> jax.Array:
    """One axis holds several, each with a size and its room. The result's holds the `new` ones."""

    def recounted(index: Any, digits: Any) -> Any:
        """From digits in one base each, to the same in another."""
        total, weight = 0, 1
        for base, other in digits:
            total, index, weight = total + index % base * weight, index // base, weight * other
        return total

    index = jnp.arange(math.prod(room for _, room in new), dtype=jnp.int32)
    index = recounted(index, ((room, size) for size, room in reversed(new)))
    index = recounted(index, ((jnp.maximum(size, 1), room) for size, room in reversed(old)))
    return gathered(x, axis, index)
