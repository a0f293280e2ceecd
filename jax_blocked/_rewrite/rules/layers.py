"""Rules for pools, layer norms and resizing."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax_blocked._nn.norms import LayerNorm
from jax_blocked._nn.pool import MaxPool, SumPool
from jax_blocked._nn.window import LARGEST_OPTION, Window
from jax_blocked._rewrite.graph.facts import plain_numbers
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.rules.costs import MOST_POOL_TAPS
from jax_blocked._rewrite.rules.table import rule
from jax_blocked._rewrite.values.nodes import (
    batch_of,
    call,
    converted,
    one_image,
    reordered,
    resampled,
    spatial_axes,
    staged,
    summed,
)
from jax_blocked._rewrite.values.value import Operand, Value, dense, image_of
from jax_blocked._rewrite.values.view import Digit
from jax_blocked._xla.symbols import at_bounds, has_run_time, is_attribute


def window_of(*fields: Sequence[Any], padding: Sequence[Any]) -> Window | None:
    """None if the kernels do not take it."""
    window = Window(*map(plain_numbers, fields), tuple(map(plain_numbers, padding)))  # type: ignore[call-arg]
    numbers = (*window.fields["window"], *(size for size in window.size if isinstance(size, int)))
    fits = all(is_attribute(n) and abs(at_bounds(n)) <= LARGEST_OPTION for n in numbers)
    steps = window.shape, window.strides, window.dilation, window.input_dilation
    return window if fits and not has_run_time(*steps) else None


def _window_sums(x: Node, window: Window) -> Node:
    batch, is_large = batch_of(x.form), math.prod(window.shape) > MOST_POOL_TAPS
    whole = dataclasses.replace(
        Window.pointwise(window.size), shape=window.size, strides=window.strides
    )
    if is_large and window == whole:
        shape = *batch, *window.result_size, x.shape[-1]
        sums = call(lambda data: data.reshape(shape), [summed(x, by_example=True)], shape)
        return reordered(converted(sums, x.dtype), x.form.layout)
    for part in window.by_axis if is_large else [window]:
        x = staged(SumPool(part, x.shape[-1]), x, batch=batch)
    return x


@rule("reduce_window_max", "reduce_window_sum")
def _pool(node: Node, operand: Operand) -> Value | None:
    x, params = image_of(operand), node.params
    if x is None or set(params["base_dilation"]) != {1} or 0 in node.shape:
        return None
    form, spatial, still = x.source.form, spatial_axes(x.source.form), (1, 1, 1, (0, 0))
    names = "window_dimensions", "window_strides", "window_dilation", "padding"
    steps = list(zip(*(params[name] for name in names)))
    moving: Any = {
        a: x.view.source_axis(a, form.shape) for a, step in enumerate(steps) if step != still
    }
    # Of equal maxima the first gets the gradient, so the axes must keep their order.
    if list(moving.values()) != [axis for axis in spatial if axis in moving.values()]:
        return None
    by_source = {source: steps[axis] for axis, source in moving.items()}
    *fields, padding = zip(*(by_source.get(axis, still) for axis in spatial))
    window = window_of(one_image(form).shape[:-1], *fields, (1,) * len(spatial), padding=padding)
    if window is None:
        return None
    view = x.view
    for axis, source in moving.items():
        view = view.exchanged(axis, axis, Digit(source, 1, node.shape[axis]))
    if node.name == "reduce_window_sum":
        return Value(_window_sums(x.source, window), view)
    return Value(staged(MaxPool(window, form.shape[-1]), x.source, batch=batch_of(form)), view)


@rule("layer_norm")
def _layer_norm(node: Node, operand: Operand) -> Value | None:
    x, params = image_of(operand), node.params
    if x is None or x.view.source_axis(params["axis"], x.source.shape) != len(x.source.shape) - 1:
        return None
    op = LayerNorm(one_image(x.source.form), params["epsilon"], params["centered"])
    return Value(staged(op, x.source, batch=batch_of(x.source.form)), x.view)


@rule("resample")
def _resample(node: Node, operand: Operand, *table: Operand) -> Value | None:
    """Along `axis`, which becomes the result's axis `position`. `samples` may be a function of a
    table, which gives their matrix."""
    x, axis, samples = image_of(operand), node.params["axis"], node.params["samples"]
    if x is None or not all(map(is_attribute, one_image(x.source.form).shape)):
        return None
    source, position = x.view.source_axis(axis, x.source.shape), node.params["position"]
    samples = samples(*map(dense, table)) if table else samples
    if source is None or source not in spatial_axes(x.source.form) or not samples:
        return None
    view = x.view.exchanged(axis, position, Digit(source, 1, node.shape[position]))
    return Value(resampled(x.source, {source: samples}), view)
