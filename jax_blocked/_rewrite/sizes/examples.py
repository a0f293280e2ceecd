"""Finds where a program mixes its examples, from its traces for two sizes of the batch."""

from __future__ import annotations

import itertools
import math
from typing import Any

import jax
import numpy as np

from jax_blocked._layout.shapes import Dim, Shape
from jax_blocked._rewrite.graph.facts import constant, is_known
from jax_blocked._rewrite.graph.graph import Graph, Node, ordered
from jax_blocked._rewrite.graph.jaxprs import graph_of
from jax_blocked._rewrite.sizes.evaluation import RULES, dims_in
from jax_blocked._xla.jaxprs import count_unsliced, opened, programs_in
from jax_blocked._xla.symbols import has_run_time

_OPAQUE = "random_bits", "random_split", "custom_vjp_call"
_VIEWS = "broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "convert_element_type"
# These work on the last two axes.
_MATRICES = "cholesky", "eigh", "lu", "lu_pivots_to_permutation", "qr", "svd", "triangular_solve"
_NUMBERS = "dim", "length", "y", "k"  # Parameters that are no shape.
_APART = "reorder", "convert", "clearpadding"  # Of our moves, along any axis.
# The parameter that lists the axes which each works along, and keeps.
_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"),
    "sort": "dimension",
    "rev": "dimensions",
}

_Array = tuple[Shape, list[int]]  # With the axes that grow with the batch.


def _array(aval: Any, larger: Any) -> _Array:
    shape, other = (getattr(x, "shape", ()) for x in (aval, larger))
    return shape, [a for a, (n, m) in enumerate(itertools.zip_longest(shape, other)) if n != m]


class Examples:
    """`jaxpr` is for a `batch` of examples, and `larger` for one more."""

    def __init__(self, jaxpr: Any, larger: Any, batch: int) -> None:
        # For an axis that they are merged into, how many of its elements lie between two examples.
        self._batch, self._steps = batch, dict[Dim, Dim]({batch: 1})
        self.mixing: Node | None = None  # The first that does.
        # Whether it draws for the whole batch, or has a backward rule, which might mix them.
        self.is_opaque = False
        graph, other = graph_of(jaxpr), graph_of(larger)
        self._check(graph, other)
        # Where each result has them.
        self.axes = tuple(
            map(self._axis, graph.outputs, other.outputs, itertools.repeat(_varying(graph)))
        )

    def _found(self, node: Node) -> None:
        while node.equation is None and (near := node.inputs or list(filter(None, node.users))):
            node = near[0]
        self.mixing = self.mixing or node

    def _check(self, graph: Graph, larger: Graph) -> None:
        counting: set[Node] = set()  # What follows from the number of examples.

        def counts(node: Node, other: Node) -> bool:
            return (node.inputs[0] if node.name == "result" else node) in counting or not _is_same(
                node, other
            )

        # A graph has each number once, so constants are compared where they are read.
        steps = ([x for x in each.nodes if x.equation] for each in (graph, larger))
        for node, other in itertools.zip_longest(*steps):
            if not (node and other) or (node.name, len(node.inputs)) != (
                other.name,
                len(other.inputs),
            ):
                return self._found(node or other)
            programs = (
                [] if node.name.startswith(("reduce", "scatter")) else programs_in(node.equation)
            )
            for pair in zip(programs, programs_in(other.equation)):
                self._check(*map(graph_of, pair))
            operands = [_array(x.aval, y.aval) for x, y in zip(node.inputs, other.inputs)]
            results = [
                _array(x.aval, y.aval)
                for x, y in zip(node.equation.outvars, other.equation.outvars)
            ]
            reads = list(map(counts, node.inputs, other.inputs))
            # So JAX wraps an index that may be negative.
            if node.name == "select_n" and (which := constant(node.inputs[0])) is not None:
                reads = [reads[1 + int(which)]]
            is_counting = any(reads) or any(
                node.params.get(n) != other.params.get(n) for n in _NUMBERS
            )
            has_examples = any(axes for _, axes in operands + results)
            self.is_opaque |= has_examples and node.name in _OPAQUE
            if node.name == "iota" and results[0][1] == [node.params["dimension"]]:
                counting.add(node)
            elif not has_examples or (
                is_counting and (node.name == "concatenate" or _is_made(node))
            ):
                counting.update([node] * is_counting)
            elif _takes_own_rows(node, operands, results, reads, counting) or _maps_rows(
                node, operands, results, reads
            ):
                continue
            elif is_counting or not (programs or self._keeps_apart(node, operands, results)):
                self._found(node)
        for node, other in zip(graph.outputs, larger.outputs):
            if counts(node, other):
                self._found(node)

    def _axis(self, node: Node, other: Node, varying: set[Node]) -> int | None:
        """A result has the examples before its run-time axes, or else is the same for all."""
        shape, axes = _array(node.aval, other.aval)
        if len(axes) == 1 and shape[axes[0]] == self._batch and not has_run_time(shape[: axes[0]]):
            return axes[0]
        if axes or node in varying:
            self._found(node)
        return None

    def _keeps_apart(self, node: Node, operands: list[_Array], results: list[_Array]) -> bool:
        if any(len(axes) > 1 for _, axes in operands) or {len(axes) for _, axes in results} != {1}:
            return False
        shape, [axis] = results[0]
        if move := node.params.get("move"):
            return move.name in _APART or operands[0][1] < [
                len(move.batch_shape(node.inputs[0].aval))
            ]
        if node.name not in RULES:
            return (
                node.name in _MATRICES
                and all(x[1] == [0] for x in operands)
                and len(operands[0][0]) > 2 - ("pivots" in node.name)
            )
        if node.name == "reshape":
            return not node.params["dimensions"] and self._merges(operands[0], results[0])
        given = [x[a] for x, axes in operands for a in axes] or [shape[axis]]
        return shape[axis] in given and not _works_along(node, axis, operands)

    def _merges(self, before: _Array, after: _Array) -> bool:
        (old, [a]), (new, [b]) = before, after
        between = self._steps.get(old[a], 1) * math.prod(old[a + 1 :])
        step, rest = divmod(between, math.prod(new[b + 1 :]) or 1)
        fits = rest == 0 and (between == 0 or new[b] % (step * self._batch) == 0)
        return fits and (between == 0 or self._steps.setdefault(new[b], step) == step)


def outline(jaxpr: Any) -> list[Any]:
    """What a program computes, without what JAX spells otherwise for a batch of one."""
    found: list[Any] = []
    for node in graph_of(jaxpr).nodes:
        if node.equation and node.name not in _VIEWS:
            found += [node.name, *map(outline, programs_in(node.equation))]
            found += [repr(n) for n in map(constant, node.inputs) if isinstance(n, np.floating)]
    return found


def _maps_rows(node: Node, operands: list[_Array], results: list[_Array], reads: Any) -> bool:
    """As `lax.map` over the batch does."""
    if node.name != "scan" or any(reads) or any(axes != [0] for _, axes in results):
        return False
    body = opened(node.params["jaxpr"])
    whole = count_unsliced(node.equation.invars, body.invars)
    is_sliced = all(axes == [0] * (i >= whole) for i, (_, axes) in enumerate(operands))
    return is_sliced and count_unsliced(node.equation.outvars, body.outvars) == 0


def _value(node: Node) -> Any:
    return node.function(*map(_value, node.inputs)) if node.equation else node.params["value"]


def _is_made(node: Node) -> bool:
    """Whether it follows from numbers alone."""
    return all(is_known(x) or (x.equation and not dims_in(x.equation)) for x in ordered([node]))


def _takes_own_rows(
    node: Node, operands: list[_Array], results: list[_Array], reads: Any, counting: set[Node]
) -> bool:
    """As `x[jnp.arange(len(x)), positions]` does."""
    if (
        node.name != "gather"
        or reads != [False, True]
        or [x[1] for x in operands + results] != [[0]] * 3
    ):
        return False
    indices = node.inputs[1]
    first = indices.inputs[0] if indices.name == "concatenate" else indices
    others = indices.inputs[1:] if first is not indices else []
    is_first = node.params["dimension_numbers"].start_index_map[0] == 0
    if not is_first or not _is_made(first) or any(x in counting for x in others):
        return False
    with jax.core.eval_context():
        rows = np.asarray(_value(first))
    return bool((np.arange(len(rows)) == rows[..., 0].T).all())


def _varying(graph: Graph) -> set[Node]:
    """What depends on the run-time sizes."""
    found: set[Node] = set()
    for node in graph.nodes:
        own = (
            dims_in(node.equation)
            if node.equation
            else has_run_time(getattr(node.aval, "shape", ()))
        )
        if own or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _is_same(node: Node, other: Node) -> bool:
    """Whether constants are equal, but for more copies of one example's."""
    if "constant" not in (node.name, other.name) or node.name != other.name:
        return (node.name == "constant") == (other.name == "constant")
    values = [x.params.get("value") for x in (node, other)]
    if values[0] is values[1] or any(isinstance(x, jax.core.Tracer) for x in values):
        return node.shape == other.shape
    first, second = map(np.asarray, values)
    one = first[tuple(slice(1 if n != m else None) for n, m in zip(first.shape, second.shape))]
    return all(np.broadcast_to(one, x.shape).tobytes() == x.tobytes() for x in (first, second))


def _works_along(node: Node, axis: int, operands: list[_Array]) -> bool:
    """Whether it does so along that axis of its result, although the size stays."""
    params, (shape, first) = node.params, operands[0] if operands else ((), [])
    if node.name in _ALONG:
        return axis in jax.tree.leaves(params[_ALONG[node.name]])
    if node.name.startswith("scatter"):
        return axis in params["dimension_numbers"].scatter_dims_to_operand_dims
    if node.name.startswith("reduce_window"):
        return params["window_dimensions"][axis] != 1 or any(params["padding"][axis])
    match node.name:
        case "pad":
            return any(params["padding_config"][axis])
        case "fft":
            return axis >= len(node.shape) - len(params["fft_lengths"])
        case "conv_general_dilated":
            numbers = params["dimension_numbers"]
            return axis != numbers.out_spec[0] or first != [numbers.lhs_spec[0]]
        case "dynamic_update_slice":
            return not operands[1][1]
        case "gather" if first and params["slice_sizes"][first[0]] != shape[first[0]]:
            return first[0] not in params["dimension_numbers"].operand_batching_dims
    return False
