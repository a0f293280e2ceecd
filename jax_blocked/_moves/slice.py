"""Indexing and `pad`: each is the other's transpose."""

from __future__ import annotations

import dataclasses
import functools
import reprlib
from functools import cached_property
from typing import Any

import numpy as np
from jax import lax

from jax_blocked._array.array import BlockedArray, method
from jax_blocked._array.tensor import (
    AT_OWN_ENDS,
    Tensor,
    pack,
    pack_like,
    require_static,
    unpack,
)
from jax_blocked._layout.arguments import as_axis, as_items
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.indexing import Range, read_index, rearranged
from jax_blocked._layout.shapes import Dim, Shape, as_dim, require_countable
from jax_blocked._moves.movement import Copy, SameRank, define_move, is_view
from jax_blocked._moves.padding import clear_padding
from jax_blocked._moves.replay import replayed
from jax_blocked._moves.sizes import with_axes
from jax_blocked._xla.blocking import block, unblock, with_zeros, zero_padding
from jax_blocked._xla.custom_call import custom_call, descriptor
from jax_blocked._xla.primitive import Arrays
from jax_blocked._xla.symbols import is_attribute

_WHOLE_AXIS = -1


@replayed
def pad(x: Any, widths: Any) -> Any:
    """Puts zeros around logical axes.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        widths: As in `numpy.pad`: a pair `(before, after)` for each axis, one pair or one number
            for all, or a dict of either for some axes.

    Returns:
        The padded array, in the layout of `x`.

    Raises:
        ShapeError: If a width is negative, `widths` has another shape, or `x` is bounded.
        TypeError: If a width is traced, or no integer.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.pad(jb.to_blocked(jnp.arange(1, 4), "A4a"), (2, 1)).data.tolist()
        [[0, 0, 1, 2], [3, 0, 0, 0]]
    """
    tensor = unpack(x, "pad")
    require_static(tensor.form, "pad", "Use jnp.pad within jax_blocked.apply(fn, x).")
    source = tensor.form
    pairs = _as_widths(widths, source.ndim)
    target = Form(source.layout, tuple(n + sum(pair) for n, pair in zip(source.shape, pairs)))
    require_countable(target.stored_shape, "pad")
    ranges = tuple(Range(n, target_start=before) for n, (before, _) in zip(source.shape, pairs))
    return pack_like(x, Tensor(plan_slice(source, target, ranges)(tensor.data)[0], target))


def with_extent(tensor: Tensor, axis: int, extent: int) -> Tensor:
    """Cuts off the end of a static axis, or pads it with zeros."""
    source, target = tensor.form, tensor.form.resized(axis, extent)
    ranges = [Range(n) for n in source.extents]
    ranges[axis] = Range(min(extent, source.extents[axis]))
    return Tensor(plan_slice(source, target, tuple(ranges))(tensor.data)[0], target)


def _as_widths(widths: Any, ndim: int) -> list[tuple[Dim, Dim]]:
    if isinstance(widths, dict):
        by_axis = {as_axis(axis, ndim, "pad"): pair for axis, pair in widths.items()}
        if len(by_axis) < len(widths):
            raise ShapeError(f"pad: widths names an axis twice in {tuple(widths)}")
        return [_as_widths(by_axis.get(axis, 0), 1)[0] for axis in range(ndim)]

    def numbers(value: Any, depth: int) -> Any:
        items = as_items(value, "pad: widths")
        if depth == 0 or (items and items[0] is value):
            return as_dim(value, "pad: each width")
        return [numbers(item, depth - 1) for item in items]

    given = numbers(widths, depth=2)
    if ndim == 0 and given == []:
        return []
    try:
        table = np.broadcast_to(np.array(given, object), (ndim, 2))
    except ValueError:
        table = None
    if table is None or any(isinstance(width, list) for width in table.flat):
        raise ShapeError(
            f"pad: widths must be one number, one pair (before, after), or a pair for each of the "
            f"{ndim} axes; got {reprlib.repr(given)}"
        )
    if any(isinstance(width, int) and width < 0 for width in table.flat):
        raise ShapeError(f"pad: widths must not be negative, got {given}. To crop, index.")
    return [(before, after) for before, after in table]


@method("__getitem__")
@replayed
def _getitem(self: BlockedArray, index: Any) -> BlockedArray:
    if index is Ellipsis:  # Flax reads any variable as `variable[...]`.
        return self
    tensor = unpack(self, "indexing")
    ranges, kept = read_index(index, tensor.form.extents)
    for axis in tensor.form.bounded:
        if axis not in kept or ranges[axis] != Range(tensor.form.extents[axis]):
            require_static(tensor.form, f"indexing along axis {axis}", AT_OWN_ENDS)
    dropped = [axis for axis in range(len(ranges)) if axis not in kept]
    data, target, _ = cut = _cut(tensor, ranges, dropped)

    result = rearranged(target, kept)
    if dropped:
        data = lax.squeeze(data, [target.digits(axis)[0] for axis in dropped])
    added = [result.digits(axis)[0] for axis, origin in enumerate(kept) if origin is None]
    return pack(*with_axes(cut, kept, lax.expand_dims(data, added) if added else data, result))


def _cut(tensor: Tensor, ranges: tuple[Range, ...], dropped: list[int]) -> Tensor:
    data, source, sizes = tensor
    shape = (dim if a in source.bounded else ranges[a].length for a, dim in enumerate(source.shape))
    target = Form(source.layout, tuple(shape)).collapsed(dropped)
    if not source.bounded:
        return Tensor(plan_slice(source, target, ranges)(data)[0], target)
    batch = ranges[: source.batch_ndim]
    keeps_examples = batch == tuple(map(Range, source.batch_shape))
    if keeps_examples:
        [data] = plan_slice(source, target, ranges)(data, sizes)
    else:  # Whole examples are chosen, and their sizes go with them.
        [data] = plan_slice(source.at_full_extent, target.at_full_extent, ranges)(data)
        sizes = _cut(unpack(sizes, "indexing"), (*batch, Range(len(source.bounded))), []).data
    # The result may have more batch axes, if a blocked one was dropped.
    sizes = lax.broadcast_in_dim(
        sizes, (*target.batch_shape, sizes.shape[-1]), (*range(len(batch)), target.batch_ndim)
    )
    return Tensor(data if keeps_examples else clear_padding(data, target, sizes), target, sizes)


@functools.lru_cache(maxsize=4096)
def plan_slice(source: Form, target: Form, ranges: tuple[Range, ...]) -> Slice:
    move = Slice(source, target, ranges)
    first = min(source.batch_ndim, target.batch_ndim, *move.cut_axes)
    return Slice(source.trailing(first), target.trailing(first), ranges[first:])


@dataclasses.dataclass(frozen=True)
class Slice(SameRank, Copy):
    """Copies a range of each axis. The rest of the target is zeros. Bounded axes are whole."""

    primitive = define_move("blocked_slice")

    source: Form
    target: Form
    ranges: tuple[Range, ...]

    @cached_property
    def cut_axes(self) -> list[int]:
        """The axes that are not copied whole."""
        sides = enumerate(zip(self.ranges, self.source.extents, self.target.extents))
        return [axis for axis, (r, old, new) in sides if old != new or r != Range(old)]

    @property
    def name(self) -> str:
        return "slice" if self.target.extents == tuple(r.length for r in self.ranges) else "pad"

    @cached_property
    def passes(self) -> int:
        return int(bool(self.cut_axes) or not is_view(self.source, self.target))

    @property
    def has_descriptors(self) -> bool:
        cuts = (number for axis in self.cut_axes for number in self.ranges[axis])
        return super().has_descriptors and all(map(is_attribute, cuts))

    def transposed(self) -> Slice:
        return Slice(self.target, self.source, tuple(r.swapped() for r in self.ranges))

    def fields_with_leading(self, shape: Shape) -> dict[str, Any]:
        return {"ranges": (*map(Range, shape), *self.ranges)}

    def native(self, xs: Arrays, sizes: Arrays) -> Arrays:
        whole = [
            a in self.source.bounded or not is_attribute(r.length)
            for a, r in enumerate(self.ranges)
        ]
        ranges = (Range(_WHOLE_AXIS) if flag else r for flag, r in zip(whole, self.ranges))
        return custom_call(
            "jax_blocked_slice_v1",
            [*xs, *sizes],
            self.results(xs[0]),
            batch_ndim=len(self.batch_shape(xs[0])),
            source=descriptor(self.source),
            target=descriptor(self.target),
            ranges=[number for r in ranges for number in r],
        )

    def portable(self, xs: Arrays, sizes: Arrays) -> Arrays:
        x = unblock(xs[0], self.source)
        ranges = [*map(Range, self.batch_shape(xs[0])), *self.ranges]
        x = lax.slice(x, *zip(*(r.source_span() for r in ranges))) if ranges else x
        x = lax.rev(x, [a for a, r in enumerate(ranges) if r.source_step * r.target_step < 0])
        spans = zip((r.swapped().source_span() for r in self.ranges), self.target.extents)
        widths = [(low, size - high, step - 1) for (low, high, step), size in spans]
        result = block(with_zeros(x, widths), self.target)
        return [zero_padding(result, self.target, *sizes) if sizes else result]
