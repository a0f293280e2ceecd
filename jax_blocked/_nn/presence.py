"""Which pixels of a layer's input and result are present."""

from __future__ import annotations

import dataclasses
import math
import weakref
from typing import Any

import jax
import jax.numpy as jnp

from jax_blocked._array.array import BlockedArray
from jax_blocked._array.tensor import Tensor, pack
from jax_blocked._layout.layout import Layout
from jax_blocked._layout.shapes import Bounded, Shape
from jax_blocked._moves.padding import clear_cotangent, clear_padding, is_debugging
from jax_blocked._moves.sizes import size_along, stack_sizes
from jax_blocked._nn.image import image_form, in_layout
from jax_blocked._nn.operation import Operation
from jax_blocked._nn.post_ops import NO_POST_OPS, PostOps
from jax_blocked._nn.primitive import run
from jax_blocked._nn.ragged import OUT, Ragged
from jax_blocked._nn.stages import Stage
from jax_blocked._nn.window import Window
from jax_blocked._xla.blocking import BAD_SIZE
from jax_blocked._xla.primitive import Arrays

# What a kernel wrote for each traced result, by the array's id. The next kernel reads that, so XLA
# drops the zeros for absent pixels unless something else needs them.
_AS_WRITTEN: dict[int, jax.Array] = {}


@dataclasses.dataclass(frozen=True)
class Presence:
    batch: Shape
    result_size: Shape
    sizes: Any = None  # The result's leaf.
    table: Any = None  # As `Ragged` takes it, or None if all is present.
    shifts: tuple[bool, ...] = ()

    @staticmethod
    def of(image: Tensor, window: Window, padding: Any = None) -> Presence:
        """`padding` is what the window's was made from."""
        form, first = image.form, image.form.ndim - 1 - window.rank
        batch = form.shape[:first]
        if not form.bounded:
            return Presence(batch, window.result_size)
        like = jnp.zeros_like(size_along(image, form.bounded[0], batch))
        rows, result_size, shifts, columns, kept = [], [], [], [], True
        for axis, dim in enumerate(form.shape[first:-1]):
            most = window.result_size[axis]
            row: tuple[Any, ...] = window.size[axis], most, window.padding[axis][0]
            if isinstance(dim, Bounded):
                size = size_along(image, first + axis, batch)
                row = size, *window.cropped(axis, size, padding, jnp.maximum)
                columns.append(jnp.where(size < 0, BAD_SIZE, row[OUT]))
                kept &= window.keeps_size(axis)
                most = Bounded(window.cropped(axis, dim.min, padding, jax.core.max_dim)[0], most)
            rows.append(jnp.stack([like + n for n in row], -1))
            result_size.append(most)
            shifts.append(isinstance(row[-1], jax.Array) and 0 not in window.result_size)
        # Operands with the very same sizes need no check that they agree.
        sizes = image.sizes if kept and form.batch_ndim == first else stack_sizes(columns)
        return Presence(batch, tuple(result_size), sizes, jnp.stack(rows, -2), tuple(shifts))

    def run(
        self,
        op: Operation,
        *operands: jax.Array,
        post_ops: PostOps = NO_POST_OPS,
        dtype: Any = None,
    ) -> Arrays:
        if self.table is None:
            return run((Stage(op, post_ops, dtype=dtype),), *operands)
        stage = Stage(op, post_ops, Ragged(self.shifts, is_debugging()), dtype=dtype)
        return run((stage,), *operands, self.table)

    def share(self, dtype: Any) -> jax.Array:
        """Of the result's pixels."""
        room = math.prod(image_form(self.result_size, 1).extents)
        return self.table[..., OUT].astype(dtype).prod(-1).mean() / jnp.asarray(room, dtype)

    def result(self, y: jax.Array, channels: Any, layout: Layout | None = None) -> BlockedArray:
        """What a kernel has written, with zeros for what it skipped."""
        tensor = Tensor(y, image_form(self.result_size, channels, self.batch), self.sizes)
        if self.table is None or layout not in (None, tensor.form.layout):
            return pack(*in_layout(tensor, layout or tensor.form.layout))
        result = pack(clear_padding(*tensor), *tensor[1:])
        if isinstance(y, jax.core.Tracer):
            _AS_WRITTEN[id(result)] = y
            weakref.finalize(result, _AS_WRITTEN.pop, id(result))
        return result


def for_kernel(x: Any, tensor: Tensor, layout: Layout) -> jax.Array:
    """The data of `x`, which is `tensor`. What a kernel skips of its gradient reaches nothing."""
    if not tensor.form.bounded or tensor.form.layout != layout:
        return in_layout(tensor, layout).data
    return _AS_WRITTEN[id(x)] if id(x) in _AS_WRITTEN else clear_cotangent(*tensor)
