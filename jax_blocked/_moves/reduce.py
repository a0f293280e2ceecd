"""Sums, means and extremes over logical axes of the stored array."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._array.array import Axes, BlockedArray, method
from jax_blocked._array.tensor import accumulator, divided_by_count, unpack_static
from jax_blocked._layout.arguments import as_axis, as_flag, as_items
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._moves.padding import clear_padding, fill_padding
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


@method("max")
def _max(
    self: BlockedArray, axis: Axes = None, keepdims: bool = False, *, out: None = None
) -> jax.Array:
    """The greatest element along logical axes.

    Args:
        axis: One axis, several, or `None` for all.
        keepdims: Keeps them, with size 1.
        out: Must be `None`, as in JAX.

    Returns:
        A dense array.

    Raises:
        ShapeError: If an axis is empty, out of range or repeated, or the array has run-time sizes.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> int(jb.to_blocked(jnp.arange(-6, 0), "A4a").max())
        -1
    """
    return _reduce_to_extreme(jnp.max, self, axis, keepdims, out)


@method("min")
def _min(
    self: BlockedArray, axis: Axes = None, keepdims: bool = False, *, out: None = None
) -> jax.Array:
    """The least element along logical axes.

    Args:
        axis: One axis, several, or `None` for all.
        keepdims: Keeps them, with size 1.
        out: Must be `None`, as in JAX.

    Returns:
        A dense array.

    Raises:
        ShapeError: If an axis is empty, out of range or repeated, or the array has run-time sizes.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> int(jb.to_blocked(jnp.arange(1, 7), "A4a").min())
        1
    """
    return _reduce_to_extreme(jnp.min, self, axis, keepdims, out)


def _reduce_to_extreme(
    function: Any, x: BlockedArray, axis: Any, keepdims: Any, out: Any
) -> jax.Array:
    operation = function.__name__
    data, form, _ = unpack_static(x, operation)
    axes, keepdims = _read_options(form, axis, keepdims, out, operation)
    if empty := [axis for axis in axes if form.shape[axis] == 0]:
        raise ShapeError(f"{operation}: axis {empty[0]} of {form.shape} is empty")
    found = _extreme(function, form, axes, data)
    return _dense_result(found, form, axes, keepdims)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _extreme(function: Any, whole: Form, axes: tuple[int, ...], data: jax.Array) -> jax.Array:
    form = _padded_only_along(whole, axes)

    def first() -> jax.Array:
        """An element of the same reduction changes no extreme, and every dtype has one."""
        padded = {a for a in range(form.ndim) if form.shape[a] != form.padded_extents[a]}
        ends = (1 if a in padded else n for a, n in zip(form.digit_axes, data.shape))
        return lax.slice(data, (0,) * data.ndim, tuple(ends))

    return function(fill_padding(data, form, first), _digits(form, axes), keepdims=True)


@_extreme.defjvp
def _extreme_jvp(
    function: Any, form: Form, axes: tuple[int, ...], primals: Any, tangents: Any
) -> tuple[jax.Array, Any]:
    """As JAX's, the mean over the ties, but the padding is never one of them."""
    [data], [tangent] = primals, tangents
    found, digits = _extreme(function, form, axes, data), _digits(form, axes)
    if tangent.dtype == jax.dtypes.float0:
        return found, np.zeros(found.shape, tangent.dtype)
    undefined = jnp.isnan(found)
    ties, wide = clear_padding((data == found) | undefined, form), accumulator(tangent.dtype)
    total = jnp.where(ties, tangent, 0).sum(digits, wide, keepdims=True)
    count = jnp.maximum(ties.sum(digits, jnp.int32, keepdims=True), 1)
    return found, (total / jnp.where(undefined, jnp.nan, count.astype(wide))).astype(tangent.dtype)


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
    data = clear_padding(data, _padded_only_along(form, axes))
    return _dense_result(data.sum(_digits(form, axes), dtype, keepdims=True), form, axes, keepdims)


def _padded_only_along(form: Form, axes: tuple[int, ...]) -> Form:
    """The padding of the other axes stays padding in the result, and is dropped there."""
    sizes = (form.shape if axis in axes else form.padded_extents for axis in range(form.ndim))
    return Form(form.layout, tuple(s[axis] for axis, s in enumerate(sizes)))


def _digits(form: Form, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(digit for digit, axis in enumerate(form.digit_axes) if axis in axes)


def _dense_result(
    reduced: jax.Array, form: Form, axes: tuple[int, ...], keepdims: bool
) -> jax.Array:
    result = form.collapsed(axes)
    dense = unblock(reduced.reshape(result.stored_shape), result)
    return dense if keepdims else dense.squeeze(axes)
