"""Recognizes `jax.image.resize`, which reads indices or matrices that it makes from nothing."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._nn.resize import Samples
from jax_blocked._rewrite.graph.facts import names_algorithm, reshards
from jax_blocked._rewrite.graph.graph import Graph, Node
from jax_blocked._rewrite.passes.constants import evaluated, known_nodes
from jax_blocked._rewrite.values.nodes import converted, one_hot
from jax_blocked._rewrite.values.value import Value
from jax_blocked._xla.symbols import at_bounds, is_attribute

# A matrix with more weights than this for each element of its longer side is no resizing.
_RESIZING_TAPS = 8


def recognize_resizing(graph: Graph) -> Graph:
    made = known_nodes(graph, from_arrays=False, from_sizes=True)
    sides = {
        node: side
        for node in graph.nodes
        for side in {"gather": [1], "dot_general": [1, 0]}.get(node.name, ())
        if node.inputs[side] in made
        and len(node.inputs[side].shape) == 2
        and len(node.inputs[1 - side].shape) > 1
        and not reshards(node, node.inputs[1 - side])
        and not names_algorithm(node)
    }
    tables = dict(zip(sides, evaluated([node.inputs[side] for node, side in sides.items()])))
    fixed = known_nodes(graph, from_arrays=False)

    def change(old: Node, node: Node) -> Node | None:
        if old not in sides:
            return None
        recognized, side = _gather if node.name == "gather" else _product, sides[old]
        return recognized(node, side, tables[old], old.inputs[side] in fixed)

    return graph.mapped(change) if sides else graph


def _gather(node: Node, _: int, indices: np.ndarray, is_fixed: bool) -> Node | None:
    """Unless the table `is_fixed`, this is its value for the greatest sizes."""
    x, numbers = node.inputs[0], node.params["dimension_numbers"]
    if len(numbers.start_index_map) != 1:
        return None
    axis, count = numbers.start_index_map[0], len(indices)
    others, size = tuple(other for other in range(len(x.shape)) if other != axis), x.shape[axis]
    along_axis = (
        numbers == lax.GatherDimensionNumbers(others, (axis,), (axis,))
        and node.params["slice_sizes"] == (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        and is_attribute(size)
    )
    if not (along_axis and count and indices.min() >= 0 and indices.max() < at_bounds(size)):
        return None
    if is_fixed and isinstance(size, int):
        samples = Samples.of(size, count, np.arange(count), indices, np.ones(count))
        return node.recognized("resample", [x], axis=axis, position=axis, samples=samples)

    def matrix(table: Node) -> Node | None:
        return one_hot(
            lambda at: at.clip(0, jnp.asarray(size - 1)), [table], (table.shape[0], size)
        )

    clips = node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
    axes = {"axis": axis, "position": axis}
    return node.recognized("resample", node.inputs, samples=matrix, **axes) if clips else None


def _product(node: Node, side: int, matrix: np.ndarray, is_fixed: bool) -> Node | None:
    x, (contracted, batch) = node.inputs[1 - side], node.params["dimension_numbers"]
    if any(batch) or len(contracted[0]) != 1 or not x.dtype == matrix.dtype == node.dtype:
        return None
    is_sparse = 0 < np.count_nonzero(matrix) <= _RESIZING_TAPS * max(matrix.shape)
    if not is_sparse or not jnp.issubdtype(matrix.dtype, jnp.floating):
        return None
    order = (1, 0) if contracted[side][0] == 0 else (0, 1)
    axes = {"axis": contracted[1 - side][0], "position": side * (len(x.shape) - 1)}
    if not is_fixed:

        def turned(table: Node) -> Node:
            return converted(Value.whole(table).transposed(order).by_lax(), np.dtype("f4"))

        return node.recognized("resample", [x, node.inputs[side]], samples=turned, **axes)
    weights = np.asarray(matrix.transpose(order), np.float32)
    rows, columns = np.nonzero(weights)
    samples = Samples.of(weights.shape[1], len(weights), rows, columns, weights[rows, columns])
    return node.recognized("resample", [x], samples=samples, **axes)
