"""Run-time sizes: attaching them, and carrying them to another batch shape."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._array.array import BlockedArray, method
from jax_blocked._array.tensor import Tensor, pack, unpack
from jax_blocked._layout.arguments import as_axis
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._layout.limits import MAX_OWNED_AXES, MAX_SIZE
from jax_blocked._layout.shapes import Bounded, Shape, as_dim
from jax_blocked._moves.check import Checked, check, refuse
from jax_blocked._moves.padding import clear_padding, is_debugging
from jax_blocked._xla.assertion import is_at_hand
from jax_blocked._xla.blocking import has_bad_size, presence
from jax_blocked._xla.sharding import align, partitions

# By the id of each traced leaf that `with_sizes` has made, whether its examples may differ.
_DIFFERING: dict[int, bool] = {}


def with_sizes(
    x: Any,
    sizes: Mapping[int, Any],
    *,
    minimum: Mapping[int, int] | None = None,
    mode: str = "raise",
) -> BlockedArray:
    """Marks only the first `sizes[axis]` entries along each axis as present. Moves no data.

    Sizes are traced values, so one compilation serves them all.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        sizes: For each axis a scalar, or an array that has the batch's rank and broadcasts to it.
            The batch is the axes before the first owned or bounded one. An axis that is bounded
            already may only shrink.
        minimum: Lower bounds, for some of those axes.
        mode: `"raise"` checks the sizes. `"clip"` clamps them.

    Returns:
        A `BlockedArray` whose shape has a `Bounded` for each of those axes.

    Raises:
        ShapeError: If an axis is out of range, a size has another shape, or the array would own
            over 26 axes.
        TypeError: If a size is no integer.
        ValueError: If `mode` is unknown.
        jax.errors.JaxRuntimeError: If a size is out of range. Under `jit` without custom calls,
            where nothing can raise, the size becomes -1 and its example reads as NaN.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> ragged = jb.with_sizes(jnp.ones((2, 3), int), {1: jnp.array([1, 3])})
        >>> ragged.shape, ragged.to_dense().tolist()
        ((2, Bounded(0, 3)), [[1, 0, 0], [1, 1, 1]])
    """
    tensor = unpack(x, "with_sizes")
    old, clean_mode = tensor.form, mode.strip().lower() if isinstance(mode, str) else None
    if clean_mode not in ("raise", "clip"):
        raise ValueError(f"with_sizes: mode must be 'raise' or 'clip', got {mode!r}")
    given = _by_axis(sizes, old.ndim, "sizes")
    lows = _by_axis({} if minimum is None else minimum, old.ndim, "minimum")
    if unused := sorted(lows.keys() - given.keys()):
        raise ShapeError(f"with_sizes: minimum names axis {unused[0]}, which is not in sizes")

    form = old
    for axis in given:
        low, extent = as_dim(lows.get(axis, 0), "with_sizes: minimum"), old.extents[axis]
        if isinstance(low, int) and (low < 0 or (isinstance(extent, int) and low > extent)):
            raise ShapeError(f"with_sizes: minimum {low} of axis {axis} is outside 0..{extent}")
        if isinstance(extent, int) and extent > MAX_SIZE:
            raise ShapeError(f"with_sizes: axis {axis} of {extent} is past the limit of {MAX_SIZE}")
        if clean_mode == "clip" and axis in old.bounded:  # Clamping cannot add elements.
            low = jax.core.min_dim(low, old.shape[axis].min)
        form = form.resized(axis, Bounded(low, extent))
    require_owned_axes(form, "with_sizes")

    columns = {axis: size_along(tensor, axis, form.batch_shape) for axis in old.bounded}
    differs = False
    for axis, size in given.items():
        # An axis that is bounded already may only shrink: the rest is padding.
        low, high = form.shape[axis].min, columns.get(axis, old.extents[axis])
        size = _as_size(size, axis, form)
        differs |= _may_differ(size)
        if clean_mode == "raise":
            _refuse_past_int32(size, axis, low, old.extents[axis])
        size = _as_int32(size)
        if axis in old.bounded:
            size = broadcast_sizes(size, form.batch_shape)
        if clean_mode == "clip":
            size = jnp.clip(size, low, high).astype(jnp.int32)
        else:
            size = check(Checked.SIZE, axis, size, low, high)
        columns[axis] = broadcast_sizes(size, form.batch_shape)
    leaf = stack_sizes([columns[axis] for axis in form.bounded], tensor.data)
    if isinstance(leaf, jax.core.Tracer) and (differs or not old.bounded):
        _DIFFERING[id(leaf)] = differs
        weakref.finalize(leaf, _DIFFERING.pop, id(leaf))
    # `jax_debug_nans` looks at all of each result, so it would find what is absent.
    return pack(
        clear_padding(tensor.data, form, leaf) if is_debugging() else tensor.data, form, leaf
    )


def _may_differ(size: Any) -> bool:
    """Along the first axis."""
    if size.shape[:1] in ((), (0,), (1,)):
        return False
    return not is_at_hand(size) or bool(np.ptp(jax.device_get(size), 0).any())


def is_ragged(leaf: jax.Array) -> bool:
    """Whether these sizes differ along the first axis, or were given as a traced one for each."""
    return _may_differ(leaf) if is_at_hand(leaf) else _DIFFERING.get(id(leaf), False)


def is_shared(leaf: jax.Array) -> bool:
    """Whether they are known not to differ. Neither holds for a traced argument."""
    return not (_may_differ(leaf) if is_at_hand(leaf) else _DIFFERING.get(id(leaf), True))


def require_owned_axes(form: Form, operation: str) -> None:
    if (owned := form.ndim - form.batch_ndim) > MAX_OWNED_AXES:
        raise ShapeError(
            f"{operation}: an array owns the axes from its first bounded one, and {owned} are past "
            f"the limit of {MAX_OWNED_AXES}. Merge some by reshape first."
        )


@method("mask")
def _mask(self: BlockedArray) -> jax.Array:
    """Tells which elements are present.

    Returns:
        A dense boolean array of the full extent. Without run-time sizes, all of it is true.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.with_sizes(jnp.ones((2, 2)), {1: [1, 2]}).mask().tolist()
        [[True, False], [True, True]]
    """
    _, form, sizes = unpack(self, "mask")
    return logical_mask(Form(ROW_MAJOR, form.shape), sizes)


def logical_mask(form: Form, sizes: jax.Array | None) -> jax.Array:
    """It is true for an example with a bad size, so that it does not hide that one's NaN."""
    present = presence(form.extents, form, sizes)
    if sizes is not None:
        present |= has_bad_size(sizes, form.ndim)
    return jnp.broadcast_to(present, form.extents)


def stack_sizes(columns: list[jax.Array], *data: jax.Array) -> jax.Array | None:
    """The sizes leaf, sharded as the batch axes of any `data` are."""
    if not columns:
        return None
    return jnp.stack(align([*data, *columns], columns[0].ndim)[len(data) :], axis=-1)


def size_along(tensor: Tensor, axis: int, batch: Shape, kept: int | None = None) -> jax.Array:
    """The sizes of a bounded axis for another `batch`, whose first `kept` axes are the same."""
    return carried(tensor, axis, range(len(batch) if kept is None else kept), batch)


def carried(tensor: Tensor, axis: int, origins: Sequence[int | None], batch: Shape) -> jax.Array:
    """The sizes of a bounded axis for a `batch` whose axes are, in order, the tensor's `origins`.

    Examples that differ only along the tensor's other batch axes have to agree.
    """
    size = tensor.sizes[..., tensor.form.bounded.index(axis)]
    kept = [origins.index(old) for old in range(size.ndim) if old in origins]
    if merged := tuple(old for old in range(size.ndim) if old not in origins):
        if any(size.shape[old] != 1 for old in merged):
            shared = jnp.min(size, merged, keepdims=True, initial=MAX_SIZE)
            size = check(Checked.SHARED_SIZE, axis, size, shared, shared)
        size = jnp.minimum(jnp.min(size, merged, initial=MAX_SIZE), tensor.form.extents[axis])
    return lax.broadcast_in_dim(size, batch, kept)


def with_axes(tensor: Tensor, origins: Sequence[int | None], data: jax.Array, form: Form) -> Tensor:
    """A result whose axes are the tensor's `origins`. The bounded ones keep their sizes."""
    require_owned_axes(form, "indexing")
    batch = origins[: form.batch_ndim]
    columns = [
        carried(tensor, origins[axis] or 0, batch, form.batch_shape) for axis in form.bounded
    ]
    return Tensor(data, form, stack_sizes(columns, data))


def broadcast_sizes(size: jax.Array, batch: Shape) -> jax.Array:
    """Repeats sizes along their axes of size 1, and along further, trailing batch axes."""
    return size if size.shape == batch else lax.broadcast_in_dim(size, batch, range(size.ndim))


def rebatched(tensor: Tensor, form: Form) -> jax.Array:
    """The sizes of `tensor` for the same logical axes with the batch shape of `form`."""
    if form.batch_shape == tensor.sizes.shape[:-1]:
        return tensor.sizes
    return jnp.stack([size_along(tensor, axis, form.batch_shape) for axis in form.bounded], axis=-1)


def reshaped_sizes(size: jax.Array, batch: Shape) -> jax.Array:
    """The same examples under another batch shape."""
    if any(partitions(jax.typeof(size))):
        [size] = align([size], 0)
    return size.reshape(batch)


def _by_axis(entries: Any, ndim: int, argument: str) -> dict[int, Any]:
    if not isinstance(entries, Mapping):
        raise TypeError(
            f"with_sizes: {argument} must map axes to values, as in {{1: length}}; "
            f"got {type(entries).__name__}"
        )
    by_axis = {as_axis(axis, ndim, "with_sizes"): value for axis, value in entries.items()}
    if len(by_axis) < len(entries):
        raise ShapeError(f"with_sizes: {argument} names an axis twice in {tuple(entries)}")
    return by_axis


def _as_size(size: Any, axis: int, form: Form) -> Any:
    leaves = jax.tree.leaves(size)
    traced = any(isinstance(leaf, jax.Array) or jax.export.is_symbolic_dim(leaf) for leaf in leaves)
    try:
        size = (
            jnp.asarray(size)
            if traced
            else np.asarray(size, None if leaves or size is None else np.int32)
        )
    except ValueError as error:
        raise ShapeError(f"with_sizes: the sizes of axis {axis} are no array: {error}") from None
    if not jnp.issubdtype(size.dtype, jnp.integer):
        raise TypeError(
            f"with_sizes: the size of axis {axis} must be an integer of at most 64 bits, "
            f"got {size.dtype}"
        )
    batch = form.batch_shape
    if size.ndim and (
        size.ndim != len(batch) or any(n not in (1, b) for n, b in zip(size.shape, batch))
    ):
        raise ShapeError(
            f"with_sizes: the size of axis {axis} has shape {size.shape}, but must be a scalar or "
            f"have the batch shape {batch}, or 1 in place of some of its entries. The batch is the "
            "axes before the first one that is bounded or that the layout owns."
        )
    return size


def _refuse_past_int32(size: Any, axis: int, low: Any, high: Any) -> None:
    """While the error can still show the number that was given."""
    if jnp.iinfo(size.dtype).max > MAX_SIZE and is_at_hand(size):
        size = np.asarray(jax.device_get(size))
        if (past := size[(size > MAX_SIZE) | (size < -MAX_SIZE)]).size:
            refuse(Checked.SIZE, axis, past[0], low, high, 1)


def _as_int32(size: Any) -> jax.Array:
    limits = jnp.iinfo(size.dtype)
    if limits.max > MAX_SIZE:  # Saturate, because wrapping could land in range.
        low, high = (size.dtype.type(end) for end in (max(limits.min, -MAX_SIZE), MAX_SIZE))
        size = size.clip(low, high)
    return jnp.asarray(size.astype(np.int32))
