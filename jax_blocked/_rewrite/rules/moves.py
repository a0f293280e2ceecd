"""Rules for moves, lax's and our own. Reshapes, transposes and broadcasts only change a view."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_blocked._layout.form import Form
from jax_blocked._layout.indexing import Range
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._layout.limits import MAX_OWNED_AXES, MAX_PARTS
from jax_blocked._layout.shapes import Shape
from jax_blocked._moves.convert import Convert
from jax_blocked._moves.permute import Permute
from jax_blocked._moves.pixel_shuffle import PixelShuffle
from jax_blocked._moves.reorder import Reorder
from jax_blocked._moves.reshape import Reshape
from jax_blocked._moves.slice import Slice
from jax_blocked._rewrite.graph.facts import constant, plain_numbers, reshards
from jax_blocked._rewrite.graph.graph import Node, Stored
from jax_blocked._rewrite.rules.quantizing import quantized_by_move
from jax_blocked._rewrite.rules.table import rule
from jax_blocked._rewrite.values.nodes import call, cut, joined, moved, sliced
from jax_blocked._rewrite.values.value import Leaf, Operand, Value, dense
from jax_blocked._xla.symbols import has_run_time, is_never_negative


def _is_movable(node: Node) -> bool:
    return all(
        0 not in x.shape
        and len(x.shape) <= MAX_OWNED_AXES // 2
        and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)
        for x in (node, *node.inputs)
        if x.aval is not None
    )


def _move_of_lax(*names: str, is_view: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Registers a function of `Value`s. Unless an operand is ours, lax's result is kept too."""

    def register(describe: Callable[..., Any]) -> None:
        @rule(*names)
        def _(node: Node, *operands: Operand) -> Any:
            if not _is_movable(node):
                return None
            values = list(map(Value.of, operands))
            if node.params.get("sharding") and values[0].is_ours and reshards(node, node.inputs[0]):
                return None
            if any(value.plain is None if is_view else value.is_ours for value in values):
                return describe(node, *values)
            if node.name == "reshape" and values[0].view.reshaped(node.shape) is None:
                return None
            found, plain = describe(node, *values), node.on([x.plain for x in values if x.plain])
            if not isinstance(found, list):
                return found and dataclasses.replace(found, plain=plain)
            types = (Stored(Form(ROW_MAJOR, x.shape), x.source.dtype) for x in found)
            parts = map(plain.result, itertools.count(), types)
            return [dataclasses.replace(x, plain=part) for x, part in zip(found, parts)]

    return register


@_move_of_lax("reshape", "squeeze", is_view=True)
def _reshape(node: Node, x: Value) -> Value | None:
    transposes = node.name == "reshape" and node.params["dimensions"] is not None
    return None if transposes else x.reshaped(node.shape)


@_move_of_lax("transpose", is_view=True)
def _transpose(node: Node, x: Value) -> Value:
    return x.transposed(node.params["permutation"])


@_move_of_lax("broadcast_in_dim", is_view=True)
def _broadcast(node: Node, x: Value) -> Value:
    return x.viewed(x.view.broadcast(node.shape, node.params["broadcast_dimensions"]))


@_move_of_lax("tile", is_view=True)
def _tile(node: Node, x: Value) -> Value:
    shape = [size for pair in zip(node.params["reps"], x.shape) for size in pair]
    return x.viewed(x.view.broadcast(tuple(shape), range(1, len(shape), 2))).reshaped(node.shape)


@_move_of_lax("slice")
def _slice(node: Node, x: Value) -> Value:
    steps = node.params["strides"] or itertools.repeat(1)
    return _copied(x, list(map(Range, node.shape, node.params["start_indices"], steps)), node.shape)


@_move_of_lax("rev")
def _reverse(node: Node, x: Value) -> Value:
    axes = node.params["dimensions"]
    ranges = [Range(n, n - 1, -1) if axis in axes else Range(n) for axis, n in enumerate(x.shape)]
    return _copied(x, ranges, x.shape)


@_move_of_lax("pad")
def _pad(node: Node, x: Value, _: Value) -> Value | None:
    fill, widths = constant(node.inputs[1]), node.params["padding_config"]
    numbers = plain_numbers(list(itertools.chain(*widths)))
    adds = all(map(is_never_negative, numbers)) and not has_run_time(numbers[2::3])
    if not adds or fill != 0 or np.signbit(np.float32(fill)):
        return None
    ranges = [Range(n, 0, 1, low, gap + 1) for n, (low, _, gap) in zip(x.shape, widths)]
    return _copied(x, ranges, node.shape)


@_move_of_lax("concatenate")
def _concatenate(node: Node, *parts: Value) -> Value | None:
    return _joined(parts, node.params["dimension"]) if len(parts) <= MAX_PARTS else None


@_move_of_lax("stack")
def _stack(node: Node, *parts: Value) -> Value | None:
    axis, shape = node.params["axis"], parts[0].shape
    if len(parts) > MAX_PARTS or not shape:
        return None
    # The new axis starts as the outer digit of a neighbour, which is a concatenation.
    along = min(axis, len(shape) - 1)
    grid = _joined(parts, along).reshaped((*shape[:along], len(parts), *shape[along:]))
    return grid if along == axis else grid.transposed([*range(along), axis, along])


@_move_of_lax("split")
def _split(node: Node, x: Value) -> list[Value] | None:
    sizes = node.params["sizes"]
    fits = 0 not in sizes and len(sizes) <= MAX_PARTS
    return _cut(x, node.params["axis"], sizes) if fits else None


def _copied(x: Value, ranges: Sequence[Range], shape: Shape) -> Value:
    """A slice or a pad."""
    source, order = x.untransposed()
    back = np.argsort(order)
    taken = tuple(Range(*plain_numbers(ranges[axis])) for axis in back)
    return Value.whole(sliced(source, taken, tuple(shape[a] for a in back))).transposed(order)


def _joined(parts: Sequence[Value], axis: int) -> Value:
    leader, order = next((x for x in parts if x.simplified.is_blocked), parts[0]).untransposed()
    back, reason = np.argsort(order).tolist(), "concatenate needs one layout"
    stored = [x.left_to_lax.transposed(back).stored(leader.form.layout, reason) for x in parts]
    return Value.whole(joined(stored, order[axis])).transposed(order)


def _cut(x: Value, axis: int, sizes: Sequence[Any]) -> list[Value]:
    source, order = x.untransposed()
    return [
        Value.whole(part).transposed(order)
        for part in cut(source, order[axis], plain_numbers(sizes))
    ]


def _shuffled(x: Value, axis: int, groups: int) -> Value:
    shape = x.shape
    grid = x.reshaped((*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :]))
    order = [*range(axis), axis + 1, axis, *range(axis + 2, len(shape) + 1)]
    return grid.transposed(order).reshaped(shape)


def _held(data: Operand, node: Node, form: Form) -> Value:
    """The array that `data`, the value of `node`, stores as `form`."""
    if form.is_row_major:
        return Value.of(data)
    if isinstance(data, Leaf):  # `transpose` changes only the form.
        held = Form(data.layout, data.value.shape)
        order = [axis for _, axis in sorted(set(zip(form.digit_axes, held.digit_axes)))]
        if sorted(order) == list(range(held.ndim)) and held.transposed(order) == form:
            x = data.value if len(node.users) == 1 else Value.whole(data.cleared)
            return x.transposed(order) if held != form else x
    return Value.whole(call(lambda stored: stored, [dense(data)], form))


@rule("move")
def _our_move(node: Node, *operands: Operand) -> Any:
    move = node.params["move"]
    if node.params["portable"] or not _is_movable(node):
        return None
    batch = move.batch_shape(node.inputs[0].aval)
    sources, targets = (
        [Form(f.layout, batch + f.shape) for f in side] for side in (move.sources, move.targets)
    )
    if any(f.bounded or f.count == 0 or f.ndim > MAX_OWNED_AXES // 2 for f in sources + targets):
        return None
    (x, *others), shape = map(_held, operands, node.inputs, sources), targets[0].shape
    match move:
        case Reorder():
            results = [x]
        case Reshape() if move.passes and x.view.reshaped(shape) is None:
            return node.on([x.stored(sources[0].layout)])
        case Reshape():
            results = [x.reshaped(shape)]
        case Permute():
            axis = len(batch) + move.axis
            x = _joined([x, *others], axis) if others else x
            x = _shuffled(x, axis, x.shape[axis] // move.groups if move.inverse else move.groups)
            results = _cut(x, axis, move.target_sizes) if len(targets) > 1 else [x]
        case Slice():
            results = [_copied(x, [*map(Range, batch), *move.ranges], shape)]
        case PixelShuffle() | Convert():
            tables = list(map(dense, operands[1:]))
            fused = quantized_by_move(move, x, tables)
            results = [fused or Value.whole(moved(x.stored(), move, shape, *tables))]
        case _:
            return None
    leaves = [x if form.is_row_major else Leaf(x, form.layout) for x, form in zip(results, targets)]
    return leaves if node.aval is None else leaves[0]
