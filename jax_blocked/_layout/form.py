"""A layout together with the logical shape that it stores."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from functools import cached_property

from jax_blocked._layout.layout import (
    ROW_MAJOR,
    Layout,
    block_sizes,
    make_layout,
    owned_ndim,
    spread,
    stored_shape,
)
from jax_blocked._layout.shapes import Dim, Shape, bounded_axes, ceil_div, extent_of


@dataclasses.dataclass(frozen=True)
class Form:
    """Describes a whole array or, as a primitive's parameter, its trailing axes."""

    layout: Layout
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def extents(self) -> Shape:
        return tuple(map(extent_of, self.shape))

    @cached_property
    def bounded(self) -> tuple[int, ...]:
        return bounded_axes(self.shape)

    @cached_property
    def blocks(self) -> tuple[int, ...]:
        """For each axis, the product of its blocks."""
        return block_sizes(self.layout, self.ndim)

    @cached_property
    def stored_shape(self) -> Shape:
        return stored_shape(self.layout, self.extents)

    @cached_property
    def digit_axes(self) -> tuple[int, ...]:
        """For each stored axis, the logical axis that it is a digit of."""
        order, blocks = spread(self.layout, self.ndim)
        return (*order, *(axis for axis, _ in blocks))

    def digits(self, axis: int) -> list[int]:
        """The stored axes that make up a logical one, outermost first."""
        return [digit for digit, owner in enumerate(self.digit_axes) if owner == axis]

    @cached_property
    def batch_ndim(self) -> int:
        """How many leading axes are neither owned by the layout nor behind a bounded one."""
        return min((self.ndim - owned_ndim(self.layout), *self.bounded))

    @property
    def batch_shape(self) -> Shape:
        return self.shape[: self.batch_ndim]

    @property
    def count(self) -> Dim:
        """The number of elements at full extent."""
        return math.prod(self.extents)

    @property
    def is_row_major(self) -> bool:
        return self.layout == ROW_MAJOR

    @cached_property
    def has_padding(self) -> bool:
        return bool(self.bounded) or math.prod(self.stored_shape) != self.count

    @cached_property
    def padded_extents(self) -> Shape:
        return tuple(
            ceil_div(size, block) * block for size, block in zip(self.extents, self.blocks)
        )

    @property
    def at_full_extent(self) -> Form:
        return Form(self.layout, self.extents) if self.bounded else self

    def trailing(self, first: int) -> Form:
        """The form of the axes from `first` on."""
        return Form(self.layout, self.shape[first:])

    def resized(self, axis: int, size: Dim) -> Form:
        return Form(self.layout, (*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def transposed(self, permutation: Sequence[int]) -> Form:
        """The form in which the same bytes hold the transposed array."""
        moved = list(permutation).index
        order, blocks = spread(self.layout, self.ndim)
        layout = make_layout(map(moved, order), ((moved(axis), size) for axis, size in blocks))
        return Form(layout, tuple(self.shape[axis] for axis in permutation))

    def collapsed(self, axes: Collection[int]) -> Form:
        """The form with `axes` of size 1, and unblocked."""
        order, blocks = spread(self.layout, self.ndim)
        layout = make_layout(order, (block for block in blocks if block[0] not in axes))
        return Form(layout, tuple(1 if a in axes else size for a, size in enumerate(self.shape)))
