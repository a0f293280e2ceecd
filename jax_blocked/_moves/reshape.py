"""The row-major logical reshape between any two layouts, with or without a copy: `reshape_p`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_blocked._array.array import BlockedArray, method
from jax_blocked._array.tensor import Tensor, as_array, pack, pack_like, unpack
from jax_blocked._layout.arguments import as_flag
from jax_blocked._layout.errors import LayoutError, ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR, Layout, describe, require_rank
from jax_blocked._layout.reshape_rules import Resolution, as_target, resolve
from jax_blocked._layout.shapes import Shape, common_prefix, count_range
from jax_blocked._layout.views import NoView, batch_preserving_view_layout, same_bytes, view_layout
from jax_blocked._moves.movement import Copy, OneToOne, define_move, with_mapped_axis
from jax_blocked._moves.reorder import Reorder, reorder
from jax_blocked._moves.repack import repack
from jax_blocked._moves.replay import replayed
from jax_blocked._moves.reshaped_sizes import require_int32_counts, sizes_after, with_counts_checked
from jax_blocked._moves.sizes import require_owned_axes
from jax_blocked._xla.blocking import block, unblock
from jax_blocked._xla.custom_call import custom_call, descriptor
from jax_blocked._xla.primitive import Arrays

reshape_p = define_move("blocked_reshape")


class _Plan(NamedTuple):
    move: Reshape
    result: Form
    resolution: Resolution
    may_differ: bool = False  # Whether the sides' run-time counts are not known to be equal.


@replayed
def reshape(
    x: Any, shape: Any, *, allowzero: bool = False, layout: Layout | str | None = None
) -> Any:
    """The row-major logical reshape.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        shape: The target. One `-1` is inferred, and a `0` copies the dimension at that index.
        allowzero: Makes `0` a literal zero.
        layout: The result's. Without it the result is a view if one exists, or else row-major.

    Returns:
        The reshaped array, blocked if `x` is or if `layout` is given.

    Raises:
        ShapeError: If the target cannot hold the elements.
        LayoutError: If `layout` owns more axes than the target has.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.reshape(jb.to_blocked(jnp.ones((2, 20, 4, 4)), "nChw16c"), (0, -1))
        BlockedArray(float32[2,320], row-major)
    """
    tensor = unpack(x, "reshape")
    target, allowzero = as_target(shape, "reshape"), as_flag(allowzero, "reshape: allowzero")
    if layout is None:
        return pack_like(x, _run(tensor, _plan_reshape(tensor.form, target, allowzero, None)))
    layout = Layout(layout)
    require_rank(layout, len(target), "reshape")
    result = _run(tensor, _plan_reshape(tensor.form, target, allowzero, layout))
    return pack(*(result if result.form.layout == layout else reorder(result, layout)))


@replayed
def view(x: Any, shape: Any, *, allowzero: bool = False) -> Any:
    """The reshape that moves no data.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        shape: The target, as for `reshape`.
        allowzero: Makes `0` a literal zero.

    Returns:
        The same bytes under another shape, blocked if `x` is.

    Raises:
        LayoutError: If there is no such view. It says why.
        ShapeError: If the target cannot hold the elements.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.view(jb.to_blocked(jnp.ones((2, 20, 4, 4)), "nChw16c"), (0, 0, -1))
        BlockedArray(float32[2,20,16], aBc16b: axis 1 in blocks of 16)
    """
    tensor = unpack(x, "view")
    target, allowzero = as_target(shape, "view"), as_flag(allowzero, "view: allowzero")
    return pack_like(x, _run(tensor, _plan_view(tensor.form, target, allowzero)))


def reshape_like(x: Any, other: Any) -> Any:
    """Reshapes to the shape, layout and sizes of `other`, undoing a flatten or a packing.

    Args:
        x: A `BlockedArray`, or a JAX or NumPy array.
        other: Such an array, or a `jax.ShapeDtypeStruct`. Its elements are not read.

    Returns:
        The elements of `x`, blocked if either argument is.

    Raises:
        ShapeError: If the two hold different numbers of elements.
        TypeError: If `other` has no shape.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.reshape_like(jnp.arange(12.0), jb.to_blocked(jnp.ones((2, 6)), "aB4b"))
        BlockedArray(float32[2,6], aB4b: axis 1 in blocks of 4)
    """
    tensor = unpack(x, "reshape_like")
    if isinstance(other, BlockedArray):
        form, sizes = Form(other.layout, other.shape), other._sizes
        if form.bounded:
            sizes = as_array(sizes, "reshape_like")
    elif hasattr(other, "shape"):  # A ShapeDtypeStruct will do.
        form, sizes = Form(ROW_MAJOR, tuple(other.shape)), None
    else:
        raise TypeError(
            f"reshape_like: other must be an array, got {type(other).__name__}; "
            "for a shape, use reshape"
        )
    move = _plan_like(tensor.form, form)
    old_sizes = tensor.sizes
    if tensor.form.bounded or form.bounded:
        old_sizes, sizes = with_counts_checked(move.source, move.target, old_sizes, sizes)
    [data] = move(tensor.data, *(s for s in (old_sizes, sizes) if s is not None))
    return pack_like(other if isinstance(other, BlockedArray) else x, Tensor(data, form, sizes))


@method("reshape")
def _reshape(
    self: BlockedArray, *shape: Any, allowzero: bool = False, layout: Layout | str | None = None
) -> BlockedArray:
    """As `jax_blocked.reshape`.

    Args:
        shape: The target, as a sequence or as separate arguments.
        allowzero: Makes `0` a literal zero.
        layout: The result's.

    Returns:
        The reshaped `BlockedArray`.

    Raises:
        ShapeError: If the target cannot hold the elements.

    Example:
        >>> import jax.numpy as jnp, jax_blocked as jb
        >>> jb.to_blocked(jnp.ones((2, 6)), "aB4b").reshape(-1, 3).shape
        (4, 3)
    """
    return reshape(self, shape[0] if len(shape) == 1 else shape, allowzero=allowzero, layout=layout)


@functools.lru_cache(maxsize=4096)
def _plan_reshape(source: Form, target: Shape, allowzero: bool, layout: Layout | None) -> _Plan:
    resolution = resolve(source.shape, target, allowzero, "reshape", source.batch_ndim)
    try:
        _require_examples_stay(source, resolution)
        viewed = batch_preserving_view_layout(source, resolution.shape)
    except NoView:
        viewed = None
    result = Form(layout or viewed or ROW_MAJOR, resolution.shape)
    if source.bounded and result.batch_ndim < resolution.kept:
        # The layout owns examples that are reshaped one by one; a reorder has to follow.
        result = Form(viewed or ROW_MAJOR, resolution.shape)
    is_view = result.layout == viewed or (not source.bounded and same_bytes(source, result))
    return _plan(source, target, allowzero, resolution, result, is_view)


@functools.lru_cache(maxsize=4096)
def _plan_view(source: Form, target: Shape, allowzero: bool) -> _Plan:
    resolution = resolve(source.shape, target, allowzero, "view", source.batch_ndim)
    try:
        _require_examples_stay(source, resolution)
        layout = view_layout(source, resolution.shape)
    except NoView as reason:
        raise LayoutError(
            f"view: {source.shape} ({describe(source.layout, source.ndim)}) has no view of shape "
            f"{resolution.shape}, because {reason}. Use reshape, which copies."
        ) from None
    return _plan(source, target, allowzero, resolution, Form(layout, resolution.shape), True)


@functools.lru_cache(maxsize=4096)
def _plan_like(source: Form, result: Form) -> Reshape:
    static = not source.bounded and not result.bounded
    (low, high), (other_low, other_high) = count_range(source.shape), count_range(result.shape)
    numeric = all(isinstance(count, int) for count in (low, high, other_low, other_high))
    disjoint = numeric and (high < other_low or other_high < low)
    if (static and low != other_low) or disjoint or (high == 0) != (other_high == 0):
        raise ShapeError(
            f"reshape_like: shapes {source.shape} and {result.shape} hold different numbers of "
            "elements"
        )
    first = 0 if low == high == 0 else common_prefix(source.batch_shape, result.batch_shape)
    if not static:
        require_int32_counts(first, source, result)
    is_view = static and same_bytes(source, result)
    return Reshape(source.trailing(first), result.shape[first:], result.layout, is_view)


def _plan(
    source: Form,
    target: Shape,
    allowzero: bool,
    resolution: Resolution,
    result: Form,
    is_view: bool,
) -> _Plan:
    require_owned_axes(result, "reshape")
    if source.count == 0:  # Without its empty axis, the rest need not fit the target.
        return _Plan(Reshape(source, result.shape, result.layout, is_view), result, resolution)
    first = min(resolution.kept, result.batch_ndim)
    if source.bounded:
        require_int32_counts(first, source)
    may_differ = bool(resolution.feeding) and resolution.inferred_axis not in result.bounded
    move = Reshape(source.trailing(first), target[first:], result.layout, is_view, allowzero)
    return _Plan(move, result, resolution, may_differ)


def _require_examples_stay(source: Form, resolution: Resolution) -> None:
    if source.bounded and math.prod(source.batch_shape[resolution.kept :]) != 1:
        raise NoView("it regroups examples that have sizes of their own")


def _run(tensor: Tensor, plan: _Plan) -> Tensor:
    if not tensor.form.bounded:
        return Tensor(plan.move(tensor.data)[0], plan.result)
    move, old_sizes = plan.move, tensor.sizes
    sizes = sizes_after(tensor, plan.result, plan.resolution) if plan.result.bounded else None
    if plan.may_differ:
        old_sizes, sizes = with_counts_checked(move.source, move.target, old_sizes, sizes)
    [data] = move(tensor.data, *(s for s in (old_sizes, sizes) if s is not None))
    return Tensor(data, plan.result, sizes)


@dataclasses.dataclass(frozen=True)
class Reshape(OneToOne, Copy):
    """Takes the sizes of the source, then those of the result, where each is bounded.

    `shape` follows the -1 and 0 rules, unless `allowzero` is None: then it is already resolved.
    """

    primitive = reshape_p

    source: Form
    shape: Shape
    layout: Layout
    is_view: bool
    allowzero: bool | None = None

    @cached_property
    def target(self) -> Form:  # type: ignore[override]
        if self.allowzero is None:
            return Form(self.layout, self.shape)
        source = self.source
        resolution = resolve(source.shape, self.shape, self.allowzero, "reshape", source.batch_ndim)
        return Form(self.layout, resolution.shape)

    @cached_property
    def passes(self) -> int:
        if self.is_view:
            return 0
        return 1 if _is_linear(self.source) or _is_linear(self.target) or self._reorder else 2

    @cached_property
    def common_batch(self) -> int:
        forms = (self.source, self.target)
        if any(form.bounded or not form.batch_ndim or form.count == 0 for form in forms):
            return 1
        firsts = [form.shape[0] for form in forms]
        return math.gcd(*firsts) if all(isinstance(size, int) for size in firsts) else 1

    @cached_property
    def _reorder(self) -> Reorder | None:
        """The reorder that does the same, if either side has a view of the other's shape."""
        source, target = self.source, self.target
        if source.bounded or target.bounded:
            return None
        with contextlib.suppress(NoView):
            return Reorder(Form(view_layout(source, target.shape), target.shape), target)
        with contextlib.suppress(NoView):
            return Reorder(source, Form(view_layout(target, source.shape), source.shape))
        return None

    def transposed(self) -> Reshape:
        return Reshape(self.target, self.source.shape, self.source.layout, self.is_view)

    def native(self, xs: Arrays, sizes: Arrays) -> Arrays:
        [x], [result] = xs, self.results(xs[0])
        batch, source, target = self.batch_shape(x), self.source, self.target
        if (common := self.common_batch) > 1:
            # As a batch axis of the call, what the first axes share can stay sharded.
            source, target = (f.resized(0, f.shape[0] // common) for f in (source, target))
            piece = Reshape(source, target.shape, self.layout, is_view=False)
            [y] = piece.native([lax.reshape(x, (*batch, common, *source.stored_shape))], ())
        elif not (_is_linear(source) or _is_linear(target)) and self._reorder:
            viewed = lax.reshape(x, batch + self._reorder.source.stored_shape)
            [y] = self._reorder.native([viewed], ())
        else:
            scratch = jax.ShapeDtypeStruct((*batch, source.count), x.dtype)
            y, *_ = custom_call(
                "jax_blocked_reshape_v1",
                [x, *sizes],
                [result, scratch][: self.passes],
                batch_ndim=len(batch),
                source=descriptor(source),
                target=descriptor(target),
            )
        return [lax.reshape(y, result.shape)]

    def portable(self, xs: Arrays, sizes: Arrays) -> Arrays:
        batch = self.batch_shape(xs[0])
        dense = unblock(xs[0], self.source)
        if sizes:
            dense = repack(dense, self.source, self.target, sizes)
        return [block(lax.reshape(dense, batch + self.target.extents), self.target)]

    def absorbing(self, batch: Shape, position: int, size: int) -> tuple[Reshape, int] | None:
        if self.is_view:
            return (self, position) if position <= len(batch) else None
        source = with_mapped_axis(self.source, batch, position, size)
        if source is None:
            return None
        return Reshape(source, (size, *batch, *self.target.shape), self.layout, is_view=False), 0


def _is_linear(form: Form) -> bool:
    """Whether the elements that are present lie at the start of the buffer, in logical order."""
    return form.is_row_major and form.bounded in ((), (0,))
