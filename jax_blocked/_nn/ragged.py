"""Stages on images of which each example has only its first positions along each axis.

Absent pixels are not read. In results they may hold anything, since the kernels skip them.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._nn.image import Slot, along_channels
from jax_blocked._nn.norms import Moments
from jax_blocked._nn.operation import Kind, Operation
from jax_blocked._nn.portable_pool import lowest
from jax_blocked._nn.window import Window
from jax_blocked._xla.blocking import has_bad_size, nan_where
from jax_blocked._xla.failure import must_not_fail
from jax_blocked._xla.primitive import Arrays

# What the table of sizes says of each spatial axis. Without a window, only `OUT` counts.
IN, OUT, LOW = range(3)


def skipping_bad(table: jax.Array) -> jax.Array:
    """Where a kernel must not fail, it skips an example with a bad size."""
    if not must_not_fail():
        return table
    return jnp.where(has_bad_size(table[..., IN], table.ndim), 0, table)


@dataclasses.dataclass(frozen=True)
class Ragged:
    shifts: tuple[bool, ...]  # For each spatial axis, whether examples differ in their padding.
    writes_all: bool = False  # Whether results have zeros there, which only the reference writes.

    @property
    def slot(self) -> Slot:
        return Slot((len(self.shifts), 3), True, held=jnp.dtype("int32"))

    def without_padding(self, part: Any) -> Any:
        """An operation whose window reads just what an input has, padding included."""
        if isinstance(part, Window):
            spans = zip(part.result_size, part.strides, part.reach)
            padded = [((count - 1) * stride + reach, (0, 0)) for count, stride, reach in spans]
            both = zip(self.shifts, padded, zip(part.size, part.padding))
            size, padding = zip(*(new if flag else old for flag, new, old in both))
            return dataclasses.replace(part, size=size, padding=padding)
        fields = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
        inner = {name: x for name, x in fields.items() if isinstance(x, Window | Operation)}
        return dataclasses.replace(
            part, **{name: self.without_padding(x) for name, x in inner.items()}
        )

    def reference(self, whole: Any, results: tuple[Slot, ...], *operands: Any) -> Arrays:
        """`whole` is the stage at its full extents, without padding along the axes that shift."""
        *arrays, table = operands
        x, op = arrays[0], whole.op
        filler: Any = lowest(x.dtype) if op.kind in (Kind.max_pool, Kind.max_pool_gradient) else 0
        if isinstance(op, Moments):
            filler = along_channels(arrays[1], op.form)
        first = nan_where(has_bad_size(table[..., IN], x.ndim), jnp.asarray(filler, x.dtype))
        taken = (
            self._cropped(x, slot, table, filler, 1) if slot.by_example else x
            for x, slot, filler in zip(arrays, whole.operands, [first, *[0] * len(arrays)])
        )
        return [
            self._cropped(y, slot, table, 0, -1) if slot.by_example else y
            for y, slot in zip(whole.reference(*taken), results)
        ]

    def _cropped(self, x: jax.Array, slot: Slot, sizes: jax.Array, filler: Any, sign: int) -> Any:
        """In `slot`'s shape. A shifting axis gains each example's padding, or with -1 loses it."""
        for spatial, shifts in enumerate(self.shifts):
            axis, columns = spatial + 2, (IN if slot.before_window else OUT, LOW)
            size, low = (lax.expand_dims(sizes[:, spatial, c], range(1, x.ndim)) for c in columns)
            shape = [slot.shape[a - 1] if a == axis else 1 for a in range(x.ndim)]
            position = lax.broadcasted_iota(jnp.int32, shape, axis)
            present = position < size
            if shifts and slot.before_window:
                source = position - sign * low
                present = (
                    (source >= 0) & (source < size)
                    if sign > 0
                    else present & (source < x.shape[axis])
                )
                x = jnp.take_along_axis(x, source, axis, mode="clip")
            x = jnp.where(present, x, jnp.asarray(filler, x.dtype))
        return x
