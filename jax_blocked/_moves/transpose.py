"""Transposes by changing the layout."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jax_blocked._array.array import BlockedArray, method
from jax_blocked._array.tensor import Tensor, pack, unpack
from jax_blocked._layout.arguments import as_axis, as_items
from jax_blocked._layout.errors import LayoutError, ShapeError
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._moves.reorder import reorder
from jax_blocked._moves.sizes import rebatched
from jax_blocked._xla.sharding import may_be_sharded


def transpose(x: Any, axes: Sequence[int] | None) -> Any:
    """Permutes the logical axes. For a `BlockedArray` only the layout changes.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        axes: For each axis of the result, the axis of `x` that it is. `None` reverses them.

    Returns:
        The transposed array, blocked if `x` is.

    Raises:
        ShapeError: If `axes` does not name each axis once.
        LayoutError: If it moves a batch axis of an array with run-time sizes.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> xb = jb.to_blocked(jnp.ones((2, 20, 4, 5)), "nChw16c")
        >>> jb.transpose(xb, (0, 2, 3, 1))
        BlockedArray(float32[2,4,5,20], aDbc16d: axis 3 in blocks of 16)
    """
    tensor = unpack(x, "transpose")
    old = tensor.form
    given = range(old.ndim)[::-1] if axes is None else as_items(axes, "transpose: axes")
    permutation = [as_axis(axis, old.ndim, "transpose") for axis in given]
    if sorted(permutation) != list(range(old.ndim)):
        raise ShapeError(f"transpose: axes {given} must name each axis of {old.shape} once")
    if old.bounded and permutation[: old.batch_ndim] != list(range(old.batch_ndim)):
        raise LayoutError(
            f"transpose: axes {given} move a batch axis of {old.shape}, whose examples have sizes "
            f"of their own. Keep the first {old.batch_ndim} axes in place, or first store "
            "it in a layout that owns them."
        )

    form = old.transposed(permutation)
    if not isinstance(x, BlockedArray):
        if may_be_sharded(tensor.data):  # A reorder would gather the axes that it moves.
            return jnp.transpose(tensor.data, permutation)
        return reorder(Tensor(tensor.data, form), ROW_MAJOR).data
    if not form.bounded:
        return pack(tensor.data, form)
    columns = [tensor.sizes[..., old.bounded.index(permutation[axis])] for axis in form.bounded]
    return pack(
        tensor.data, form, rebatched(Tensor(tensor.data, form, jnp.stack(columns, -1)), form)
    )


@method("transpose")
def _transpose(self: BlockedArray, *axes: Any) -> BlockedArray:
    """As `jax_blocked.transpose`.

    Args:
        axes: A sequence, or separate arguments. None at all reverses the axes.

    Returns:
        The same stored data, under another layout.

    Raises:
        ShapeError: If `axes` does not name each axis once.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.to_blocked(jnp.ones((2, 6)), "aB4b").transpose(1, 0).shape
        (6, 2)
    """
    return transpose(self, axes[0] if len(axes) == 1 else axes or None)
