"""Convolution of 8-bit integers, with exact sums, on stored arrays."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR, Layout
from jax_blocked._nn import portable_conv
from jax_blocked._nn.convolutions import Conv
from jax_blocked._nn.image import LANES, Slot
from jax_blocked._nn.operation import Kind, Operation
from jax_blocked._xla.blocking import block, unblock
from jax_blocked._xla.primitive import Arrays

MOST_SMALL = 127
_TERM = 4  # The weights that one lane multiplies at once.
_MOST_CELLS = 1 << 18  # The taps times the blocks of inputs.


class ZeroPoint(enum.IntEnum):
    NONE, SHARED, BY_EXAMPLE = range(3)


@dataclasses.dataclass(frozen=True)
class IntegerConv(Operation):
    """From `x`, `kernel` and perhaps a zero point to the int32 sums of `of` on their difference."""

    of: Conv
    dtype: np.dtype
    kernel_dtype: np.dtype
    zero_point: ZeroPoint = ZeroPoint.NONE
    packed: bool = False
    small_inputs: bool = False  # They are known to be from 0 to `MOST_SMALL`.

    @property
    def kind(self) -> Kind | None:  # type: ignore[override]
        cells = math.prod(self.of.window.shape) * -(-self.of.inputs // LANES)
        return Kind.conv if isinstance(cells, int) and cells <= _MOST_CELLS else None

    @property
    def _is_stencil(self) -> bool:
        return self.of.is_depthwise and set(self.of.window.input_dilation) == {1}

    @cached_property
    def _shifts(self) -> np.ndarray:
        """For each output, where its inputs start among those that its block of outputs reads."""
        conv = self.of
        firsts = np.arange(conv.outputs) // (conv.outputs // conv.groups) * conv.kernel.shape[-2]
        return firsts - firsts[::LANES].repeat(LANES)[: conv.outputs] // _TERM * _TERM

    @cached_property
    def kernel(self) -> Form:
        *window, inputs, outputs = self.of.kernel.shape
        if not self.packed:
            return Form(ROW_MAJOR, (*window, inputs, outputs))
        if self._is_stencil:
            return Form(Layout(f"OI{LANES}o{_TERM}i", "io"), (math.prod(window), outputs))
        taps, rows = "dhw"[-len(window) :], inputs + int(self._shifts.max())
        return Form(Layout(f"O{taps}I{LANES}o{_TERM}i", f"{taps}io"), (*window, rows, outputs))

    def arranged(self, kernel: Any) -> Any:
        """In the shape that is packed. An output has zeros for the inputs of other groups."""
        if self._is_stencil or not self._shifts.any():
            batch = kernel.shape[: -len(self.of.kernel.shape)]
            return kernel.reshape(*batch, *self.kernel.shape)
        return _shifted(kernel, np.arange(self.kernel.shape[-2])[:, None] - self._shifts)

    def _unpacked(self, kernel: Any) -> Any:
        kernel, shape = unblock(kernel, self.kernel), self.of.kernel.shape
        if kernel.size == math.prod(shape):
            return kernel.reshape(shape)
        return _shifted(kernel, np.arange(shape[-2])[:, None] + self._shifts)

    @cached_property
    def operands(self) -> tuple[Slot, ...]:
        x, kernel = self.of.operands[0], Slot(self.kernel.stored_shape, held=self.kernel_dtype)
        zero_point = Slot((), self.zero_point == ZeroPoint.BY_EXAMPLE, held=self.dtype)
        return x._replace(held=self.dtype), kernel, *[zero_point] * bool(self.zero_point)

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.of.results

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        return {
            **self.of.fields,
            "winograd": [0],
            "packed": [1],
            "zero_point": [self.zero_point],
            "small_inputs": [self.small_inputs],
        }

    def reference(self, *operands: Any) -> Arrays:
        conv, (x, kernel, *zero_point) = self.of, operands
        if 0 in conv.window.result_size:
            return [jnp.zeros((x.shape[0], *conv.result.stored_shape), jnp.int32)]
        # XLA miscompiles a `pad` that it merges into a convolution with wider sums.
        x, kernel = lax.optimization_barrier(conv.dense(x)), self._unpacked(kernel)
        if zero_point or x.dtype != kernel.dtype:
            x, kernel = x.astype(jnp.int32), kernel.astype(jnp.int32)
        for value in zero_point:
            x -= lax.expand_dims(value, range(value.ndim, x.ndim)).astype(x.dtype)
        sums = portable_conv.convolve(
            x, kernel, conv.window, conv.groups, None, needs_zeros=False, dtype=jnp.int32
        )
        return [block(sums, conv.result)]


def _shifted(kernel: Any, rows: np.ndarray) -> Any:
    """For each output, these of its rows, or zeros where it has no such row."""
    count, outputs = kernel.shape[-2:]
    is_row = (rows >= 0) & (rows < count)
    return kernel[..., rows.clip(0, count - 1), np.arange(outputs)] * is_row.astype(kernel.dtype)
