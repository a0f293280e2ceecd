"""Convolution as users call it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._array.array import BlockedArray
from jax_blocked._array.tensor import Tensor, unpack, unpack_static
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.shapes import Shape
from jax_blocked._moves.agreement import common_sizes
from jax_blocked._moves.convert import as_dtype
from jax_blocked._moves.padding import clear_padding
from jax_blocked._moves.reorder import to_dense
from jax_blocked._nn.convolutions import Conv, reads_dense
from jax_blocked._nn.image import (
    BYTE_DTYPES,
    LAYOUTS,
    as_image,
    floating_dtype,
    image_axes,
    image_form,
    in_layout,
    transposing_hint,
)
from jax_blocked._nn.integer_conv import IntegerConv
from jax_blocked._nn.lowering import KERNEL_DTYPES
from jax_blocked._nn.post_ops import PostOps, as_activation
from jax_blocked._nn.presence import Presence, for_kernel
from jax_blocked._nn.window import as_count, as_window

_PREFERRED = "conv: preferred_element_type"


def conv(
    x: Any,
    kernel: Any,
    bias: Any = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[Any] = "SAME",
    dilation: int | Sequence[int] = 1,
    input_dilation: int | Sequence[int] = 1,
    groups: int = 1,
    residual: Any = None,
    activation: str | None = None,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> BlockedArray:
    """`activation(x * kernel + bias + residual)`, a convolution over 1, 2 or 3 spatial axes.

    Args:
        x: Of shape `(..., *spatial, C)`, blocked or dense.
        kernel: Of shape `(*window, C // groups, outputs)`. Its rank says how many axes are spatial.
        bias: Of shape `(outputs,)`.
        strides: An int, or one for each spatial axis.
        padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, an int, or a `(low, high)` pair for each
            spatial axis. Negative padding crops.
        dilation: The kernel's, as an int or one for each spatial axis.
        input_dilation: Likewise the input's, for a transposed convolution. As in `lax`, the kernel
            is not flipped, and the padding must be given in numbers.
        groups: How many groups of channels are convolved apart.
        residual: Of the result's shape, blocked or dense.
        activation: `None`, `"relu"`, `"relu6"`, `"leaky_relu"`, `"hard_swish"`, `"sigmoid"`,
            `"silu"` or `"gelu"`: that function of `jax.nn`, with its default arguments.
        precision: As in `lax`. The CPU kernels sum in f32 at every precision, and `"highest"`
            rules out Winograd's algorithm.
        preferred_element_type: As in `lax`, the result's type, which is no narrower than the
            operands'. If `x` and `kernel` are int8 or uint8, it must be given: int32 or a floating
            type. Their sums are exact, and in int32 they take no bias, residual or activation.

    Returns:
        A `BlockedArray` of shape `(..., *spatial', outputs)`, with its channels in blocks of 16.
        With two spatial axes, that is `LAYOUT`. With run-time sizes, each example's result is that
        of the cropped example.

    Raises:
        ShapeError: If the shapes do not fit, an option is out of range, or anything but a spatial
            axis has a run-time size.
        LayoutError: If `x` is blocked on a spatial axis.
        TypeError: If the arrays are neither floating-point nor 8-bit integers, the preferred type
            does not suit them, or the activation or precision is unknown.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.nn.conv(jnp.ones((2, 8, 8, 3)), jnp.ones((3, 3, 3, 24)), strides=2)
        BlockedArray(float32[2,4,4,24], aDbc16d: axis 3 in blocks of 16)
        >>> jb.nn.conv(jnp.ones((2, 8, 24)), jnp.ones((4, 24, 3)), input_dilation=2, padding=2)
        BlockedArray(float32[2,16,3], aCb16c: axis 2 in blocks of 16)
    """
    groups, kernel = as_count(groups, "conv: groups"), _as_weights(kernel)
    rank = kernel.ndim - 2
    if rank not in LAYOUTS or 0 in kernel.shape:
        raise ShapeError(
            "conv: expected a kernel of shape (*window, inputs, outputs), with a window of 1, 2 or "
            f"3 axes, got {kernel.shape}"
        )
    image = as_image(x, "conv", rank, kernel.shape[-2] * groups)
    form = image.form
    _check_channels(form, kernel.shape, groups)
    inputs, outputs = form.shape[-1], kernel.shape[-1]
    steps = {"strides": strides, "dilation": dilation, "input_dilation": input_dilation}
    window = as_window(form, kernel.shape[:rank], "conv", padding=padding, **steps)
    presence = Presence.of(image, window, padding)
    added = {}
    if bias is not None:
        added["bias"] = _as_bias(bias, kernel.shape)
    if residual is not None:
        presence, added["residual"] = _as_residual(residual, presence, outputs)
    post_ops, parts = PostOps.of(activation=as_activation(activation, "conv"), **added)
    is_integer = image.data.dtype in BYTE_DTYPES and kernel.dtype in BYTE_DTYPES
    if is_integer:
        dtype = _integer_result(preferred_element_type, post_ops)
    else:
        dtype = _floating_result(preferred_element_type, image.data, kernel, *parts)

    dense = form.is_row_major and reads_dense(window, inputs, groups)
    data = for_kernel(x, image, form.layout if dense else LAYOUTS[rank])
    data = lax.expand_dims(data, [form.ndim - 1 - rank]) if dense else data
    # By lowering, the context of the default precision may have ended.
    precision = as_precision(precision, "conv") or jax.default_matmul_precision.value
    op = Conv(window, inputs, outputs, groups, dense, precision)
    if is_integer:
        sums = IntegerConv(op, data.dtype, kernel.dtype)
        [y] = presence.run(sums, data, kernel, *parts, post_ops=post_ops, dtype=dtype)
    else:
        operands = (operand.astype(dtype) for operand in (data, kernel, *parts))
        [y] = presence.run(op, *operands, post_ops=post_ops)
    return presence.result(y, outputs)


def _floating_result(preferred: Any, x: jax.Array, kernel: jax.Array, *parts: jax.Array) -> Any:
    if preferred is None:
        return floating_dtype("conv", x, kernel, *parts)
    dtype, least = as_dtype(preferred, _PREFERRED), floating_dtype("conv", x, kernel)
    if not jnp.issubdtype(dtype, jnp.floating) or (
        dtype != least and dtype.itemsize <= least.itemsize
    ):
        raise TypeError(f"{_PREFERRED} must be a floating type that holds {least}, got {dtype}")
    floating_dtype("conv", jnp.float32, *parts)
    return dtype


def _integer_result(preferred: Any, post_ops: PostOps) -> Any:
    dtype = None if preferred is None else as_dtype(preferred, _PREFERRED)
    if dtype is None or dtype not in (jnp.int32, *KERNEL_DTYPES):
        raise TypeError(
            f"{_PREFERRED} must be int32, float32, bfloat16 or float16 for 8-bit integers, whose "
            f"own type would not hold the sums; got {dtype}"
        )
    if dtype == jnp.int32 and post_ops:
        raise TypeError(
            "conv: sums in int32 take no bias, residual or activation. Apply those to the result, "
            "or make preferred_element_type a floating type."
        )
    return dtype


def as_precision(precision: Any, operation: str) -> tuple[lax.Precision, ...] | None:
    if precision is None:
        return None
    try:
        first, second = precision if isinstance(precision, list | tuple) else [precision] * 2
        return tuple(
            lax.Precision(p.strip().lower() if isinstance(p, str) else p) for p in (first, second)
        )
    except (TypeError, ValueError):
        raise TypeError(
            f"{operation}: precision must be None, 'default', 'high', 'highest', a lax.Precision "
            f"or a pair of those, got {precision!r}"
        ) from None


def _as_weights(weights: Any) -> jax.Array:
    unpack_static(weights, "conv")
    return to_dense(weights)


def _as_bias(bias: Any, kernel_shape: Shape) -> jax.Array:
    bias = _as_weights(bias)
    if bias.shape != kernel_shape[-1:]:
        raise ShapeError(
            f"conv: the kernel {kernel_shape} needs a bias of shape {kernel_shape[-1:]}, "
            f"got {bias.shape}"
        )
    return bias


def _as_residual(residual: Any, presence: Presence, outputs: int) -> tuple[Presence, jax.Array]:
    """The presence then depends on the check that their sizes agree."""
    tensor = unpack(residual, "conv: residual")
    result = image_form(presence.result_size, outputs, presence.batch)
    if tensor.form.extents != result.extents or not set(tensor.form.bounded) <= set(result.bounded):
        raise ShapeError(
            f"conv: the residual must have the result's shape {result.shape}, got "
            f"{tensor.form.shape}. Give a value for each channel as the bias, or broadcast with + "
            "and then apply the activation with .map(fn)."
        )
    if result.bounded:
        sizes = common_sizes([Tensor(tensor.data, result, presence.sizes), tensor], result)
        presence = dataclasses.replace(presence, sizes=sizes)
        if tensor.form.bounded != result.bounded:
            stored = in_layout(tensor, result.layout).data
            return presence, clear_padding(stored, result, sizes)
    return presence, for_kernel(residual, tensor, result.layout)


def _check_channels(form: Form, shape: Shape, groups: int) -> None:
    *window, inputs, outputs = shape
    rank, first = len(window), form.shape[-1 - len(window)]
    if inputs * groups != form.shape[-1]:
        spatial = "DHW"[-rank:]
        hints = [f" {transposing_hint(form, -1 - rank)}"] * (inputs * groups == first)
        if shape[1] * groups in (form.shape[-1], first):
            hints.append(
                f" If the kernel is OI{spatial}, transpose it by {(*range(2, rank + 2), 1, 0)}."
            )
        raise ShapeError(
            f"conv: the {spatial}IO kernel {shape} with groups={groups} takes {inputs * groups} "
            f"channels, but the input {form.shape}, read as {image_axes(rank)}, has "
            f"{form.shape[-1]}.{''.join(hints)}"
        )
    if outputs % groups:
        raise ShapeError(
            f"conv: groups={groups} does not divide the {outputs} outputs of the kernel {shape}"
        )
