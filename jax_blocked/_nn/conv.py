"""Convolution as users call it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jax_blocked._array.array import BlockedArray
from jax_blocked._array.tensor import Tensor, unpack, unpack_static
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.shapes import Shape
from jax_blocked._moves.agreement import common_sizes
from jax_blocked._moves.padding import clear_padding
from jax_blocked._moves.reorder import to_dense
from jax_blocked._nn.convolutions import Conv, reads_dense
from jax_blocked._nn.image import (
    LAYOUTS,
    as_image,
    floating_dtype,
    image_axes,
    image_form,
    in_layout,
    transposing_hint,
)
from jax_blocked._nn.post_ops import PostOps, as_activation
from jax_blocked._nn.presence import Presence, for_kernel
from jax_blocked._nn.window import as_count, as_window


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

    Returns:
        A `BlockedArray` of shape `(..., *spatial', outputs)`, with its channels in blocks of 16.
        With two spatial axes, that is `LAYOUT`. With run-time sizes, each example's result is that
        of the cropped example.

    Raises:
        ShapeError: If the shapes do not fit, an option is out of range, or anything but a spatial
            axis has a run-time size.
        LayoutError: If `x` is blocked on a spatial axis.
        TypeError: If the arrays are not floating-point, or the activation or precision is unknown.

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
    dtype = floating_dtype("conv", image.data, kernel, *added.values())

    dense = form.is_row_major and reads_dense(window, inputs, groups)
    data = for_kernel(x, image, form.layout if dense else LAYOUTS[rank])
    data = lax.expand_dims(data, [form.ndim - 1 - rank]) if dense else data
    # By lowering, the context of the default precision may have ended.
    precision = as_precision(precision, "conv") or jax.default_matmul_precision.value
    post_ops, parts = PostOps.of(activation=as_activation(activation, "conv"), **added)
    op = Conv(window, inputs, outputs, groups, dense, precision)
    operands = (operand.astype(dtype) for operand in (data, kernel, *parts))
    [y] = presence.run(op, *operands, post_ops=post_ops)
    return presence.result(y, outputs)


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
