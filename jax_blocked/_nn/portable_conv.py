"""Convolution in plain array operations, with non-finite values where the kernels have them."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._array.tensor import accumulator
from jax_blocked._layout.form import Form
from jax_blocked._nn.image import along_channels, sum_of_pixels
from jax_blocked._nn.window import Window
from jax_blocked._xla.blocking import with_zeros

# XLA fuses this many taps into one pass, and still compiles them quickly.
_UNROLLED_TAPS = 49


def multiplies_zeros(window: Window, groups: Any) -> bool:
    """Whether lax multiplies the zeros around and between the inputs, on a CPU."""
    plain = window.rank <= 2 and groups == 1 and set(window.strides + window.dilation) == {1}
    return not plain or set(window.input_dilation) == {1}


def gradient_multiplies_zeros(window: Window) -> bool:
    """The same for the kernel's gradient."""
    return set(window.input_dilation) == {1} or set(window.strides) != {1}


def convolve(
    x: jax.Array,
    kernel: jax.Array,
    window: Window,
    groups: Any,
    precision: Any,
    *,
    needs_zeros: bool,
    dtype: Any = None,
) -> jax.Array:
    """Of dense images. `needs_zeros` says whether their zeros must be multiplied."""
    padding, input_dilation = window.padding, window.input_dilation
    symbolic = not all(isinstance(width, int) for pair in padding for width in pair)
    if symbolic or (
        needs_zeros and _may_skip_zeros(window, kernel)
    ):  # lax takes no symbolic padding.
        x = lax.optimization_barrier(_padded(x, window))
        padding, input_dilation = ((0, 0),) * window.rank, (1,) * window.rank
    spatial = "DHW"[-window.rank :]
    return lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        padding,
        input_dilation,
        window.dilation,
        (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=groups,
        precision=precision,
        preferred_element_type=dtype,
    )


def _may_skip_zeros(window: Window, kernel: jax.Array) -> bool:
    """Whether XLA may rewrite the convolution or a gradient so that `0 * inf` is not computed.

    It does for one channel, and where it finds a window larger than what that slides over.
    """
    sizes = zip(window.reach, window.result_size, window.size)
    static = (axis for axis in sizes if all(isinstance(size, int) for size in axis))
    small = any(reach > min(count, size) or count > size for reach, count, size in static)
    return small or kernel.shape[-2:] == (1, 1)


def adjoint_kernel(kernel: jax.Array, groups: Any) -> jax.Array:
    *taps, inputs, outputs = kernel.shape
    flipped = lax.rev(kernel, range(len(taps))).reshape(
        math.prod(taps), inputs, groups, outputs // groups
    )
    return flipped.swapaxes(1, 3).reshape(*taps, outputs // groups, groups * inputs)


def kernel_gradient(
    x: jax.Array, dy: jax.Array, window: Window, groups: Any, precision: Any
) -> jax.Array:
    """Of dense images."""
    kernel = jnp.zeros((*window.shape, x.shape[-1] // groups, dy.shape[-1]), x.dtype)
    options = {
        "window": window,
        "groups": groups,
        "precision": precision,
        "needs_zeros": gradient_multiplies_zeros(window),
    }
    return jax.vjp(functools.partial(convolve, x, **options), kernel)[1](dy)[0]


def kernel_gradient_by_group(
    x: jax.Array, dy: jax.Array, window: Window, groups: int, precision: Any
) -> jax.Array:
    """On CPU, XLA's own multiplies across groups, which spreads NaN to all."""
    x, dy = (jnp.moveaxis(a.reshape(*a.shape[:-1], groups, -1), -2, 0) for a in (x, dy))
    gradients = lax.map(
        lambda images: kernel_gradient(images[0], images[1], window, 1, precision), (x, dy)
    )
    return jnp.moveaxis(gradients, 0, -2).reshape(*gradients.shape[1:-1], -1)


def depthwise(x: jax.Array, kernel: jax.Array, window: Window, result: Form) -> jax.Array:
    """Shifted multiply-adds on stored images, since XLA's own depthwise is slow on a CPU."""
    wide = accumulator(x.dtype)
    padded, weights = _padded(x, window), along_channels(kernel[..., 0, :].astype(wide), result)

    def total(*tap: Any) -> jax.Array:
        """Over the taps that begin with these indices."""
        left = window.shape[len(tap) :]
        if not left:
            return _shifted(padded, window, tap).astype(wide) * weights[tap]
        if math.prod(left) <= _UNROLLED_TAPS:
            return functools.reduce(lax.add, (total(*tap, index) for index in range(left[0])))
        zeros = jnp.zeros((x.shape[0], *result.stored_shape), wide)
        return lax.fori_loop(0, left[0], lambda index, sums: sums + total(*tap, index), zeros)

    return total().astype(x.dtype)


def depthwise_kernel_gradient(
    x: jax.Array, dy: jax.Array, window: Window, result: Form
) -> jax.Array:
    """One tap after another, since XLA would store the products of all at once."""
    wide, padded = accumulator(x.dtype), _padded(x, window)
    present = _padded(jnp.ones((1, 1, *window.size, 1), bool), window)

    def of_tap(tap: jax.Array) -> jax.Array:
        products = _shifted(padded, window, tap).astype(wide) * dy.astype(wide)
        if not gradient_multiplies_zeros(window):
            products = jnp.where(_shifted(present, window, tap), products, 0)
        return sum_of_pixels(products, result)

    taps = jnp.indices(window.shape).reshape(window.rank, -1).T
    return lax.map(of_tap, taps).reshape(*window.shape, 1, -1).astype(x.dtype)


def _padded(x: jax.Array, window: Window) -> jax.Array:
    """Of dense or stored images, whose spatial axes come just before the last."""
    return with_zeros(x, [*window.zeros, (0, 0, 0)])


def _shifted(padded: jax.Array, window: Window, tap: Any) -> jax.Array:
    for axis, (count, stride, dilation) in enumerate(
        zip(window.result_size, window.strides, window.dilation)
    ):
        span = lax.dynamic_slice_in_dim(
            padded, tap[axis] * dilation, (count - 1) * stride + 1, axis + 2
        )
        padded = lax.slice_in_dim(span, None, None, stride, axis + 2)
    return padded
