"""Finds the channel shuffles, pixel shuffles and repeats that reshapes and transposes spell."""

from __future__ import annotations

import itertools

import jax.numpy as jnp
import numpy as np

from jax_blocked._layout.shapes import Dim
from jax_blocked._moves.pixel_shuffle import PixelShuffle
from jax_blocked._nn.resize import Samples
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.values.nodes import (
    has_kernels,
    joined,
    moved,
    one_hot,
    one_image,
    resampled,
    spatial_axes,
    viewed,
)
from jax_blocked._rewrite.values.view import Digit, View, merged, whole
from jax_blocked._xla.symbols import is_attribute

Found = tuple[Node, View]


def find_move(source: Node, view: View, *, of_lax: bool) -> Found | None:
    """A source that does some of the view's work, and the view that is left."""
    is_static = all(isinstance(digit.weight, int) for digit in view.digits)
    if not is_static or view.order(source.shape) is not None:
        return None
    return (
        _channel_shuffle(source, view, of_lax)
        or _depth_to_space(source, view)
        or _space_to_depth(source, view)
        or _repeat(source, view)
    )


def _channel_shuffle(source: Node, view: View, of_lax: bool) -> Found | None:
    # Where lax leaves the two digits as axes of their own, it is a plain transpose.
    flat = view if of_lax else View((merged(view.digits),))
    for outer, inner in itertools.chain(*map(itertools.pairwise, flat.axes)):
        axis, groups = outer.axis, inner.size
        if axis is None or (inner.axis, inner.weight) != (axis, outer.size):
            continue
        swapped = {outer: outer._replace(weight=groups), inner: inner._replace(weight=1)}
        rest = flat.replaced(swapped).reshaped(view.shape)
        if rest and outer.size * groups == source.shape[axis]:
            return joined([source], axis, groups), rest
    return None


def _depth_to_space(source: Node, view: View) -> Found | None:
    """Two axes are each followed by a digit of the channels."""
    shape = source.shape
    pairs = [
        d
        for d in view.axes
        if len(d) == 2 and d[0].axis is not None and d[0] == whole(d[0].axis, shape)
    ]
    for (h, i), (w, j) in itertools.permutations(pairs, 2):
        if i.axis is None or (i.axis, i.size, i.weight) != (j.axis, j.size, j.weight * j.size):
            continue
        factor, channels = i.size, shape[i.axis] // i.size**2
        if j.weight not in (1, channels):
            continue
        mode = "CRD" if j.weight == 1 else "DCR"
        changes = {
            d: d._replace(weight=d.weight // factor**2)
            for d in view.digits
            if d.axis == i.axis and mode == "CRD"
        }
        for outer, inner in (h, i), (w, j):
            changes |= {outer: outer._replace(weight=factor), inner: Digit(outer.axis, 1, factor)}
        return _pixel_shuffle(
            source, view.replaced(changes), (h, w, i), factor, mode, inverse=False
        )
    return None


def _space_to_depth(source: Node, view: View) -> Found | None:
    """One axis has all channels, and the last digits of two other axes."""
    shape = source.shape
    for digits in (digits for digits in view.axes if len(digits) == 3):
        for mode, (i, j, c) in ("DCR", digits), ("CRD", (*digits[1:], digits[0])):
            if len({i.axis, j.axis, c.axis} - {None}) < 3:
                continue
            height, width, channels = (shape[digit.axis or 0] for digit in (i, j, c))
            is_square = i.weight == j.weight == 1 and i.size == j.size
            if not is_square or (c.weight, c.size) != (1, channels) or i.size in (height, width):
                continue
            return _pixel_shuffle(
                source, _deepened(view, digits, i, j), (i, j, c), i.size, mode, inverse=True
            )
    return None


def _deepened(view: View, channels: tuple[Digit, ...], i: Digit, j: Digit) -> View:
    [c] = set(channels) - {i, j}

    def change(digit: Digit) -> Digit | None:
        if digit in channels:
            return c._replace(size=c.size * i.size * j.size) if digit == c else None
        return (
            digit._replace(weight=digit.weight // i.size)
            if digit.axis in (i.axis, j.axis)
            else digit
        )

    return view.mapped(change)


def _pixel_shuffle(
    source: Node, view: View, last: tuple[Digit, ...], factor: int, mode: str, *, inverse: bool
) -> Found:
    """`last` are digits of the height, the width and the channels."""
    axes = [digit.axis for digit in last if digit.axis is not None]
    order = [axis for axis in range(source.form.ndim) if axis not in axes] + axes
    form = source.form.transposed(order)
    *leading, h, w, c = form.shape
    sizes = (
        (h // factor, w // factor, c * factor**2)
        if inverse
        else (h * factor, w * factor, c // factor**2)
    )
    move = PixelShuffle(form, form, (-1, -3, -2), factor, mode, inverse)
    return moved(viewed(source, form), move, (*leading, *sizes)), view.renamed(order)


def _repeat(source: Node, view: View) -> Found | None:
    """A spatial axis is followed by a digit that repeats."""
    if not has_kernels(source) or not all(map(is_attribute, one_image(source.form).shape)):
        return None
    shape, samples, axes = source.shape, {}, list(view.axes)
    for index, digits in enumerate(view.axes):
        if (
            len(digits) != 2
            or digits[1].axis is not None
            or digits[0].axis not in spatial_axes(source.form)
        ):
            continue
        (axis, _, size), count = digits[0], digits[1].size
        if axis is not None and isinstance(count, int) and size == shape[axis]:
            if not (found := _repeating(size, count)):
                continue
            samples[axis] = found
            axes[index] = (Digit(axis, 1, size * count),)
    return (resampled(source, samples), View(tuple(axes))) if samples else None


def _repeating(size: Dim, count: int) -> Samples | Node | None:
    if not isinstance(size, int):
        return one_hot(lambda: jnp.arange(size * count) // count, [], (size * count, size))
    targets = np.arange(size * count)
    return Samples.of(size, size * count, targets, targets // count, np.ones(size * count))
