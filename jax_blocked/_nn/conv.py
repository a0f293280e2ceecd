"""2-D convolution and its gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._array.array import BlockedArray
from jax_blocked._array.tensor import pack, unpack_static
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._moves.reorder import to_dense
from jax_blocked._nn import portable_conv
from jax_blocked._nn.epilogue import ACTIVATIONS, activate, as_activation
from jax_blocked._nn.image import (
    LANES,
    along_channels,
    as_image,
    floating_dtype,
    image_form,
    image_slot,
    stored,
    transposing_hint,
)
from jax_blocked._nn.normalize import Moments, Normalize, NormalizeGradient
from jax_blocked._nn.operation import Apply, Operation, Slot, reference_pullback
from jax_blocked._nn.window import Window, as_count, as_window
from jax_blocked._xla.blocking import block, unblock, zero_padding
from jax_blocked._xla.primitive import Arrays


def conv(
    x: Any,
    kernel: Any,
    bias: Any = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[Any] = "SAME",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: str | None = None,
) -> BlockedArray:
    """The 2-D convolution `activation(x * kernel + bias)`.

    Args:
        x: Of shape `(..., H, W, C)`, blocked or dense.
        kernel: Of shape `(height, width, C // groups, outputs)`.
        bias: Of shape `(outputs,)`.
        strides: An int, or one for each spatial axis.
        padding: `"SAME"`, `"VALID"`, an int, or a `(low, high)` pair for each spatial axis.
        dilation: The kernel's, as an int or one for each spatial axis.
        groups: How many groups of channels are convolved apart.
        activation: `None`, `"relu"` or `"relu6"`.

    Returns:
        A `BlockedArray` of shape `(..., H', W', outputs)` in `LAYOUT`.

    Raises:
        ShapeError: If the shapes do not fit, an option is out of range, or `x` is bounded.
        LayoutError: If `x` is blocked on `H` or `W`.
        TypeError: If the arrays are not floating-point, or the activation is unknown.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.nn.conv(jnp.ones((2, 8, 8, 3)), jnp.ones((3, 3, 3, 24)), strides=2)
        BlockedArray(float32[2,4,4,24], aDbc16d: axis 3 in blocks of 16)
    """
    groups, kernel = as_count(groups, "conv: groups"), _as_weights(kernel)
    image = as_image(x, "conv", kernel.shape[2] * groups if kernel.ndim == 4 else None)
    form = image.form
    _check_kernel(form, kernel.shape, groups)
    inputs, outputs = form.shape[-1], kernel.shape[-1]
    weights = [kernel] if bias is None else [kernel, _as_weights(bias)]
    if bias is not None and weights[1].shape != (outputs,):
        raise ShapeError(
            f"conv: the kernel {kernel.shape} needs a bias of shape ({outputs},), "
            f"got {weights[1].shape}"
        )
    dtype = floating_dtype("conv", image.data, *weights)
    bias = jnp.zeros(outputs, dtype) if bias is None else weights[1].astype(dtype)
    window = as_window(form, (kernel.shape[0], kernel.shape[1]), strides, dilation, padding, "conv")

    # Blocking an image's three channels would make it five times as large.
    dense = form.is_row_major and groups == 1 and isinstance(inputs, int) and inputs < LANES
    data = image.data[..., None, :, :, :] if dense else stored(image)
    activation = as_activation(activation, "conv")
    precision = jax.default_matmul_precision.value  # By lowering, its context may have ended.
    op = Conv(window, inputs, outputs, groups, activation, dense, precision)
    [y] = op(data.astype(dtype), kernel.astype(dtype), bias)
    return pack(y, image_form(window.result_size, outputs, form.shape[:-3]))


def _as_weights(weights: Any) -> jax.Array:
    unpack_static(weights, "conv")
    return to_dense(weights)


def _check_kernel(form: Form, shape: tuple[Any, ...], groups: int) -> None:
    if len(shape) != 4 or 0 in shape:
        raise ShapeError(
            f"conv: expected a kernel of shape (height, width, inputs, outputs), got {shape}"
        )
    if shape[2] * groups != form.shape[-1]:
        hints = [f" {transposing_hint(form)}"] * (shape[2] * groups == form.shape[-3])
        if shape[1] * groups in (form.shape[-1], form.shape[-3]):
            hints.append(" If the kernel is OIHW, transpose it by (2, 3, 1, 0).")
        raise ShapeError(
            f"conv: the HWIO kernel {shape} with groups={groups} takes {shape[2] * groups} "
            f"channels, but the input {form.shape}, read as (..., H, W, C), has {form.shape[-1]}."
            + "".join(hints)
        )
    if shape[3] % groups:
        raise ShapeError(
            f"conv: groups={groups} does not divide the {shape[3]} outputs of the kernel {shape}"
        )


@dataclasses.dataclass(frozen=True)
class Conv(Operation):
    """From `x`, `kernel` and `bias` to `y`. A dense `x` is stored as one block of its channels."""

    target = "jax_blocked_conv_v1"

    window: Window
    inputs: Any
    outputs: Any
    groups: Any
    activation: str | None = None
    dense_input: bool = False
    precision: str | None = None

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.inputs == self.outputs != 1

    @property
    def source(self) -> Form:
        return image_form(self.window.size, self.inputs)

    @property
    def result(self) -> Form:
        return image_form(self.window.result_size, self.outputs)

    @property
    def operands(self) -> tuple[Slot, ...]:
        x = Slot((1, *self.source.shape), True) if self.dense_input else image_slot(self.source)
        kernel = Slot((*self.window.shape, self.inputs // self.groups, self.outputs))
        return x, kernel, Slot((self.outputs,))

    @property
    def results(self) -> tuple[Slot, ...]:
        return (image_slot(self.result),)

    @property
    def shape_attributes(self) -> dict[str, Any]:
        return {"window": self.window.encoded, "channels": (self.inputs, self.outputs, self.groups)}

    @property
    def attributes(self) -> dict[str, Any]:
        return {**self.shape_attributes, "activation": ACTIVATIONS.index(self.activation)}

    @property
    def keeps_results(self) -> bool:
        return self.activation is not None

    def dense(self, x: jax.Array) -> jax.Array:
        return x[:, 0] if self.dense_input else unblock(x, self.source)

    def reference(self, *operands: Any) -> Arrays:
        x, kernel, bias = operands
        if 0 in self.window.result_size:
            return [jnp.zeros((x.shape[0], *self.result.stored_shape), x.dtype)]
        if self.is_depthwise:
            y = portable_conv.depthwise(zero_padding(x, self.source), kernel, self.window)
        else:
            options = self.window, self.groups, self.precision
            y = block(portable_conv.convolve(self.dense(x), kernel, *options), self.result)
        return [activate(y + along_channels(bias)[None], self.activation)]

    def pullback(
        self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...]
    ) -> Sequence[Any]:
        (x, kernel, bias), [dy] = saved[:3], cotangents
        dx = dkernel = dbias = None
        zeros = jnp.zeros_like(bias)
        if self.activation is not None:
            # An activation's result lies strictly within its range just where its argument did.
            mask = NormalizeGradient(Normalize(self.result, self.activation))
            dy, _, dbias = apply(mask, saved[3], dy, zeros, jnp.ones_like(bias), *[zeros] * 3)
        elif wanted[2]:
            dbias, _ = apply(Moments(self.result), dy, zeros)
        linear = dataclasses.replace(self, activation=None)
        if wanted[0]:
            [dx] = apply(InputGradient(dataclasses.replace(linear, dense_input=False)), dy, kernel)
            dx = dx[..., : self.inputs] if self.dense_input else dx
        if wanted[1]:
            [dkernel] = apply(KernelGradient(linear), x, dy)
        return dx, dkernel, dbias


@dataclasses.dataclass(frozen=True)
class InputGradient(Operation):
    """From `dy` and `kernel` to `dx`."""

    target = "jax_blocked_conv_input_grad_v1"

    of: Conv

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.of.results[0], self.of.operands[1]

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.of.operands[:1]

    @property
    def attributes(self) -> dict[str, Any]:
        return self.of.shape_attributes

    def reference(self, *operands: Any) -> Arrays:
        dy, kernel = operands
        conv, window = self.of, self.of.window
        # lax multiplies the zeros around and within dy, except in this case.
        is_adjoint = conv.groups == 1 and window.dilation == (1, 1) and window.strides != (1, 1)
        needs_zeros = conv.is_depthwise or portable_conv.may_skip_zeros(window, kernel)
        if needs_zeros and not is_adjoint and 0 not in dy.shape + window.size:
            spread, kernel, window = portable_conv.as_forward(dy, kernel, window, conv.groups)
            back = dataclasses.replace(
                conv, window=window, inputs=conv.outputs, outputs=conv.inputs
            )
            return back.reference(spread, kernel, jnp.zeros(conv.inputs, dy.dtype))
        x = jnp.zeros((dy.shape[0], *self.results[0].shape), dy.dtype)
        bias = jnp.zeros(conv.outputs, dy.dtype)
        return reference_pullback(conv, [x, kernel, bias], [dy], (True, False, False))


@dataclasses.dataclass(frozen=True)
class KernelGradient(Operation):
    """From `x` and `dy` to `dkernel`."""

    target = "jax_blocked_conv_kernel_grad_v1"

    of: Conv

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.of.operands[0], self.of.results[0]

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.of.operands[1:2]

    @property
    def attributes(self) -> dict[str, Any]:
        return self.of.shape_attributes

    def reference(self, *operands: Any) -> Arrays:
        conv = self.of

        def whole(x: jax.Array, dy: jax.Array) -> jax.Array:
            kernel, bias = (jnp.zeros(slot.shape, x.dtype) for slot in conv.operands[1:])
            return reference_pullback(conv, [x, kernel, bias], [dy], (False, True, False))[0]

        def by_group(x: jax.Array, dy: jax.Array) -> jax.Array:
            images = conv.dense(x), unblock(dy, conv.result)
            return portable_conv.kernel_gradient_by_group(
                *images, conv.window, conv.groups, conv.precision
            )

        if conv.groups == 1 or conv.is_depthwise or any(0 in x.shape for x in operands):
            return [whole(*operands)]
        return [lax.platform_dependent(*operands, cpu=by_group, default=whole)]
