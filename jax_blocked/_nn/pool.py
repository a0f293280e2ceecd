"""Max and average pooling, and their gradients."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._array.tensor import Tensor, accumulator, divided_by_count, pack_like
from jax_blocked._layout.arguments import as_flag
from jax_blocked._layout.shapes import Shape
from jax_blocked._moves.padding import clear_padding
from jax_blocked._nn.conv import Conv, InputGradient
from jax_blocked._nn.image import as_image, floating_dtype, image_form, in_layout, stored
from jax_blocked._nn.operation import Apply, Operation, Slot, reference_pullback
from jax_blocked._nn.window import Window, as_pair, as_window
from jax_blocked._xla.blocking import zero_padding
from jax_blocked._xla.primitive import Arrays

# XLA adds a window's elements one by one, which drifts over more than this.
_LONGEST_PLAIN_SUM = 128


def max_pool(
    x: Any,
    window_shape: int | Sequence[int],
    strides: int | Sequence[int] | None = None,
    padding: str | int | Sequence[Any] = "VALID",
) -> Any:
    """The maximum of each window.

    Args:
        x: Of shape `(..., H, W, C)`, blocked or dense.
        window_shape: An int, or one for each spatial axis.
        strides: Likewise. They default to 1, as in Flax.
        padding: `"SAME"`, `"VALID"`, an int, or a `(low, high)` pair for each spatial axis.

    Returns:
        An array of shape `(..., H', W', C)`, in the layout of `x`.

    Raises:
        ShapeError: If an option is out of range, or `x` has under three axes or is bounded.
        LayoutError: If `x` is blocked on `H` or `W`.
        TypeError: If `x` is neither integer nor floating-point.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.nn.max_pool(jnp.arange(8.0).reshape(2, 4, 1), 2, strides=2).tolist()
        [[[5.0], [7.0]]]
    """
    image = as_image(x, "max_pool")
    data = stored(image)
    if not jnp.issubdtype(data.dtype, jnp.integer):
        floating_dtype("max_pool", data)
        if data.dtype.itemsize == 1:  # Most 8-bit floats have no -inf to start from.
            data = data.astype(jnp.float32)
    windows = _windows(image, window_shape, strides, padding, "max_pool")
    [y] = MaxPool(windows)(data)
    return _like(x, image, windows, y.astype(image.data.dtype))


def avg_pool(
    x: Any,
    window_shape: int | Sequence[int],
    strides: int | Sequence[int] | None = None,
    padding: str | int | Sequence[Any] = "VALID",
    count_include_pad: bool = True,
) -> Any:
    """The mean of each window.

    Args:
        x: Of shape `(..., H, W, C)`, blocked or dense.
        window_shape: An int, or one for each spatial axis.
        strides: Likewise. They default to 1, as in Flax.
        padding: `"SAME"`, `"VALID"`, an int, or a `(low, high)` pair for each spatial axis.
        count_include_pad: Whether padding counts as zeros, or not at all.

    Returns:
        An array of shape `(..., H', W', C)`, in the layout of `x`.

    Raises:
        ShapeError: If an option is out of range, or `x` has under three axes or is bounded.
        LayoutError: If `x` is blocked on `H` or `W`.
        TypeError: If `x` is not floating-point.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.nn.avg_pool(jnp.arange(8.0).reshape(2, 4, 1), 2, strides=2).tolist()
        [[[2.5], [4.5]]]
    """
    image = as_image(x, "avg_pool")
    floating_dtype("avg_pool", image.data)
    windows = _windows(image, window_shape, strides, padding, "avg_pool")
    include_padding = as_flag(count_include_pad, "avg_pool: count_include_pad")
    data, window = stored(image), windows.window
    [sums] = SumPool(windows)(data.astype(accumulator(data.dtype)))
    if include_padding or window.padding == ((0, 0), (0, 0)):
        y = divided_by_count(sums, math.prod(window.shape))
    else:
        rows, columns = (_taps_inside(window, axis).astype(sums.dtype) for axis in (0, 1))
        inside = lax.expand_dims(jnp.outer(rows, columns), (*range(sums.ndim - 3), -1))
        y = clear_padding(sums / inside, windows.result)
    return _like(x, image, windows, y.astype(data.dtype))


def _taps_inside(window: Window, axis: int) -> jax.Array:
    """For each window along `axis`, how many of its taps meet the image."""
    starts = jnp.arange(window.result_size[axis]) * window.strides[axis] - window.padding[axis][0]
    ends = jnp.clip(starts + window.shape[axis], 0, window.size[axis])
    return ends - jnp.clip(starts, 0, window.size[axis])


def _windows(image: Tensor, shape: Any, strides: Any, padding: Any, operation: str) -> Conv:
    """The depthwise convolution that has the same windows."""
    shape, channels = as_pair(shape, f"{operation}: window_shape"), image.form.shape[-1]
    window = as_window(image.form, shape, strides, 1, padding, operation)
    return Conv(window, channels, channels, channels if channels != 0 else 1)


def _like(x: Any, image: Tensor, windows: Conv, y: jax.Array) -> Any:
    form = image_form(windows.window.result_size, windows.outputs, image.form.shape[:-3])
    return pack_like(x, in_layout(Tensor(y, form), image.form.layout))


def _reduce(x: jax.Array, identity: Any, combine: Any, window: Window) -> jax.Array:
    return lax.reduce_window(
        x,
        np.array(identity, x.dtype),
        combine,
        (1, 1, *window.shape, 1),
        (1, 1, *window.strides, 1),
        ((0, 0), (0, 0), *window.padding, (0, 0)),
    )


def _window_sums(x: jax.Array, window: Window) -> jax.Array:
    if math.prod(window.shape) <= _LONGEST_PLAIN_SUM or 0 in window.result_size or 0 in x.shape:
        return _reduce(x, 0, lax.add, window)
    return _long_sums(_long_sums(x, window, 0), window, 1)


def _long_sums(x: jax.Array, window: Window, spatial_axis: int) -> jax.Array:
    """Sums in pairs, in a few passes. It subtracts nothing, so an infinity stays in its windows."""
    axis, (low, _) = spatial_axis + 2, window.padding[spatial_axis]
    taps, count = window.shape[spatial_axis], window.result_size[spatial_axis]
    stride = taps if count == 1 else window.strides[spatial_axis]
    length, widths = (count - 1) * stride + taps, [(0, 0, 0)] * x.ndim
    widths[axis] = low, length - low - x.shape[axis], 0
    x = lax.pad(x, jnp.zeros((), x.dtype), widths)

    # No window starts or ends within a run of this length.
    run = math.gcd(taps, stride)
    x = x.reshape(*x.shape[:axis], length // run, run, *x.shape[axis + 1 :]).sum(axis + 1)
    taps, stride = taps // run, stride // run

    # Each bit of `taps` adds the sums of as many neighbours as it is worth.
    terms = []
    for width in (1 << bit for bit in range(taps.bit_length())):
        if width > 1:
            half = width // 2
            x = lax.slice_in_dim(x, 0, -half, 1, axis) + lax.slice_in_dim(x, half, None, 1, axis)
        if taps & width:
            start = taps % width
            terms.append(lax.slice_in_dim(x, start, start + (count - 1) * stride + 1, stride, axis))
    return sum(terms[1:], terms[0])


@dataclasses.dataclass(frozen=True)
class _Pool(Operation):
    windows: Conv

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.windows.operands[:1]

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.windows.results

    @property
    def attributes(self) -> dict[str, Any]:
        return self.windows.shape_attributes


@dataclasses.dataclass(frozen=True)
class MaxPool(_Pool):
    target = "jax_blocked_max_pool_v1"

    def reference(self, *operands: Any) -> Arrays:
        x = zero_padding(operands[0], self.windows.source)
        lowest = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
        return [zero_padding(_reduce(x, lowest, lax.max, self.windows.window), self.windows.result)]

    def pullback(
        self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...]
    ) -> Sequence[Any]:
        return apply(MaxPoolGradient(self.windows), *saved, *cotangents)


@dataclasses.dataclass(frozen=True)
class MaxPoolGradient(_Pool):
    """From `x` and `dy` to `dx`."""

    target = "jax_blocked_max_pool_grad_v1"

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.windows.operands[0], self.windows.results[0]

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.windows.operands[:1]

    def reference(self, *operands: Any) -> Arrays:
        return reference_pullback(MaxPool(self.windows), operands[:1], operands[1:], (True,))


@dataclasses.dataclass(frozen=True)
class SumPool(_Pool):
    """Runs as a depthwise convolution with weights of 1."""

    target = Conv.target

    @property
    def attributes(self) -> dict[str, Any]:
        return self.windows.attributes

    def call_parameters(self, batch: Shape, *parameters: jax.Array) -> Arrays:
        kernel, bias = (batch + slot.shape for slot in self.windows.operands[1:])
        return jnp.ones(kernel, jnp.float32), jnp.zeros(bias, jnp.float32)

    def reference(self, *operands: Any) -> Arrays:
        return [_window_sums(zero_padding(operands[0], self.windows.source), self.windows.window)]

    def pullback(
        self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...]
    ) -> Sequence[Any]:
        return apply(SumPoolGradient(self.windows), *cotangents)


@dataclasses.dataclass(frozen=True)
class SumPoolGradient(_Pool):
    """From `dy` to `dx`."""

    target = InputGradient.target

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.windows.results

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.windows.operands[:1]

    def call_parameters(self, batch: Shape, *parameters: jax.Array) -> Arrays:
        return SumPool(self.windows).call_parameters(batch)[:1]

    def reference(self, *operands: Any) -> Arrays:
        [dy] = operands
        x = jnp.zeros((dy.shape[0], *self.results[0].shape), dy.dtype)
        return reference_pullback(SumPool(self.windows), [x], [dy], (True,))
