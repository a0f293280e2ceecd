"""How a convolution's or a pool's window slides, and the options that say so."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from jax_blocked._layout.arguments import as_int, as_items
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.shapes import ceil_div

_LARGEST_OPTION = 2**28

Pair = tuple[Any, Any]


def as_count(value: Any, what: str, least: int = 1) -> int:
    count = as_int(value, what)
    if not least <= count <= _LARGEST_OPTION:
        raise ShapeError(f"{what} must be between {least} and {_LARGEST_OPTION}, got {count}")
    return count


def _two(value: Any, what: str) -> Pair:
    items = as_items(value, what)
    if len(items) == 1 and items[0] is value:
        return value, value
    if len(items) != 2:
        raise ShapeError(f"{what} must be an int or have two entries, got {value!r}")
    return items[0], items[1]


def as_pair(value: Any, what: str, least: int = 1) -> Pair:
    first, second = _two(value, what)
    return as_count(first, what, least), as_count(second, what, least)


def as_steps(value: Any, what: str) -> Pair:
    return as_pair(1 if value is None else value, what)


def as_padding(padding: Any, operation: str) -> str | tuple[Pair, Pair]:
    what = f"{operation}: padding"
    if not isinstance(padding, str):
        rows, cols = _two(padding, what)
        return as_pair(rows, what, least=0), as_pair(cols, what, least=0)
    if padding.strip().upper() not in ("SAME", "VALID"):
        raise ShapeError(
            f"{what} must be 'SAME', 'VALID', an int or a (low, high) pair for each spatial axis, "
            f"got {padding!r}"
        )
    return padding.strip().upper()


@dataclasses.dataclass(frozen=True)
class Window:
    """How a window slides over an image of `size`. Each field has an entry for H and for W."""

    size: Pair
    shape: Pair
    strides: Pair
    dilation: Pair
    padding: tuple[Pair, Pair]

    @property
    def result_size(self) -> Pair:
        height, width = (
            jax.core.max_dim((size + low + high - reach) // stride + 1, 0)
            for size, reach, stride, (low, high) in zip(
                self.size, self.reach, self.strides, self.padding
            )
        )
        return height, width

    @property
    def reach(self) -> Pair:
        """How far each window extends."""
        height, width = ((taps - 1) * step + 1 for taps, step in zip(self.shape, self.dilation))
        return height, width

    @property
    def encoded(self) -> tuple[Any, ...]:
        return (*self.shape, *self.strides, *self.dilation, *self.padding[0], *self.padding[1])


def as_window(
    form: Form, shape: Pair, strides: Any, dilation: Any, padding: Any, operation: str
) -> Window:
    size = form.shape[-3], form.shape[-2]
    strides = as_steps(strides, f"{operation}: strides")
    dilation = as_steps(dilation, f"{operation}: dilation")
    padding = as_padding(padding, operation)
    if padding == "VALID":
        padding = (0, 0), (0, 0)
    elif padding == "SAME":
        padding = tuple(map(_same_padding, size, shape, strides, dilation))
    return Window(size, shape, strides, dilation, padding)


def _same_padding(size: Any, taps: int, stride: int, dilation: int) -> Pair:
    reach = (ceil_div(size, stride) - 1) * stride + (taps - 1) * dilation + 1
    total = jax.core.max_dim(reach - size, 0)
    return total // 2, total - total // 2
