"""A reorder that changes the dtype on the way."""

from __future__ import annotations

import dataclasses
import math
import warnings
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_blocked._layout.form import Form
from jax_blocked._layout.limits import MAX_OWNED_AXES
from jax_blocked._moves.movement import SameRank, define_move
from jax_blocked._xla.bits import keeping_bits
from jax_blocked._xla.blocking import block, unblock, zero_padding
from jax_blocked._xla.custom_call import custom_call, descriptor
from jax_blocked._xla.primitive import Arrays, Site

CONVERT_TARGET = "jax_blocked_convert_v1"

_KERNEL_DTYPES = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "int8", "uint8")))


def as_dtype(dtype: Any, operation: str) -> np.dtype:
    """The type that `astype(dtype)` gives."""
    try:
        found = None if dtype is None else jnp.dtype(dtype)
    except (TypeError, ValueError):
        found = None
    if found is None or not _is_numeric(found):
        raise TypeError(f"{operation}: dtype must be a numeric type that JAX knows, got {dtype!r}")
    canonical = jax.dtypes.canonicalize_dtype(found)
    if canonical != found and not any(dtype is kind for kind in (int, float, complex)):
        warnings.warn(f"{operation}: {found} needs jax_enable_x64; using {canonical}", stacklevel=3)
    return canonical


def require_convertible(dtype: Any, operation: str) -> None:
    if not _is_numeric(dtype):
        raise TypeError(f"{operation}: cannot convert an array of {dtype}")


def _is_numeric(dtype: Any) -> bool:
    return (dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.number)) and dtype.isnative


@dataclasses.dataclass(frozen=True)
class Convert(SameRank):
    """`astype`, which is linear. Bounded forms share one sizes operand.

    A subclass may compute with *tables*: operands after the data, of one shape, that have the
    logical array's rank and broadcast against it.
    """

    primitive = define_move("blocked_convert")
    keeps_weak_type = False
    mode: ClassVar[int] = 0  # Exported programs store these numbers.
    table_count: ClassVar[int] = 0

    source: Form
    target: Form
    source_dtype: np.dtype
    target_dtype: np.dtype

    def result_dtype(self, dtype: Any) -> Any:
        return self.target_dtype

    def transposed(self) -> Convert:
        return type(self)(self.target, self.source, self.target_dtype, self.source_dtype)

    def converted(self, x: jax.Array, *tables: jax.Array) -> jax.Array:
        """The meaning, on row-major arrays."""
        if jnp.iscomplexobj(x) and self.target_dtype.kind not in "bc":
            x = x.real  # As astype does, but a gradient gives no cause for its warning.
        return x.astype(self.target_dtype)

    def lower(self, site: Site, xs: Arrays, rest: Arrays) -> Arrays:
        [x], tables, sizes = xs, rest[: self.table_count], rest[self.table_count :]
        if site.native and self._has_kernels() and self._partitions_cheaply(site, tables):
            return self._native(site, x, tables, sizes)

        def stored(ys: Arrays) -> Arrays:
            y = block(ys[0], self.target)
            return [zero_padding(y, self.target, *sizes) if sizes else y]

        [dense] = keeping_bits(lambda xs: [unblock(xs[0], self.source)], xs, site.on_cpu)
        return keeping_bits(stored, [self.converted(dense, *tables)], site.on_cpu)

    def _has_kernels(self) -> bool:
        dtypes = (self.source_dtype, self.target_dtype)
        return all(dtype in _KERNEL_DTYPES for dtype in dtypes) and self.has_descriptors

    def _partitions_cheaply(self, site: Site, tables: Arrays) -> bool:
        """XLA partitions a call along axes that all buffers have, and only if others follow.

        So each example needs its own copy of the tables, which has to be small beside it.
        """
        if site.devices == 1:
            return True
        form = self.source
        entries = math.prod(tables[0].shape[tables[0].ndim - form.ndim :]) if tables else 0
        numeric = isinstance(form.count, int) and isinstance(entries, int)
        return form.ndim > 0 and (not numeric or 4 * entries <= form.count)

    def _native(self, site: Site, x: jax.Array, tables: Arrays, sizes: Arrays) -> Arrays:
        batch, source, target = self.batch_shape(x), self.source, self.target
        partitioned = len(batch)
        if tables:
            shape = tables[0].shape
            first = next((axis for axis in range(len(batch)) if shape[axis] != 1), len(batch))
            can_grow = not sizes and len(shape) - first <= MAX_OWNED_AXES
            if site.devices > 1 or (first < len(batch) and not can_grow):
                tables = [jnp.broadcast_to(t, batch + shape[len(batch) :]) for t in tables]
            else:
                # The batch shares the tables; the axes along which they vary join the descriptors.
                source, target = (Form(f.layout, batch[first:] + f.shape) for f in (source, target))
                tables, partitioned = [t.reshape(shape[first:]) for t in tables], 0
        return custom_call(
            CONVERT_TARGET,
            [x, *tables, *sizes],
            self.results(x),
            batch_ndim=partitioned,
            source=descriptor(source),
            target=descriptor(target),
            mode=self.mode,
        )
