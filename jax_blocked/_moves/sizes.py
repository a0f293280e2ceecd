"""Run-time sizes: attaching them, and carrying them to another batch shape."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._array.array import BlockedArray
from jax_blocked._array.tensor import Tensor, pack, unpack
from jax_blocked._layout.arguments import as_axis
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.limits import MAX_SIZE
from jax_blocked._layout.shapes import Bounded, Shape, as_dim
from jax_blocked._moves.check import Checked, check
from jax_blocked._xla.sharding import align, partitions


def with_sizes(
    x: Any, sizes: Mapping[int, Any], *, minimum: Mapping[int, int] | None = None
) -> BlockedArray:
    """Marks only the first `sizes[axis]` entries along each axis as present. Moves no data.

    Sizes are traced values, so one compilation serves them all.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        sizes: For each axis a scalar, or an array of the batch shape: that of the axes before the
            first owned or bounded one. An axis that is bounded already may only shrink.
        minimum: Lower bounds, for some of those axes.

    Returns:
        A `BlockedArray` whose shape has a `Bounded` for each of those axes.

    Raises:
        ShapeError: If an axis is out of range, or a size has another shape.
        TypeError: If a size is no integer.
        jax.errors.JaxRuntimeError: On CPU, if a size is out of range. Elsewhere it is clamped.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> ragged = jb.with_sizes(jnp.ones((2, 3), int), {1: jnp.array([1, 3])})
        >>> ragged.shape, ragged.to_dense().tolist()
        ((2, Bounded(0, 3)), [[1, 0, 0], [1, 1, 1]])
    """
    tensor = unpack(x, "with_sizes")
    old = tensor.form
    given = _by_axis(sizes, old.ndim, "sizes")
    lows = _by_axis({} if minimum is None else minimum, old.ndim, "minimum")
    if unused := sorted(lows.keys() - given.keys()):
        raise ShapeError(f"with_sizes: minimum names axis {unused[0]}, which is not in sizes")

    form = old
    for axis in given:
        low, extent = as_dim(lows.get(axis, 0), "with_sizes: minimum"), old.extents[axis]
        if isinstance(low, int) and (low < 0 or (isinstance(extent, int) and low > extent)):
            raise ShapeError(f"with_sizes: minimum {low} of axis {axis} is outside 0..{extent}")
        if isinstance(extent, int) and extent > MAX_SIZE:
            raise ShapeError(f"with_sizes: axis {axis} of {extent} is past the limit of {MAX_SIZE}")
        form = form.resized(axis, Bounded(low, extent))

    columns = {axis: size_along(tensor, axis, form.batch_shape) for axis in old.bounded}
    for axis, size in given.items():
        # An axis that is bounded already may only shrink: the rest is padding.
        low, high = form.shape[axis].min, columns.get(axis, old.extents[axis])
        columns[axis] = check(Checked.SIZE, axis, _as_size(size, axis, form), low, high)
    return pack(tensor.data, form, stack_sizes([columns[a] for a in form.bounded], tensor.data))


def stack_sizes(columns: list[jax.Array], data: jax.Array) -> jax.Array | None:
    """The sizes leaf, sharded as the batch axes of `data` are."""
    if not columns:
        return None
    batch_ndim = columns[0].ndim
    return jnp.stack(align([data, *columns], batch_ndim)[1:], axis=-1)


def size_along(tensor: Tensor, axis: int, batch: Shape, kept: int | None = None) -> jax.Array:
    """The sizes of a bounded axis for another `batch`, of which `kept` leading axes are the same.

    Examples that differ only along the other batch axes have to agree.
    """
    size = tensor.sizes[..., tensor.form.bounded.index(axis)]
    kept = min(size.ndim, len(batch)) if kept is None else kept
    if merged := tuple(range(kept, size.ndim)):
        extent = tensor.form.extents[axis]
        shared = jnp.min(size, merged, keepdims=True, initial=MAX_SIZE)
        size = check(Checked.SHARED_SIZE, axis, size, shared, shared)
        size = jnp.minimum(jnp.min(size, merged, initial=MAX_SIZE), extent)
    return broadcast_sizes(size, batch)


def broadcast_sizes(size: jax.Array, batch: Shape) -> jax.Array:
    """Repeats sizes along further, trailing batch axes."""
    return size if size.shape == batch else lax.broadcast_in_dim(size, batch, range(size.ndim))


def rebatched(tensor: Tensor, form: Form) -> jax.Array:
    """The sizes of `tensor` for the same logical axes with the batch shape of `form`."""
    if form.batch_shape == tensor.sizes.shape[:-1]:
        return tensor.sizes
    return jnp.stack([size_along(tensor, axis, form.batch_shape) for axis in form.bounded], axis=-1)


def reshaped_sizes(size: jax.Array, batch: Shape) -> jax.Array:
    """The same examples under another batch shape."""
    if any(partitions(jax.typeof(size))):
        [size] = align([size], 0)
    return size.reshape(batch)


def _by_axis(entries: Any, ndim: int, argument: str) -> dict[int, Any]:
    if not isinstance(entries, Mapping):
        raise TypeError(
            f"with_sizes: {argument} must map axes to values, as in {{1: length}}; "
            f"got {type(entries).__name__}"
        )
    by_axis = {as_axis(axis, ndim, "with_sizes"): value for axis, value in entries.items()}
    if len(by_axis) < len(entries):
        raise ShapeError(f"with_sizes: {argument} names an axis twice in {tuple(entries)}")
    return by_axis


def _as_size(size: Any, axis: int, form: Form) -> jax.Array:
    leaves = jax.tree.leaves(size)
    traced = any(isinstance(leaf, jax.Array) or jax.export.is_symbolic_dim(leaf) for leaf in leaves)
    try:
        size = (
            jnp.asarray(size)
            if traced
            else np.asarray(size, None if leaves or size is None else np.int32)
        )
    except ValueError as error:
        raise ShapeError(f"with_sizes: the sizes of axis {axis} are no array: {error}") from None
    if not jnp.issubdtype(size.dtype, jnp.integer):
        raise TypeError(
            f"with_sizes: the size of axis {axis} must be an integer of at most 64 bits, "
            f"got {size.dtype}"
        )
    if size.shape not in ((), form.batch_shape):
        raise ShapeError(
            f"with_sizes: the size of axis {axis} has shape {size.shape}, but must be a scalar or "
            f"have the batch shape {form.batch_shape}: that of the axes before the first one that "
            "is bounded or that the layout owns"
        )
    limits = jnp.iinfo(size.dtype)
    if limits.max > MAX_SIZE:  # Saturate, because wrapping could land in range.
        low, high = (size.dtype.type(end) for end in (max(limits.min, -MAX_SIZE), MAX_SIZE))
        size = size.clip(low, high)
    return jnp.broadcast_to(size.astype(np.int32), form.batch_shape)
