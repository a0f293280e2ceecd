"""Which elements share a scale and a zero point: all, those at an index of an axis, or a block."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._array.array import BlockedArray
from jax_blocked._array.tensor import unpack_static
from jax_blocked._layout.arguments import as_axis, as_int, long_shape
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import Layout
from jax_blocked._layout.shapes import Shape, ceil_div
from jax_blocked._layout.views import NoView, view_layout


def is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.floating)


class Grain(NamedTuple):
    form: Form
    axis: int | None
    block_size: int  # 0 without blocks, as in ONNX.
    operation: str

    @staticmethod
    def of(form: Form, axis: Any, block_size: Any, operation: str) -> Grain:
        axis = None if axis is None else as_axis(axis, form.ndim, operation)
        block_size = 0 if block_size is None else as_int(block_size, f"{operation}: block_size")
        if block_size < 0 or (block_size and axis is None):
            raise ShapeError(
                f"{operation}: block_size must be positive and come with the axis that is cut into "
                f"blocks, got block_size={block_size} and axis={axis}"
            )
        return Grain(form, axis, block_size, operation)

    @property
    def shape(self) -> Shape:
        """Of a scale that is no scalar."""
        if self.axis is None:
            return ()
        extent = self.form.extents[self.axis]
        return self._along(ceil_div(extent, self.block_size)) if self.block_size else (extent,)

    @property
    def lacking(self) -> int:
        """What would make the last of several blocks whole, if all sizes are static."""
        if self.axis is None or not self.block_size or self.form.bounded:
            return 0
        extent = self.form.extents[self.axis]
        is_cut = isinstance(extent, int) and extent > self.block_size
        return -extent % self.block_size if is_cut else 0

    def given(self, value: Any, name: str) -> Any:
        """The argument as an array. What is not JAX's stays NumPy's, where it is exact."""
        what = f"{self.operation}: {name}"
        if not self.block_size:
            self._require_fit(long_shape(value) or (), what)
        if isinstance(value, BlockedArray):
            unpack_static(value, what)
            value = value.to_dense()
        traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        try:
            array = jnp.asarray(value) if traced else np.asarray(value)
        except ValueError as error:
            raise ShapeError(f"{what} is no scalar or vector: {error}") from None
        if not is_real(array.dtype):
            found = type(value).__name__ if array.dtype.kind in "OSU" else array.dtype
            raise TypeError(f"{what} must hold integers or floats, got {found}")
        self._require_fit(array.shape, what)
        return array.reshape(()) if array.shape == (1,) else array

    def tables(
        self, values: Sequence[Any], target: Form, is_sharded: bool
    ) -> tuple[Form, Layout, list[jax.Array]]:
        """Views of the source and the target, and the values as they broadcast against those."""
        axis, form = self.axis, self.form
        if axis is None or not any(value.ndim for value in values):
            return form, target.layout, [jnp.asarray(x.reshape((1,) * form.ndim)) for x in values]
        if not self.block_size:
            shape = tuple(n if a == axis else 1 for a, n in enumerate(form.extents))
            tables = [lax.broadcast_in_dim(x, shape, (axis,) * x.ndim) for x in values]
            return form, target.layout, tables
        tables = [jnp.expand_dims(jnp.broadcast_to(x, self.shape), axis + 1) for x in values]
        extent, blocks = form.extents[axis], self.shape[axis]
        size = min(self.block_size, extent) if isinstance(extent, int) else self.block_size
        shape = self._along(blocks, size)
        # Where the blocks can be an axis of their own, nothing has to be repeated.
        if blocks * size == extent and form.count and not form.bounded and not is_sharded:
            with contextlib.suppress(NoView):
                return Form(view_layout(form, shape), shape), view_layout(target, shape), tables
        tables = [jnp.broadcast_to(x, shape).reshape(self._along(blocks * size)) for x in tables]
        return form, target.layout, [lax.slice_in_dim(x, 0, extent, axis=axis) for x in tables]

    def _along(self, *sizes: Any) -> Shape:
        assert self.axis is not None
        return (*self.form.extents[: self.axis], *sizes, *self.form.extents[self.axis + 1 :])

    def _require_fit(self, shape: Any, what: str) -> None:
        if shape in ((), (1,), self.shape):  # ONNX files spell a scalar either way.
            return
        whole = self.form.shape
        if self.axis is None:
            other = f"a vector together with the axis of {whole} that it runs along"
        elif self.block_size:
            other = (
                f"of shape {self.shape} for blocks of {self.block_size} along axis "
                f"{self.axis} of {whole}"
            )
        else:
            other = f"a vector of length {self.shape[0]} for axis {self.axis} of {whole}"
        raise ShapeError(f"{what} has shape {shape}, but must be a scalar, or {other}")
