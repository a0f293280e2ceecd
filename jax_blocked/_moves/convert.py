"""A reorder that changes the dtype on the way."""

from __future__ import annotations

import dataclasses
import math
import warnings
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._layout.arguments import brief, is_long
from jax_blocked._layout.form import Form
from jax_blocked._layout.limits import MAX_OWNED_AXES
from jax_blocked._moves.movement import SameRank, define_move
from jax_blocked._xla.bits import keeping_bits
from jax_blocked._xla.blocking import block, unblock, zero_padding
from jax_blocked._xla.custom_call import custom_call, descriptor
from jax_blocked._xla.primitive import Arrays, Site

CONVERT_TARGET = "jax_blocked_convert_v1"

_KERNEL_DTYPES = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "int8", "uint8")))
_ELEMENTS_PER_ENTRY = 256  # In shorter runs, the kernel is slower than XLA's loop.


def numeric_dtype(dtype: Any, operation: str) -> np.dtype:
    is_no_name = dtype is None or isinstance(dtype, list | tuple | dict) or is_long(dtype)
    try:
        found = None if is_no_name else jnp.dtype(dtype)
    except (TypeError, ValueError):
        found = None
    if found is None or not _is_numeric(found):
        raise TypeError(
            f"{operation}: dtype must be a numeric type that JAX knows, in native byte order, got "
            f"{brief(dtype)}"
        )
    return found


def as_dtype(dtype: Any, operation: str) -> np.dtype:
    """The type that `astype(dtype)` gives."""
    found = numeric_dtype(dtype, operation)
    canonical = jax.dtypes.canonicalize_dtype(found)
    if canonical != found and not any(dtype is kind for kind in (int, float, complex)):
        warnings.warn(f"{operation}: {found} needs jax_enable_x64; using {canonical}", stacklevel=4)
    return canonical


def require_convertible(dtype: Any, operation: str) -> None:
    if not _is_numeric(dtype):
        raise TypeError(f"{operation}: cannot convert an array of {dtype}")


def _is_numeric(dtype: Any) -> bool:
    return (dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.number)) and dtype.isnative


def _cut(x: jax.Array, axis: int, parts: int) -> jax.Array:
    """With two axes in place of one. If that broadcasts, both do."""
    pair = (1, 1) if x.shape[axis] == 1 else (parts, x.shape[axis] // parts)
    return x.reshape(*x.shape[:axis], *pair, *x.shape[axis + 1 :])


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

    def may_flush(self, *tables: jax.Array) -> jax.Array | None:
        """Whether XLA's zeros for subnormals could change a result; None if the data decides."""
        return None

    def lower(self, site: Site, xs: Arrays, rest: Arrays) -> Arrays:
        [x], tables, sizes = xs, rest[: self.table_count], rest[self.table_count :]
        if not (site.native and self._has_kernels()):
            return self._portable(site, x, tables, sizes)
        if site.devices == 1 or self._has_share(tables, 4):
            return self._native(site, x, tables, sizes)

        # XLA partitions a call along axes that all buffers have, and only if others follow. So each
        # example needs its own copy of the tables, and has to grow until that is small beside it.
        move, cut = (self, [x, *tables]) if sizes else self._grown(site, x, tables)

        def native() -> Arrays:
            [y] = move._native(site, cut[0], cut[1:], sizes)
            return [y.reshape(self.results(x)[0].shape)]

        # XLA's own loop can be sharded along any axis. But to choose it by tables that vary along
        # the batch would take a collective.
        risk, batch_ndim = self.may_flush(*tables), len(move.batch_shape(cut[0]))
        if risk is None or any(size != 1 for size in cut[1].shape[:batch_ndim]):
            return native()
        return lax.cond(risk, native, lambda: self._portable(site, x, tables, sizes))

    def _portable(self, site: Site, x: jax.Array, tables: Arrays, sizes: Arrays) -> Arrays:
        def stored(ys: Arrays) -> Arrays:
            y = block(ys[0], self.target)
            return [zero_padding(y, self.target, *sizes) if sizes else y]

        [dense] = keeping_bits(lambda xs: [unblock(xs[0], self.source)], [x], site.on_cpu)
        return keeping_bits(stored, [self.converted(dense, *tables)], site.on_cpu)

    def _has_kernels(self) -> bool:
        dtypes = (self.source_dtype, self.target_dtype)
        return all(dtype in _KERNEL_DTYPES for dtype in dtypes) and self.has_descriptors

    def _has_share(self, tables: Arrays, least: int) -> bool:
        """Whether an example has axes, and `least` elements for each of its entries in a table."""
        form = self.source
        if not tables or form.ndim == 0:
            return form.ndim > 0
        entries = math.prod(tables[0].shape[-form.ndim :])
        numeric = isinstance(form.count, int) and isinstance(entries, int)
        return not numeric or least * entries <= form.count

    def _grown(self, site: Site, x: jax.Array, tables: Arrays) -> tuple[Convert, Arrays]:
        """The same conversion and its operands, with the last batch axes in each example.

        Of the first axis that it takes, it leaves as many parts as the devices could share.
        """
        batch, move, cut = self.batch_shape(x), self, [x, *tables]
        for axis in range(len(batch))[::-1][: MAX_OWNED_AXES - self.source.ndim]:
            parts = math.gcd(batch[axis], site.devices) if isinstance(batch[axis], int) else 1
            cut = [_cut(array, axis, parts) for array in (x, *tables)]
            owned = cut[0].shape[axis + 1 : len(batch) + 1]
            source, target = (Form(f.layout, owned + f.shape) for f in (self.source, self.target))
            move = dataclasses.replace(self, source=source, target=target)
            if move._has_share(cut[1:], _ELEMENTS_PER_ENTRY):
                break
        return move, cut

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
