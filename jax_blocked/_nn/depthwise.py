"""The portable depthwise convolution, on stored images whose padding is zero."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._array.tensor import accumulator
from jax_blocked._nn.image import along_channels
from jax_blocked._nn.window import Window


def depthwise(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """Shifted multiply-adds, since XLA's depthwise convolution and its gradient are slow."""
    wide = accumulator(x.dtype)
    padded = _pad_spatially(x, [(low, high, 0) for low, high in window.padding])
    weights = along_channels(kernel.astype(wide))
    terms = []
    for tap in itertools.product(*map(range, window.shape)):
        shifted = padded
        for axis in (0, 1):
            start, stride = tap[axis] * window.dilation[axis], window.strides[axis]
            limit = start + (window.result_size[axis] - 1) * stride + 1
            shifted = lax.slice_in_dim(shifted, start, limit, stride, axis + 2)
        terms.append(shifted.astype(wide) * weights[tap])
    while len(terms) > 1:  # In pairs, since a long sum would drift.
        terms = [functools.reduce(lax.add, terms[i : i + 2]) for i in range(0, len(terms), 2)]
    return terms[0].astype(x.dtype)


def depthwise_transposed(dy: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """Convolves the spread-out `dy`, as lax does, so that infinite weights meet the same zeros."""
    widths = [
        (reach - 1 - low, size + low - (count - 1) * stride - 1, stride - 1)
        for size, count, reach, stride, (low, _) in zip(
            window.size, window.result_size, window.reach, window.strides, window.padding
        )
    ]
    spread = _pad_spatially(dy, widths)
    size = spread.shape[2], spread.shape[3]
    unpadded = Window(size, window.shape, (1, 1), window.dilation, ((0, 0), (0, 0)))
    return depthwise(spread, kernel[::-1, ::-1], unpadded)


def _pad_spatially(x: jax.Array, widths: list[tuple[Any, Any, int]]) -> jax.Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *widths, (0, 0, 0)])
