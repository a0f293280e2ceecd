"""Pooling of stored images in plain array operations."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._nn.window import Window

# XLA adds a window's elements one by one, which drifts over more than this.
_LONGEST_PLAIN_SUM = 128


def lowest(dtype: Any) -> Any:
    return jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else -np.inf


def maxima(x: jax.Array, window: Window) -> jax.Array:
    return _reduce(x, lowest(x.dtype), lax.max, window)


def sums(x: jax.Array, window: Window) -> jax.Array:
    if math.prod(window.shape) <= _LONGEST_PLAIN_SUM or 0 in window.result_size or 0 in x.shape:
        return _reduce(x, 0, lax.add, window)
    for axis in range(window.rank):
        x = _long_sums(x, window, axis)
    return x


def _reduce(x: jax.Array, identity: Any, combine: Any, window: Window) -> jax.Array:
    identity, (examples, blocks, *_, lanes) = np.array(identity, x.dtype), x.shape
    if 0 in window.result_size:
        return jnp.zeros((examples, blocks, *window.result_size, lanes), x.dtype)
    shape, strides, dilation, padding = (
        window.shape,
        window.strides,
        window.dilation,
        window.padding,
    )
    gathers = combine is lax.max and set(dilation) != {1}
    if gathers or any(isinstance(width, int) and width < 0 for pair in padding for width in pair):
        x = lax.pad(x, identity, [(0, 0, 0), (0, 0, 0), *window.zeros, (0, 0, 0)])
        padding = ((0, 0),) * window.rank
    if gathers:  # JAX cannot differentiate dilated maxima, so each window's taps are put together.
        for axis, (count, taps, stride, step) in enumerate(
            zip(window.result_size, shape, strides, dilation), 2
        ):
            positions = jnp.arange(count)[:, None] * stride + jnp.arange(taps) * step
            x = jnp.take(x, positions.ravel(), axis, mode="clip")
        strides, dilation = shape, (1,) * window.rank
    padding = (0, 0), (0, 0), *padding, (0, 0)
    return lax.reduce_window(
        x,
        identity,
        combine,
        (1, 1, *shape, 1),
        (1, 1, *strides, 1),
        padding,
        None,
        (1, 1, *dilation, 1),
    )


def _long_sums(x: jax.Array, window: Window, spatial_axis: int) -> jax.Array:
    """Sums in pairs, in a few passes. It subtracts nothing, so an infinity stays in its windows."""
    axis, (low, _) = spatial_axis + 2, window.padding[spatial_axis]
    taps, count = window.shape[spatial_axis], window.result_size[spatial_axis]
    stride = taps if count == 1 else window.strides[spatial_axis]
    step, widths = window.dilation[spatial_axis], [(0, 0, 0)] * x.ndim
    length = (count - 1) * stride + window.reach[spatial_axis]
    widths[axis] = low, length - low - x.shape[axis], 0
    x = lax.pad(x, jnp.zeros((), x.dtype), widths)

    # No window starts or ends within a run of this length.
    run = math.gcd(taps, stride) if step == 1 else 1
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    x = x.reshape(math.prod(before), length // run, run, math.prod(after)).sum(2)
    taps, stride = taps // run, stride // run

    # Each bit of `taps` adds the sums of as many neighbours as it is worth.
    terms = []
    for width in (1 << bit for bit in range(taps.bit_length())):
        if width > 1:
            half = width // 2 * step
            x = x[:, :-half] + x[:, half:]
        if taps & width:
            start = taps % width * step
            terms.append(lax.slice_in_dim(x, start, start + (count - 1) * stride + 1, stride, 1))
    return sum(terms[1:], terms[0]).reshape(*before, count, *after)
