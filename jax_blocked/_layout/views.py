"""Finds the reshapes that move no data."""

import contextlib
import math
from collections.abc import Iterator

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR, Layout, make_layout, spread
from jax_blocked._layout.shapes import Dim, Shape, bounded_axes, extent_of

# Source axes and the result axes that hold the same elements.
_Group = tuple[list[int], list[int]]


class NoView(Exception):
    """Says why a reshape has to move data."""


def view_layout(source: Form, shape: Shape) -> Layout:
    """The layout in which the bytes of `source` hold `shape`. Raises `NoView`."""
    if source.shape == shape:
        return source.layout
    if not source.bounded and source.is_row_major:
        return ROW_MAJOR
    try:
        return batch_preserving_view_layout(source, shape)
    except NoView:
        if source.count == 0 and not source.bounded:
            return ROW_MAJOR
        return _derive(source, shape)


def batch_preserving_view_layout(source: Form, shape: Shape) -> Layout:
    """Like `view_layout`, but only views that would exist for any batch size."""
    if source.shape == shape:
        return source.layout
    if not source.bounded and source.is_row_major:
        return ROW_MAJOR
    if source.batch_ndim == 0:
        return _derive(source, shape)
    last = min((len(shape), *bounded_axes(shape)))
    # Later batch axes may merge into owned ones, which undoes the split of a blocked axis.
    for old in [source.batch_ndim] if source.bounded else range(source.batch_ndim, 0, -1):
        for new in sorted(range(1, last + 1), key=lambda new: abs(new - old)):
            if math.prod(shape[:new]) == math.prod(source.shape[:old]):
                with contextlib.suppress(NoView):
                    return _derive(source.trailing(old), shape[new:])
    raise NoView("it mixes batch axes with the axes that the layout owns")


def same_bytes(first: Form, second: Form) -> bool:
    """Whether two static forms put every element, in row-major order, at the same offset."""
    return _runs(first) == _runs(second)


def _derive(source: Form, shape: Shape) -> Layout:
    extents = tuple(map(extent_of, shape))
    groups = list(_match_axes(source, extents))
    order, blocks = spread(source.layout, source.ndim)
    matched = {axis for old, _ in groups for axis in old}
    order = tuple(axis for axis in order if axis in matched)
    for old, new in groups:
        _require_regroupable(source, order, old, extents[new[-1]], len(new))
    _require_sizes_lead(source, shape, groups)

    stored = [
        axis for old, new in sorted(groups, key=lambda g: order.index(g[0][0])) for axis in new
    ]
    for axis in range(len(shape)):
        if axis not in stored:
            stored.insert(stored.index(axis - 1) + 1 if axis else 0, axis)
    innermost = {old[-1]: new[-1] for old, new in groups}
    return make_layout(stored, ((innermost[axis], size) for axis, size in blocks))


def _match_axes(source: Form, target: Shape) -> Iterator[_Group]:
    """Pairs the smallest runs of axes with equal counts. Unpaired 1-axes are dropped or added."""
    extents = source.extents
    i = j = 0
    while True:
        old_ones, new_ones = _ones_from(extents, i), _ones_from(target, j)
        # Pairing 1-axes keeps their place in storage; padded ones have first claim.
        by_claim = sorted(old_ones, key=lambda axis: source.blocks[axis] == 1)
        paired = sorted(by_claim[: len(new_ones)])
        yield from (([old], [new]) for old, new in zip(paired, new_ones))
        _require_unpadded(source, by_claim[len(new_ones) :])
        i, j = i + len(old_ones), j + len(new_ones)
        if i == len(extents) and j == len(target):
            return
        ends = (
            (old_end, new_end)
            for old_end in range(i + 1, len(extents) + 1)
            for new_end in range(j + 1, len(target) + 1)
            if math.prod(extents[i:old_end]) == math.prod(target[j:new_end])
        )
        old_end, new_end = next(ends, (0, 0))
        if not old_end:
            raise NoView("the extents do not line up")
        _require_unpadded(source, [axis for axis in range(i, old_end) if extents[axis] == 1])
        yield (
            [axis for axis in range(i, old_end) if extents[axis] != 1],
            [axis for axis in range(j, new_end) if target[axis] != 1],
        )
        i, j = old_end, new_end


def _ones_from(extents: Shape, start: int) -> list[int]:
    end = next((axis for axis in range(start, len(extents)) if extents[axis] != 1), len(extents))
    return list(range(start, end))


def _require_unpadded(source: Form, dropped: list[int]) -> None:
    for axis in dropped:
        if source.blocks[axis] > 1:
            raise NoView(f"it drops axis {axis}, which is padded to {source.blocks[axis]}")


def _require_regroupable(
    source: Form, order: tuple[int, ...], old: list[int], innermost: Dim, new_count: int
) -> None:
    if len(old) == new_count == 1:
        return
    for axis in old[:-1]:
        if source.blocks[axis] > 1:
            raise NoView(f"it merges the blocked axis {axis} with the axes after it")
    start = order.index(old[0])
    if list(order[start : start + len(old)]) != old:
        raise NoView(f"it merges axes {tuple(old)}, which are not adjacent in storage")
    block = source.blocks[old[-1]]
    for size in (source.extents[old[-1]], innermost):
        if size % block != 0:
            raise NoView(
                f"it splits or merges the blocked axis {old[-1]} at {size}, "
                f"which is not a multiple of its block of {block}"
            )


def _require_sizes_lead(source: Form, shape: Shape, groups: list[_Group]) -> None:
    """Present elements stay in place only where a bounded axis leads its group on both sides."""
    after = bounded_axes(shape)
    leaders = {(old[0], new[0]) for old, new in groups}
    # With several, equal extents alone would not tell which became which.
    traceable = len(source.bounded) == len(after) == 1 or source.bounded == after
    if not traceable or not leaders.issuperset(zip(source.bounded, after)):
        raise NoView("the elements that are present have to close up")


def _runs(form: Form) -> list[tuple[Dim, Dim, Shape | None]]:
    """The stored axes as (extent, logical stride, padded axis), with contiguous ones merged."""
    order, blocks = spread(form.layout, form.ndim)
    inside = list(form.blocks)
    digits = [(axis, extent, inside[axis]) for axis, extent in zip(order, form.stored_shape)]
    for axis, size in blocks:
        inside[axis] //= size
        digits.append((axis, size, inside[axis]))

    runs: list[tuple[Dim, Dim, Shape | None]] = []
    for axis, extent, step in digits:
        if extent == 1:
            continue
        size = form.extents[axis]
        unit = 0 if size == 1 else math.prod(form.extents[axis + 1 :])
        padded = (unit, size) if size % form.blocks[axis] != 0 else None
        if runs and runs[-1][1:] == (unit * step * extent, padded):
            extent *= runs.pop()[0]
        runs.append((extent, unit * step, padded))
    return runs
