"""What a reshape does to run-time sizes."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._array.tensor import Tensor
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.limits import MAX_SIZE
from jax_blocked._layout.reshape_rules import Resolution
from jax_blocked._layout.shapes import Bounded
from jax_blocked._moves.check import Checked, check
from jax_blocked._moves.sizes import broadcast_sizes, reshaped_sizes, size_along
from jax_blocked._xla.primitive import Arrays


def require_int32_counts(first: int, *forms: Form) -> None:
    for form in forms:
        count = math.prod(form.extents[first:])
        if isinstance(count, int) and count > MAX_SIZE:
            raise ShapeError(
                f"reshape: with run-time sizes, the reshaped axes {form.shape[first:]} are past "
                f"the limit of {MAX_SIZE} elements"
            )


def sizes_after(tensor: Tensor, result: Form, resolution: Resolution) -> jax.Array:
    """The sizes leaf of `tensor` once it is reshaped to `result`."""
    return jnp.stack([_size_after(tensor, result, resolution, a) for a in result.bounded], axis=-1)


def _size_after(tensor: Tensor, result: Form, resolution: Resolution, axis: int) -> jax.Array:
    source, batch = tensor.form, result.batch_shape
    kept = min(resolution.kept, len(batch))

    def column(axis: int) -> jax.Array:
        return tensor.sizes[..., source.bounded.index(axis)]

    if axis != resolution.inferred_axis:
        if not resolution.feeding and math.prod(batch) == math.prod(source.batch_shape):
            same = batch == source.batch_shape
            return column(axis) if same else reshaped_sizes(column(axis), batch)
        return size_along(tensor, axis, batch, kept)

    counts = functools.reduce(jnp.multiply, map(column, resolution.feeding))
    total = jnp.sum(counts, tuple(range(kept, counts.ndim)), jnp.int32) * resolution.scale
    size = total
    if resolution.divisor != 1:  # On several devices, a check costs a collective.
        size = check(Checked.COUNT, axis, total, 0, MAX_SIZE, resolution.divisor)
    # Where the check only rounds down, it may still exceed the tightest bound.
    return broadcast_sizes(jnp.minimum(size, result.extents[axis]).astype(jnp.int32), batch)


def with_counts_checked(source: Form, target: Form, sizes: Arrays) -> Arrays:
    """The same sizes operands, behind a check that both sides hold as many elements."""
    have, need = map(_present_count, (source, target), (sizes[0], sizes[-1]))
    have = check(Checked.COUNT, 0, *jnp.broadcast_arrays(have, need, need))
    have = lax.expand_dims(have, range(have.ndim, sizes[0].ndim))
    return [jnp.minimum(sizes[0], jnp.where(have < 0, 0, MAX_SIZE)).astype("i4"), *sizes[1:]]


def _present_count(form: Form, sizes: jax.Array) -> jax.Array:
    if not form.bounded:
        return jnp.asarray(form.count)
    static = math.prod(dim for dim in form.shape[form.batch_ndim :] if not isinstance(dim, Bounded))
    return jnp.prod(sizes, -1).sum(tuple(range(-form.batch_ndim, 0))) * static
