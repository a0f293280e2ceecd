"""The nodes of a graph whose layouts have been chosen. `emit` knows how to run each."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_blocked._layout.form import Form
from jax_blocked._layout.indexing import Range
from jax_blocked._layout.layout import ROW_MAJOR, Layout
from jax_blocked._layout.shapes import Shape
from jax_blocked._moves.movement import SameRank
from jax_blocked._moves.slice import Slice
from jax_blocked._nn.image import LAYOUTS, image_form
from jax_blocked._nn.integer_conv import IntegerConv
from jax_blocked._nn.lowering import KERNEL_DTYPES
from jax_blocked._nn.operation import Operation
from jax_blocked._nn.resize import Matrix, Resample, Samples, unchanged
from jax_blocked._nn.stages import Note, Stage
from jax_blocked._rewrite.graph.graph import Node, Stored
from jax_blocked._xla.symbols import room_for

_LARGEST_MATRIX = 1 << 20
_RANKS = {layout: rank for rank, layout in LAYOUTS.items()}


def has_kernels(x: Node, dtypes: Sequence[Any] = KERNEL_DTYPES) -> bool:
    """Whether it has batch axes, spatial ones and channels, stored as stages take them."""
    return x.form.layout in _RANKS and x.dtype in dtypes and isinstance(x.shape[-1], int)


def spatial_axes(form: Form) -> range:
    return range(form.ndim - 1 - _RANKS[form.layout], form.ndim - 1)


def one_image(form: Form) -> Form:
    return form.trailing(spatial_axes(form).start)


def batch_of(form: Form) -> Shape:
    return form.shape[: spatial_axes(form).start]


def call(
    function: Callable[..., Any], inputs: Sequence[Node], form: Form | Shape, dtype: Any = None
) -> Node:
    """Any function of the stored arrays. A shape stands for its row-major form."""
    form = form if isinstance(form, Form) else Form(ROW_MAJOR, tuple(form))
    return Node("call", inputs, Stored(form, dtype or inputs[0].dtype), function=function)


def known_array(value: np.ndarray) -> Node:
    return Node("constant", [], Stored(Form(ROW_MAJOR, value.shape), value.dtype), {"value": value})


def converted(x: Node, dtype: Any) -> Node:
    return x if x.dtype == dtype else call(lambda data: data.astype(dtype), [x], x.form, dtype)


def unwidened(x: Node) -> Node:
    """Kernels widen as they read."""
    return x.inputs[0] if x.name == "widen" else x


def viewed(x: Node, form: Form) -> Node:
    """The same bytes, with the same padding."""
    x = x.inputs[0] if x.name == "view" else x
    return x if x.form == form else Node("view", [x], Stored(form, x.dtype))


def reordered(x: Node, layout: Layout, reason: str | None = None) -> Node:
    target = Stored(Form(layout, x.shape), x.dtype)
    return x if x.form.layout == layout else Node("reorder", [x], target, reason=reason)


def moved(x: Node, move: SameRank, shape: Shape, *tables: Node) -> Node:
    """By a move that can read any layout and write any other. Its own forms do not count."""
    target = Stored(Form(x.form.layout, tuple(shape)), move.result_dtype(x.dtype))
    return Node("move", [x, *tables], target, {"move": move})


def sliced(x: Node, ranges: tuple[Range, ...], shape: Shape) -> Node:
    """A slice or a pad. It takes in an earlier one at once, for a convolution to absorb."""
    if x.name == "move" and isinstance(first := x.params["move"], Slice):
        both: Any = tuple(map(_composed, first.ranges, ranges, x.shape))
        x, ranges = (x.inputs[0], both) if all(both) else (x, ranges)
    is_whole = shape == x.shape and ranges == tuple(map(Range, shape))
    return x if is_whole else moved(x, Slice(x.form, x.form, ranges), shape)


def _composed(first: Range, second: Range, between: Any) -> Range | None:
    """The elements that both copy, if they are evenly spaced and there are any."""
    if first == Range(between) or second == Range(between):
        return second if first == Range(between) else first
    if not all(isinstance(n, int) for n in (*first, *second)):
        return None
    steps = np.arange(second.length)
    index, rest = np.divmod(
        second.source_start + steps * second.source_step - first.target_start, first.target_step
    )
    kept = (rest == 0) & (index >= 0) & (index < first.length)
    sources = (first.source_start + index[kept] * first.source_step).tolist()
    targets = (second.target_start + steps[kept] * second.target_step).tolist()
    if len(sources) < 2:
        return Range(1, sources[0], 1, targets[0]) if sources else None
    return Range(
        len(sources), sources[0], sources[1] - sources[0], targets[0], targets[1] - targets[0]
    )


def joined(parts: Sequence[Node], axis: int, groups: int = 1) -> Node:
    """Parts of one layout, concatenated along `axis` and then shuffled."""
    form = parts[0].form.resized(axis, sum(part.shape[axis] for part in parts))
    return Node("join", parts, Stored(form, parts[0].dtype), {"axis": axis, "groups": groups})


def cut(x: Node, axis: int, sizes: Sequence[Any]) -> list[Node]:
    whole = Node("cut", [x], None, {"axis": axis, "groups": 1, "sizes": tuple(sizes)})
    return [whole.result(i, Stored(x.form.resized(axis, n), x.dtype)) for i, n in enumerate(sizes)]


def is_move(x: Node) -> bool:
    return x.name in ("move", "join") or (x.name == "result" and x.inputs[0].name == "cut")


def staged(
    op: Operation,
    x: Node,
    *weights: Node,
    batch: Shape,
    absorbed: tuple[str, ...] = (),
    dtype: Any = None,
) -> Node:
    *size, channels = op.results[0].form.shape
    form = image_form(tuple(size), channels, tuple(batch))
    stage = Stage(op, note=Note(None, absorbed), dtype=dtype)
    return Node(
        "stages",
        [x, *weights],
        Stored(form, x.dtype if dtype is None else dtype),
        {"stages": (stage,)},
    )


def is_integer_conv(x: Node) -> bool:
    return x.name == "stages" and isinstance(x.params["stages"][0].op, IntegerConv)


def giving(x: Node, dtype: Any) -> Node:
    """Stages, with this type for their result."""
    *before, last = x.params["stages"]
    stages = *before, dataclasses.replace(last, dtype=np.dtype(dtype))
    return x.but(aval=x.aval._replace(dtype=np.dtype(dtype)), params={"stages": stages})


def resampled(x: Node, samples: Mapping[int, Samples | Node]) -> Node:
    """A node is the matrix of an axis, from its positions to the result's."""
    given = [samples.get(axis) or unchanged(x.shape[axis]) for axis in spatial_axes(x.form)]
    axes = tuple(Matrix(*m.shape[::-1]) if isinstance(m, Node) else m for m in given)
    matrices = (m for m in given if isinstance(m, Node))
    return staged(Resample(axes, x.shape[-1]), x, *matrices, batch=batch_of(x.form))


def one_hot(sources: Callable[..., Any], inputs: Sequence[Node], shape: Shape) -> Node | None:
    """The matrix that takes the positions `sources(*inputs)`, unless it would be too large."""

    def matrix(*arrays: Any) -> jax.Array:
        return jax.nn.one_hot(sources(*arrays).ravel(), shape[1], dtype=np.float32)

    fits = math.prod(room_for(shape)) <= _LARGEST_MATRIX
    return call(matrix, inputs, shape, np.dtype("f4")) if fits else None


def summed(x: Node, *, by_example: bool) -> Node:
    """Each channel's sum over the pixels, and perhaps the examples, in f32."""
    rows = batch_of(x.form) * by_example
    return Node(
        "sums", [unwidened(x)], Stored(Form(ROW_MAJOR, (*rows, x.shape[-1])), np.dtype("f4"))
    )
