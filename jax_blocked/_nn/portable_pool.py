"""Pooling of stored images in plain array operations."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._layout.shapes import ceil_div
from jax_blocked._nn.window import Window

# XLA adds a window's elements one by one, which drifts over more than this.
_LONGEST_PLAIN_SUM = 128


def maxima(x: jax.Array, window: Window) -> jax.Array:
    lowest = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
    return _reduce(x, lowest, lax.max, window)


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
    crops = any(isinstance(width, int) and width < 0 for pair in window.padding for width in pair)
    if not crops and set(window.dilation) == {1}:
        padding = (0, 0), (0, 0), *window.padding, (0, 0)
        return lax.reduce_window(
            x, identity, combine, (1, 1, *window.shape, 1), (1, 1, *window.strides, 1), padding
        )

    # JAX cannot differentiate these maxima. So each axis is padded, and cut into rows as long as
    # its dilation: a window's taps are then neighbours in a column.
    lengths = [
        (count - 1) * stride + 1 for count, stride in zip(window.result_size, window.strides)
    ]
    widths = []
    cut: list[Any] = []
    shape: list[int] = []
    for size, length, taps, step, (low, _) in zip(
        window.size, lengths, window.shape, window.dilation, window.padding
    ):
        rows = ceil_div(length, step) + taps - 1
        widths.append((low, rows * step - low - size, 0))
        cut += rows, step
        shape += taps, 1
    x = lax.pad(x, identity, [(0, 0, 0), (0, 0, 0), *widths, (0, 0, 0)])
    x = x.reshape(examples * blocks, *cut, lanes)
    y = lax.reduce_window(x, identity, combine, (1, *shape, 1), (1,) * x.ndim, "VALID")
    y = y.reshape(examples, blocks, *(a * b for a, b in zip(y.shape[1::2], y.shape[2::2])), lanes)
    for axis, (length, stride) in enumerate(zip(lengths, window.strides), 2):
        y = lax.slice_in_dim(y, 0, length, stride, axis)
    return y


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
