"""Rules for gathers and scatters, whose indices are in range or not by the run-time sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.shapes import Shape
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.sizes.evaluation import Evaluation, bound, refuse
from jax_blocked._rewrite.sizes.indices import fitted
from jax_blocked._rewrite.sizes.moves import as_index, on_cleared
from jax_blocked._xla.symbols import is_run_time, room_for

_Mode = lax.GatherScatterMode


def _with_margins(x: jax.Array, shape: Shape, window: Shape) -> jax.Array:
    """Room for a window at its full extent, wherever it may start."""
    sides = zip(x.shape, shape, window, room_for(window))
    return fitted(x, tuple(n + more * (is_run_time(w) and w != dim) for n, dim, w, more in sides))


def _in_range(
    at: Evaluation, indices: jax.Array, shape: Shape, window: Shape, axes: Sequence[int]
) -> tuple[jax.Array, jax.Array]:
    """The indices clamped, and whether each vector of them was in range."""
    last = jnp.array([at.size(shape[a]) - at.size(window[a]) for a in axes], jnp.int32)
    indices = as_index(indices)
    last = jnp.broadcast_to(last, indices.shape)
    is_valid = ((indices >= 0) & (indices <= last)).all(-1, keepdims=True)
    return jnp.clip(indices, 0, jnp.maximum(last, 0)), is_valid


@on_cleared("gather")
def _gather(node: Node, at: Evaluation, x: jax.Array, indices: jax.Array) -> jax.Array:
    shape, window = node.inputs[0].shape, node.params["slice_sizes"]
    axes = node.params["dimension_numbers"].start_index_map
    if any(is_run_time(shape[axis]) or is_run_time(window[axis]) for axis in axes):
        indices, is_valid = _in_range(at, indices, shape, window, axes)
        if node.params["mode"] == _Mode.FILL_OR_DROP:
            indices = jnp.where(is_valid, indices, -1)
    promises = {"unique_indices": False, "indices_are_sorted": False}
    x = _with_margins(x, shape, window)
    return bound(node, x, indices, slice_sizes=room_for(window), **promises)


@on_cleared(*(f"scatter{way}" for way in ("", "-add", "-sub", "-mul", "-min", "-max")))
def _scatter(node: Node, at: Evaluation, x: jax.Array, indices: jax.Array, new: Any) -> jax.Array:
    numbers, (shape, places, updates) = (
        node.params["dimension_numbers"],
        (y.shape for y in node.inputs),
    )
    spans = iter(updates[axis] for axis in numbers.update_window_dims)
    single = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    window = tuple(1 if axis in single else next(spans) for axis in range(x.ndim))
    indices, is_valid = _in_range(at, indices, shape, window, numbers.scatter_dims_to_operand_dims)
    is_valid = at.present(places) & (is_valid | (node.params["mode"] == _Mode.CLIP))
    indices, x = jnp.where(is_valid, indices, -1), _with_margins(x, shape, window)
    y = bound(node, x, indices, new, mode=_Mode.FILL_OR_DROP, indices_are_sorted=False)
    if x.shape == room_for(shape) or node.name in ("scatter-add", "scatter-sub"):
        return y
    # What is absent of a window has been written over elements that are present.
    batch = numbers.scatter_indices_batching_dims
    if any(size != 1 for axis, size in enumerate(places[:-1]) if axis not in batch):
        refuse(node, "has no rule for several windows that each cover part of a run-time size.")
    ones = jnp.broadcast_to(at.present(updates), new.shape).astype(jnp.int32)
    hits = lax.scatter_add(jnp.zeros(x.shape, jnp.int32), indices, ones, numbers, mode="drop")
    return jnp.where(hits > 0, y, x)
