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
from jax_blocked._layout.shapes import Shape
from jax_blocked._layout.views import same_bytes
from jax_blocked._moves.movement import Copy, OneToOne, define_move, with_mapped_axis
from jax_blocked._moves.sizes import rebatched
from jax_blocked._xla.blocking import block, unblock, zero_padding
from jax_blocked._xla.custom_call import custom_call, descriptor
from jax_blocked._xla.primitive import Arrays

reorder_p = define_move("blocked_reorder")


def to_blocked(x: Any, layout: Layout | str) -> BlockedArray:
    """Stores `x` in `layout`, from dense or from any other layout, in one pass.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        layout: A `Layout` or its name.

    Returns:
        The same logical array, with zeros in its padding.

    Raises:
        LayoutError: If the name is unknown, or the layout owns more axes than `x` has.
        TypeError: If `x` is no array.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.to_blocked(jnp.arange(1, 7), "A4a").data.tolist()
        [[1, 2, 3, 4], [5, 6, 0, 0]]
    """
    tensor, layout = unpack(x, "to_blocked"), Layout(layout)
    require_rank(layout, tensor.form.ndim, "to_blocked")
    return pack(*reorder(tensor, layout))


def to_dense(x: Any) -> jax.Array:
    """The row-major array.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.

    Returns:
        An ordinary JAX array. With run-time sizes it has the full extent, and zeros beyond them.

    Raises:
        TypeError: If `x` is no array.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.to_dense(jb.to_blocked(jnp.arange(6), "A4a")).tolist()
        [0, 1, 2, 3, 4, 5]
    """
    return reorder(unpack(x, "to_dense"), ROW_MAJOR).data


@method("to_dense")
def _to_dense(self: BlockedArray) -> jax.Array:
    """As `jax_blocked.to_dense`.

    Returns:
        The row-major JAX array.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.to_blocked(jnp.arange(6), "A4a").to_dense().tolist()
        [0, 1, 2, 3, 4, 5]
    """
    return to_dense(self)


def reorder(tensor: Tensor, layout: Layout) -> Tensor:
    source = tensor.form
    if source.layout == layout and not source.has_padding:
        return tensor
    move, target = _plan(source, layout)
    if not source.bounded:
        return Tensor(move(tensor.data)[0], target)
    sizes = rebatched(tensor, min(source, target, key=lambda form: form.batch_ndim))
    [data] = move(tensor.data, sizes)
    return Tensor(data, target, rebatched(tensor._replace(sizes=sizes), target))


@functools.lru_cache(maxsize=4096)
def _plan(source: Form, layout: Layout) -> tuple[Reorder, Form]:
    target = Form(layout, source.shape)
    first = min(source.batch_ndim, target.batch_ndim)
    return Reorder(source.trailing(first), target.trailing(first)), target


@dataclasses.dataclass(frozen=True)
class Reorder(OneToOne, Copy):
    """Bounded forms share one sizes operand."""

    primitive = reorder_p

    source: Form
    target: Form

    @cached_property
    def passes(self) -> int:
        # Padding is always rewritten, so that a reorder's bytes are oneDNN's whatever came in.
        return int(self.target.has_padding or not same_bytes(self.source, self.target))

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

    def absorbing(self, batch: Shape, position: int, size: int) -> tuple[Reorder, int] | None:
        source = with_mapped_axis(self.source, batch, position, size)
        if source is None:
            return None
        return Reorder(source, Form(self.target.layout, source.shape)), 0
