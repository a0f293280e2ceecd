"""The portable reshape of bounded arrays: one gather of rows."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.form import Form
from jax_blocked._layout.shapes import Dim, Shape
from jax_blocked._xla.blocking import zero_unless


class _Rows(NamedTuple):
    """One side, as examples of a grid of rows."""

    extents: Shape
    sizes: list[jax.Array]  # For each axis of the grid, one size per example.

    @property
    def counts(self) -> jax.Array:
        return functools.reduce(jnp.multiply, self.sizes)


def repack(x: jax.Array, source: Form, target: Form, sizes: Sequence[jax.Array]) -> jax.Array:
    """Moves the present elements of the row-major `x` to their places in `target`."""
    if x.ndim > source.ndim:
        return jax.vmap(lambda x, sizes: repack(x, source, target, sizes))(x, sizes)

    tails = [_static_tail(form) for form in (source, target)]
    if all(isinstance(tail, int) for tail in tails):
        row = math.gcd(*tails)
    else:
        row = tails[0] if tails[0] == tails[1] else 1
    old, new = _rows(source, sizes[0], row), _rows(target, sizes[-1], row)

    # For each row of the target, its position among the rows that are present.
    grid = (new.counts.shape[0], *new.extents)
    position, present = jnp.zeros(grid, jnp.int32), jnp.ones(grid, bool)
    for axis, size in enumerate(new.sizes, start=1):
        index = lax.broadcasted_iota(jnp.int32, grid, axis)
        size = lax.broadcast_in_dim(size, grid, (0,))
        position, present = position * size + index, present & (index < size)
    position += lax.broadcast_in_dim(jnp.cumsum(new.counts) - new.counts, grid, (0,)).astype("i4")

    ends = jnp.cumsum(old.counts, dtype=jnp.int32)
    present &= position < ends[-1]
    example = _example_of(position, ends)
    rest = position - (ends - old.counts)[example]
    found, stride = example * math.prod(old.extents), 1
    for extent, size in zip(reversed(old.extents), reversed(old.sizes)):
        rest, index = jnp.divmod(rest, jnp.maximum(size, 1)[example])
        found, stride = found + index * stride, stride * extent
    rows = jnp.take(x.reshape(-1, row), found, axis=0, mode="clip")
    return zero_unless(present[..., None], rows)


def _example_of(position: jax.Array, ends: jax.Array) -> jax.Array:
    """A binary search, as `searchsorted` is, which takes no symbolic number of examples."""
    count = ends.shape[0]
    example, last = jnp.zeros_like(position), jnp.asarray(count - 1, jnp.int32)
    for bit in reversed(range((count - 1).bit_length() if isinstance(count, int) else 30)):
        further = jnp.minimum(example + (1 << bit), last)
        example = jnp.where(ends[jnp.maximum(further - 1, 0)] <= position, further, example)
    return example


def _static_tail(form: Form) -> Dim:
    return math.prod(form.shape[max(form.bounded, default=-1) + 1 :])


def _rows(form: Form, sizes: jax.Array, row: Dim) -> _Rows:
    first, end = (form.batch_ndim, form.bounded[-1] + 1) if form.bounded else (0, 0)
    examples = math.prod(form.shape[:first])
    extents = (*form.extents[first:end], _static_tail(form) // row)
    return _Rows(
        extents,
        [
            sizes[..., form.bounded.index(axis)].reshape(examples)
            if axis in form.bounded
            else jnp.full((examples,), extent, jnp.int32)
            for axis, extent in enumerate(extents, start=first)
        ],
    )
