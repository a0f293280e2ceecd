"""Sums and means over logical axes of the stored array."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_blocked._array.array import Axes, BlockedArray, method
from jax_blocked._array.tensor import accumulator, divided_by_count, unpack_static
from jax_blocked._layout.arguments import as_axis, as_flag, as_items
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._moves.padding import clear_padding
from jax_blocked._xla.blocking import unblock


@method("sum")
def _sum(
    self: BlockedArray,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    dtype: Any = None,
    out: None = None,
) -> jax.Array:
    """Sums over logical axes.

    Args:
        axis: One axis, several, or `None` for all.
        keepdims: Keeps them, with size 1.
        dtype: The result's type, as in `jax.numpy.sum`.
        out: Must be `None`, as in JAX.

    Returns:
        A dense array.

    Raises:
        ShapeError: If an axis is out of range or repeated, or the array has run-time sizes.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.to_blocked(jnp.ones((2, 6)), "aB4b").sum(1).tolist()
        [6.0, 6.0]
    """
    data, form, _ = unpack_static(self, "sum")
    axes, keepdims = _read_options(form, axis, keepdims, out, "sum")
    return _total(data, form, axes, keepdims, dtype)


@method("mean")
def _mean(
    self: BlockedArray,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    dtype: Any = None,
    out: None = None,
) -> jax.Array:
    """Averages over logical axes.

    Args:
        axis: One axis, several, or `None` for all.
        keepdims: Keeps them, with size 1.
        dtype: The result's type, as in `jax.numpy.mean`.
        out: Must be `None`, as in JAX.

    Returns:
        A dense array.

    Raises:
        ShapeError: If an axis is out of range or repeated, or the array has run-time sizes.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> float(jb.to_blocked(jnp.arange(6.0), "A4a").mean())
        2.5
    """
    data, form, _ = unpack_static(self, "mean")
    axes, keepdims = _read_options(form, axis, keepdims, out, "mean")
    scalar = jax.ShapeDtypeStruct((), data.dtype)
    dtype = jax.eval_shape(lambda x: jnp.mean(x, dtype=dtype), scalar).dtype
    sums = _total(data, form, axes, keepdims, accumulator(dtype))
    return divided_by_count(sums, math.prod(form.extents[i] for i in axes)).astype(dtype)


def _read_options(
    form: Form, axis: Any, keepdims: Any, out: Any, operation: str
) -> tuple[tuple[int, ...], bool]:
    if out is not None:
        raise TypeError(f"{operation}: JAX's arrays are immutable, so out must be None")
    given = range(form.ndim) if axis is None else as_items(axis, f"{operation}: axis")
    axes = tuple(as_axis(item, form.ndim, operation) for item in given)
    if len(set(axes)) != len(axes):
        raise ShapeError(f"{operation}: axis={axis} names an axis twice")
    return axes, as_flag(keepdims, f"{operation}: keepdims")


def _total(
    data: jax.Array, form: Form, axes: tuple[int, ...], keepdims: bool, dtype: Any
) -> jax.Array:
    # The padding of the other axes stays padding, and is dropped below.
    sizes = (form.shape if axis in axes else form.padded_extents for axis in range(form.ndim))
    data = clear_padding(data, Form(form.layout, tuple(s[axis] for axis, s in enumerate(sizes))))
    digits = [digit for digit, axis in enumerate(form.digit_axes) if axis in axes]
    result = form.collapsed(axes)
    sums = unblock(data.sum(digits, dtype, keepdims=True).reshape(result.stored_shape), result)
    return sums if keepdims else sums.squeeze(axes)
