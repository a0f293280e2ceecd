"""Convolution and its gradients, on stored arrays."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR, Layout
from jax_blocked._layout.shapes import Shape
from jax_blocked._nn import portable_conv
from jax_blocked._nn.image import LANES, Held, Slot, image_form, image_slot
from jax_blocked._nn.operation import Apply, Flags, Kind, Operation
from jax_blocked._nn.window import Window
from jax_blocked._xla.blocking import block, unblock, zero_padding
from jax_blocked._xla.primitive import Arrays

# These allow Winograd's algorithm. The names are those of `jax.default_matmul_precision`.
_LOOSE_NAMES = "default", "high", "bfloat16", "tensorfloat32"
_LOOSE_PRECISIONS = None, lax.Precision.DEFAULT, lax.Precision.HIGH, *_LOOSE_NAMES


def reads_dense(window: Window, inputs: Any, groups: Any) -> bool:
    """Whether a dense input should stay so. Blocking three channels would add thirteen."""
    is_narrow = groups == 1 and isinstance(inputs, int) and inputs < LANES
    return is_narrow and set(window.input_dilation) == {1}


@dataclasses.dataclass(frozen=True)
class Conv(Operation):
    """From `x` and `kernel` to `y`. A dense `x` is stored as one block of its channels."""

    kind = Kind.conv
    linear_in = 0, 1

    window: Window
    inputs: Any
    outputs: Any
    groups: Any
    dense_input: bool = False
    precision: Any = None
    packed: int = 0  # The block of outputs in the kernel's layout, if it has one.
    is_dense_layer: bool = False  # Whether the program had a `dot_general` for it.
    paired: bool = False  # Whether the packed kernel is in bf16, with two inputs together.
    stored: Any = None  # The narrower type that a dense layer's packed kernel has instead.

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.inputs == self.outputs != 1

    @cached_property
    def source(self) -> Form:
        return image_form(self.window.size, self.inputs)

    @cached_property
    def result(self) -> Form:
        return image_form(self.window.result_size, self.outputs)

    @cached_property
    def kernel(self) -> Form:
        taps = "dhw"[-self.window.rank :]
        inner = f"I{self.packed}o2i" if self.paired else f"i{self.packed}o"
        layout = Layout(f"O{taps}{inner}", f"{taps}io") if self.packed else ROW_MAJOR
        return Form(layout, (*self.window.shape, self.inputs // self.groups, self.outputs))

    @cached_property
    def operands(self) -> tuple[Slot, ...]:
        shape = self.source.shape
        dense = Slot((1, *shape), True, Form(ROW_MAJOR, shape), held=Held.NARROW)
        as_read = Held.NARROW if self.paired else Held.WIDENED
        held = self.stored or (Held.WIDE if self.packed and not self.paired else as_read)
        x = dense if self.dense_input else image_slot(self.source)
        return x._replace(before_window=True), Slot(self.kernel.stored_shape, held=held)

    @cached_property
    def results(self) -> tuple[Slot, ...]:
        return (image_slot(self.result),)

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        both = self.precision if isinstance(self.precision, tuple) else [self.precision]
        flags = {
            "packed": self.packed,
            "dense": self.dense_input,
            "widened": self.packed and self.stored,
        }
        return {
            **self.window.fields,
            "channels": [self.inputs, self.outputs, self.groups],
            "winograd": [all(precision in _LOOSE_PRECISIONS for precision in both)],
            **{name: [1] for name, flag in flags.items() if flag},
        }

    def on_zeros(self, batch: Shape, dtype: Any) -> jax.Array:
        """Ends with lax's own operation."""
        x = jnp.zeros((math.prod(batch), *self.source.shape), dtype)
        kernel = jnp.zeros(self.kernel.shape, dtype)
        if self.is_dense_layer:
            return jnp.dot(x, kernel.reshape(kernel.shape[-2:]), precision=self.precision)
        options = self.window, self.groups, self.precision
        return portable_conv.convolve(x, kernel, *options, needs_zeros=False)

    def dense(self, x: jax.Array) -> jax.Array:
        return x[:, 0] if self.dense_input else unblock(x, self.source)

    def reference(self, *operands: Any) -> Arrays:
        operands = operands[0], unblock(operands[1], self.kernel).astype(operands[0].dtype)
        if 0 in self.window.result_size:
            return [jnp.zeros((operands[0].shape[0], *self.result.stored_shape), operands[0].dtype)]
        zeros = portable_conv.multiplies_zeros(self.window, self.groups)

        def by_lax(x: jax.Array, kernel: jax.Array) -> jax.Array:
            options = self.window, self.groups, self.precision
            return block(
                portable_conv.convolve(self.dense(x), kernel, *options, needs_zeros=zeros),
                self.result,
            )

        def by_taps(x: jax.Array, kernel: jax.Array) -> jax.Array:
            return portable_conv.depthwise(
                zero_padding(x, self.source), kernel, self.window, self.result
            )

        if self.is_depthwise:
            return [lax.platform_dependent(*operands, cpu=by_taps, default=by_lax)]
        return [by_lax(*operands)]

    def pullback(self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: Flags) -> Any:
        (x, kernel), [dy] = saved, cotangents
        # Unpacking a dense layer's kernel would take longer than a few rows do.
        is_read = (
            self.is_dense_layer and not self.stored and kernel.dtype == dy.dtype == jnp.float32
        )
        conv, kernel = (self, kernel) if is_read else (self.unpacked, unblock(kernel, self.kernel))
        return (
            apply(InputGradient(conv), dy, kernel)[0] if wanted[0] else None,
            self.kernel_gradient(apply, x, dy) if wanted[1] else None,
        )

    @property
    def unpacked(self) -> Conv:
        return dataclasses.replace(self, packed=0, paired=False, stored=None)

    def kernel_gradient(self, apply: Apply, x: jax.Array, dy: jax.Array) -> jax.Array:
        return block(apply(KernelGradient(self.unpacked), x, dy)[0], self.kernel)


@dataclasses.dataclass(frozen=True)
class InputGradient(Operation):
    """From `dy` and `kernel` to `dx`: the adjoint convolution, on the kernel as it lies."""

    kind = Kind.conv_input_gradient
    linear_in = 0, 1

    of: Conv
    packed: int = 0  # Only in a lowering, and only in pairs.

    @property
    def paired(self) -> bool:
        return bool(self.packed)

    @cached_property
    def kernel(self) -> Form:
        if not self.packed:
            return self.of.kernel
        taps = "dhw"[-self.of.window.rank :]
        return Form(Layout(f"I{taps}O{self.packed}i2o", f"{taps}io"), self.of.kernel.shape)

    @property
    def operands(self) -> tuple[Slot, ...]:
        packed = Slot(self.kernel.stored_shape, held=Held.NARROW)
        return self.of.results[0], packed if self.packed else self.of.operands[1]

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.of.operands[:1]

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        return {**self.of.fields, "packed": [1]} if self.packed else self.of.fields

    def reference(self, *operands: Any) -> Arrays:
        dy, kernel, conv = operands[0], unblock(operands[1], self.of.kernel), self.of
        if 0 in dy.shape + conv.window.size:
            return [jnp.zeros((dy.shape[0], *self.results[0].shape), dy.dtype)]
        adjoint = Conv(
            conv.window.adjoint, conv.outputs, conv.inputs, conv.groups, False, conv.precision
        )
        [dx] = adjoint.reference(dy, portable_conv.adjoint_kernel(kernel, conv.groups))
        return [dx[..., : conv.inputs] if conv.dense_input else dx]

    def pullback(self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: Flags) -> Any:
        (dy, kernel), [x] = saved, cotangents
        return (
            apply(self.of, x, kernel)[0] if wanted[0] else None,
            self.of.kernel_gradient(apply, x, dy) if wanted[1] else None,
        )


@dataclasses.dataclass(frozen=True)
class KernelGradient(Operation):
    """From `x` and `dy` to `dkernel`."""

    kind = Kind.conv_kernel_gradient
    linear_in = 0, 1

    of: Conv

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.of.operands[0], self.of.results[0]

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.of.operands[1:]

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        return self.of.fields

    def reference(self, *operands: Any) -> Arrays:
        conv, window = self.of, self.of.window
        if any(0 in image.shape for image in operands):
            return [jnp.zeros(self.results[0].shape, operands[0].dtype)]

        def by_lax(
            x: jax.Array, dy: jax.Array, gradient: Any = portable_conv.kernel_gradient
        ) -> jax.Array:
            return gradient(
                conv.dense(x), unblock(dy, conv.result), window, conv.groups, conv.precision
            )

        def on_cpu(x: jax.Array, dy: jax.Array) -> jax.Array:
            if conv.is_depthwise:
                images = zero_padding(x, conv.source), zero_padding(dy, conv.result)
                return portable_conv.depthwise_kernel_gradient(*images, window, conv.result)
            return by_lax(x, dy, portable_conv.kernel_gradient_by_group)

        if conv.groups == 1:
            return [by_lax(*operands)]
        return [lax.platform_dependent(*operands, cpu=on_cpu, default=by_lax)]

    def pullback(self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: Flags) -> Any:
        (x, dy), [kernel] = saved, cotangents
        return (
            apply(InputGradient(self.of), dy, kernel)[0] if wanted[0] else None,
            apply(self.of, x, kernel)[0] if wanted[1] else None,
        )
