"""Into, between and out of layouts: `reorder_p`."""

from __future__ import annotations

import dataclasses
import functools
from functools import cached_property
from typing import Any

import jax

from jax_blocked._array.array import BlockedArray, method
from jax_blocked._array.tensor import Tensor, pack, unpack
from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR, Layout, require_rank
from jax_blocked._moves.convert import Convert, as_dtype, require_convertible
from jax_blocked._moves.movement import Copy, SameRank, define_move, is_view
from jax_blocked._moves.replay import replayed
from jax_blocked._moves.sizes import rebatched
from jax_blocked._xla.blocking import block, unblock, zero_padding
from jax_blocked._xla.custom_call import custom_call, descriptor
from jax_blocked._xla.primitive import Arrays

reorder_p = define_move("blocked_reorder")


@replayed
def to_blocked(x: Any, layout: Layout | str, *, dtype: Any = None) -> BlockedArray:
    """Stores `x` in `layout`, from dense or from any other layout, in one pass.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        layout: A `Layout` or its name.
        dtype: Converts the elements on the way, as `astype` does.

    Returns:
        The same logical array, with zeros in its padding.

    Raises:
        LayoutError: If the name is unknown, or the layout owns more axes than `x` has.
        TypeError: If `x` is no array, or `dtype` is unknown.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.to_blocked(jnp.arange(1, 7), "A4a").data.tolist()
        [[1, 2, 3, 4], [5, 6, 0, 0]]
    """
    tensor, layout = unpack(x, "to_blocked"), Layout(layout)
    require_rank(layout, tensor.form.ndim, "to_blocked")
    return pack(*_converted(tensor, layout, dtype, "to_blocked"))


@replayed
def to_dense(x: Any, *, dtype: Any = None) -> jax.Array:
    """The row-major array.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        dtype: Converts the elements on the way, as `astype` does.

    Returns:
        An ordinary JAX array. With run-time sizes it has the full extent, and zeros beyond them.

    Raises:
        TypeError: If `x` is no array, or `dtype` is unknown.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.to_dense(jb.to_blocked(jnp.arange(6), "A4a")).tolist()
        [0, 1, 2, 3, 4, 5]
    """
    return _converted(unpack(x, "to_dense"), ROW_MAJOR, dtype, "to_dense").data


@method("to_dense")
def _to_dense(self: BlockedArray, *, dtype: Any = None) -> jax.Array:
    """As `jax_blocked.to_dense`.

    Args:
        dtype: Converts the elements on the way.

    Returns:
        The row-major JAX array.

    Raises:
        TypeError: If `dtype` is unknown.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.to_blocked(jnp.arange(6), "A4a").to_dense().tolist()
        [0, 1, 2, 3, 4, 5]
    """
    return to_dense(self, dtype=dtype)


def _converted(tensor: Tensor, layout: Layout, dtype: Any, operation: str) -> Tensor:
    if dtype is None:
        return reorder(tensor, layout)
    require_convertible(tensor.data.dtype, operation)
    old, new = tensor.data.dtype, as_dtype(dtype, operation)
    if old == new:  # Only a weak type has to go.
        return reorder(tensor._replace(data=tensor.data.astype(new)), layout)
    return relaid(tensor, *plan(Convert, tensor.form, layout, old, new))


def reorder(tensor: Tensor, layout: Layout) -> Tensor:
    if tensor.form.layout == layout and not tensor.form.has_padding:
        return tensor
    return relaid(tensor, *plan(Reorder, tensor.form, layout))


def relaid(tensor: Tensor, move: SameRank, target: Form, *tables: jax.Array) -> Tensor:
    """Runs a move that keeps the logical shape, and carries any sizes over."""
    source = tensor.form
    if not source.bounded:
        return Tensor(move(tensor.data, *tables)[0], target)
    sizes = rebatched(tensor, min(source, target, key=lambda form: form.batch_ndim))
    [data] = move(tensor.data, *tables, sizes)
    return Tensor(data, target, rebatched(tensor._replace(sizes=sizes), target))


@functools.lru_cache(maxsize=4096)
def plan(kind: Any, source: Form, layout: Layout, *fields: Any) -> tuple[SameRank, Form]:
    """The move of that class into `layout`, on as few axes as will do, and the result's form."""
    target = Form(layout, source.shape)
    first = min(source.batch_ndim, target.batch_ndim)
    return kind(source.trailing(first), target.trailing(first), *fields), target


@dataclasses.dataclass(frozen=True)
class Reorder(SameRank, Copy):
    """Bounded forms share one sizes operand."""

    primitive = reorder_p

    source: Form
    target: Form

    @cached_property
    def passes(self) -> int:
        return int(not is_view(self.source, self.target))

    def transposed(self) -> Reorder:
        return Reorder(self.target, self.source)

    def native(self, xs: Arrays, sizes: Arrays) -> Arrays:
        return custom_call(
            "jax_blocked_reorder_v1",
            [*xs, *sizes],
            self.results(xs[0]),
            batch_ndim=len(self.batch_shape(xs[0])),
            source=descriptor(self.source),
            target=descriptor(self.target),
        )

    def portable(self, xs: Arrays, sizes: Arrays) -> Arrays:
        result = block(unblock(xs[0], self.source), self.target)
        return [zero_padding(result, self.target, *sizes) if sizes else result]
