"""An array of the program is a view of a source, which is a node in whatever layout."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR, Layout, spread
from jax_blocked._layout.shapes import Shape
from jax_blocked._layout.views import NoView, same_bytes, view_layout
from jax_blocked._nn.image import LANES, LAYOUTS
from jax_blocked._nn.lowering import KERNEL_DTYPES
from jax_blocked._rewrite.graph.graph import Node, Stored
from jax_blocked._rewrite.values.nodes import call, has_kernels, is_move, reordered, viewed
from jax_blocked._rewrite.values.shuffles import find_move
from jax_blocked._rewrite.values.view import View


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    source: Node
    view: View
    plain: Node | None = None  # The array as lax has it, if only lax's own moves lead to it.

    @staticmethod
    def whole(source: Node) -> Value:
        return Value(source, View.identity(source.shape))

    @staticmethod
    def of(x: Operand) -> Value:
        if isinstance(x, Value):
            return x
        return Value(node := dense(x), View.identity(node.shape), node)

    @cached_property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def is_blocked(self) -> bool:
        return max(self.source.form.blocks, default=1) > 1

    @property
    def is_ours(self) -> bool:
        """Whether making it takes one of our primitives."""
        return self.simplified.plain is None

    @property
    def left_to_lax(self) -> Value:
        """The same array. Slices, pads and concatenations of dense arrays are not made ours."""
        is_laxs = is_move(self.source) and not self.is_ours
        return Value.of(self.plain) if self.plain and is_laxs else self

    def viewed(self, view: View) -> Value:
        return Value(self.source, view)

    def transposed(self, permutation: Sequence[int]) -> Value:
        return self.viewed(self.view.transposed(permutation))

    def reshaped(self, shape: Shape) -> Value:
        for value in self, self.simplified:
            if view := value.view.reshaped(shape):
                return value.viewed(view)
        x = self.stored()
        with contextlib.suppress(NoView):
            return Value.whole(viewed(x, Form(view_layout(x.form, shape), shape)))
        return Value.whole(_reshaped(x, shape, ROW_MAJOR, None))

    def unviewed(self, view: View, shape: Shape) -> Value:
        """The array of `shape` that this is that view of."""
        split = self.reshaped(tuple(digit.size for digit in view.digits))
        return split.transposed(view.source_order()).reshaped(shape)

    @cached_property
    def simplified(self) -> Value:
        """The same array, with any shuffle or repeat in its view turned into a source."""
        found = find_move(self.source, self.view, of_lax=self.plain is not None)
        return Value(*found).simplified if found else self

    @cached_property
    def image(self) -> Value | None:
        """The same array as a view of a source that is stored as the kernels need, if it is so."""
        value = self.simplified
        form = value.source.form
        if form.layout in LAYOUTS.values():
            return value
        order, blocks = spread(form.layout, form.ndim)
        if [size for _, size in blocks] != [LANES]:
            return None
        [(channels, _)] = blocks
        if form.ndim - 1 - order.index(channels) not in LAYOUTS:
            return None
        axes = [*(axis for axis in order if axis != channels), channels]
        return Value(viewed(value.source, form.transposed(axes)), value.view.renamed(axes))

    @property
    def order(self) -> list[int] | None:
        """The transposition of its source that it is, if any."""
        order = self.view.order(self.source.shape)
        return order if order and tuple(self.source.shape[a] for a in order) == self.shape else None

    def untransposed(self) -> tuple[Node, list[int]]:
        """The array in its cheapest layout, but for a transposition. Moves of that can merge."""
        value = self.simplified
        if value.order and not (value.plain and is_move(value.source)):
            return value.source, value.order
        return value.stored(), list(range(len(self.shape)))

    def stored(self, layout: Layout | None = None, reason: str | None = None) -> Node:
        """The array in `layout`, or else in the cheapest one. Its padding may hold anything."""
        value = self.simplified
        source, order = value.source, value.view.order(value.source.shape)
        is_at_hand = layout is None and value.order and not is_move(source)
        if order is None or (value.plain and layout in (None, ROW_MAJOR) and not is_at_hand):
            return _reshaped(value.plain or value.by_lax(reason), self.shape, layout, reason)
        form = source.form.transposed(order)
        if layout and form.shape == self.shape and not _is_view(form, Form(layout, form.shape)):
            back = Form(layout, form.shape).transposed(np.argsort(order).tolist())
            return viewed(reordered(source, back.layout, reason), Form(layout, form.shape))
        return _reshaped(viewed(source, form), self.shape, layout, reason)

    def by_lax(self, reason: str | None = None) -> Node:
        """The dense array, with its view applied by lax."""
        sizes, moving = [digit.size for digit in self.view.digits], self.view.source_order()

        def apply_view(x: jax.Array) -> jax.Array:
            x = lax.reshape(x, [sizes[index] for index in moving])
            x = lax.broadcast_in_dim(
                lax.transpose(x, np.argsort(moving).tolist()), sizes, sorted(moving)
            )
            return lax.reshape(x, self.shape)

        x = reordered(self.source, ROW_MAJOR, reason)
        if x.shape == self.shape and self.view == View.identity(x.shape):
            return x
        return call(apply_view, [x], self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """The data of a `BlockedArray` that holds `value` in `layout`."""

    value: Value
    layout: Layout

    @cached_property
    def cleared(self) -> Node:
        x = self.value.stored(self.layout)
        return Node("clear", [x], x.aval) if x.form.has_padding else x


# What the choice of layouts holds for an array. A node is dense.
Operand = Value | Leaf | Node


def dense(x: Operand, reason: str | None = None) -> Node:
    """The array that the original program has."""
    if isinstance(x, Leaf):
        return call(lambda data: data, [x.cleared], x.cleared.form.stored_shape)
    if isinstance(x, Value):
        return x.simplified.plain or x.stored(ROW_MAJOR, reason)
    return x


def blocked(x: Operand) -> Value | None:
    """`x`, if it is blocked and has each element of its source once."""
    if not isinstance(x, Value) or not x.simplified.is_blocked:
        return None
    value = x.image or x.simplified
    return None if value.view.repeats else value


def image_of(operand: Operand, dtypes: Sequence[Any] = KERNEL_DTYPES) -> Value | None:
    """The same, if stages take its source."""
    x = blocked(operand)
    return x if x and has_kernels(x.source, dtypes) else None


def _is_view(source: Form, target: Form) -> bool:
    is_as_large = math.prod(source.stored_shape) == math.prod(target.stored_shape)
    return is_as_large and same_bytes(source, target)


def _reshaped(x: Node, shape: Shape, layout: Layout | None, reason: str | None) -> Node:
    if layout and _is_view(x.form, Form(layout, shape)):
        return viewed(x, Form(layout, shape))
    if layout is None or [n for n in shape if n != 1] == [n for n in x.shape if n != 1]:
        with contextlib.suppress(NoView):
            x = viewed(x, Form(view_layout(x.form, shape), shape))
            return reordered(x, layout or x.form.layout, reason)
    return Node("regroup", [x], Stored(Form(layout or ROW_MAJOR, shape), x.dtype), reason=reason)
