"""Convolution in plain array operations, with non-finite values where the kernels have them."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._array.tensor import accumulator
from jax_blocked._nn.image import along_channels
from jax_blocked._nn.window import Window

_UNPADDED = (0, 0), (0, 0)


def convolve(
    x: jax.Array, kernel: jax.Array, window: Window, groups: Any, precision: str | None
) -> jax.Array:
    """Of a dense `(N, H, W, C)`."""
    padding = window.padding
    symbolic = not all(isinstance(width, int) for pair in padding for width in pair)
    if symbolic or may_skip_zeros(window, kernel):  # lax takes no symbolic padding.
        x = lax.optimization_barrier(jnp.pad(x, ((0, 0), *padding, (0, 0))))
        padding = _UNPADDED
    return lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        padding,
        rhs_dilation=window.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        precision=precision,
    )


def may_skip_zeros(window: Window, kernel: jax.Array) -> bool:
    """Whether XLA may rewrite the convolution or a gradient so that `0 * inf` is not computed.

    It does for one channel, and where it finds a window larger than what that slides over.
    """
    sizes = zip(window.reach, window.result_size, window.size)
    static = (axis for axis in sizes if all(isinstance(size, int) for size in axis))
    small = any(reach > min(count, size) or count > size for reach, count, size in static)
    return small or kernel.shape[2:] == (1, 1)


def depthwise(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """Shifted multiply-adds on a stored image, since XLA's depthwise convolution is slow."""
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


def as_forward(
    dy: jax.Array, kernel: jax.Array, window: Window, groups: Any
) -> tuple[jax.Array, jax.Array, Window]:
    """The stored image, kernel and window of the convolution that gives the input's gradient."""
    widths = [
        (reach - 1 - low, size + low - (count - 1) * stride - 1, stride - 1)
        for size, count, reach, stride, (low, _) in zip(
            window.size, window.result_size, window.reach, window.strides, window.padding
        )
    ]
    spread = _pad_spatially(dy, widths)
    flipped = kernel[::-1, ::-1].reshape(*kernel.shape[:3], groups, -1).swapaxes(2, 4)
    size = spread.shape[2], spread.shape[3]
    return (
        spread,
        flipped.reshape(*flipped.shape[:3], -1),
        Window(size, window.shape, (1, 1), window.dilation, _UNPADDED),
    )


def kernel_gradient_by_group(
    x: jax.Array, dy: jax.Array, window: Window, groups: int, precision: str | None
) -> jax.Array:
    """Of dense images. On CPU, XLA's own multiplies across groups, which spreads NaN to all."""

    def of_group(x: jax.Array, dy: jax.Array) -> jax.Array:
        kernel = jnp.zeros((*window.shape, x.shape[-1], dy.shape[-1]), x.dtype)
        return jax.vjp(lambda k: convolve(x, k, window, 1, precision), kernel)[1](dy)[0]

    apart = (image.reshape(*image.shape[:-1], groups, -1) for image in (x, dy))
    gradient = jax.vmap(of_group, 3, 3)(*apart)
    return gradient.reshape(*gradient.shape[:3], -1)


def _pad_spatially(x: jax.Array, widths: list[tuple[Any, Any, int]]) -> jax.Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *widths, (0, 0, 0)])
