"""How a program with run-time dimensions takes its operands and gives its results."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._layout.shapes import Dim, Shape
from jax_blocked._moves.sizes import broadcast_sizes, stack_sizes
from jax_blocked._rewrite.graph.jaxprs import graph_of
from jax_blocked._rewrite.sizes import (  # noqa: F401
    arithmetic,
    control_flow,
    indexing,
    kernels,
    moves,
)
from jax_blocked._rewrite.sizes.evaluation import Evaluation, Way, holding, reduced_dims
from jax_blocked._rewrite.sizes.indices import fitted
from jax_blocked._xla.blocking import BAD_SIZE, nan_of
from jax_blocked._xla.jaxprs import programs_in
from jax_blocked._xla.sharding import result_aval
from jax_blocked._xla.symbols import Symbols, has_run_time, is_run_time, room_for, span


@dataclasses.dataclass(frozen=True)
class Sizing:
    """The program's operands follow the sizes, which have a row for each example if `mapped`."""

    symbols: Symbols
    shapes: tuple[Shape | None, ...]  # Of the first operands, as the program has them.
    mapped: tuple[bool, ...] = ()  # Which of those have the examples. It then runs on each alone.
    axes: tuple[int | None, ...] = ()  # Where each result then has them.
    is_finite: bool = False  # As in `Evaluation`.

    def types(self, operands: Sequence[Any]) -> list[Any]:
        """For tracing the program. An operand without a shape of its own stands for itself."""
        shapes = *self.shapes, *[None] * len(operands)
        return [
            x if shape is None else result_aval(jax.typeof(x), shape, 0)
            for x, shape in zip(operands, shapes)
        ]

    def forms(self, jaxpr: Any, sizes: Any) -> list[Form]:
        """Of the results."""
        forms = []
        for aval, axis in zip(jaxpr.out_avals, self.axes or [None] * len(jaxpr.out_avals)):
            spans = [span(dim) if is_run_time(dim) else None for dim in aval.shape]
            shape = [
                d if s is None else s.max if s.min == s.max else s
                for d, s in zip(aval.shape, spans)
            ]
            form = Form(ROW_MAJOR, tuple(shape))
            forms.append(form if axis is None else form.resized(axis, sizes.shape[0]))
        return forms

    def reduced_dims(self, jaxpr: Any) -> list[Dim]:
        """Those that the program reduces along, and that may be 0."""
        nodes = graph_of(jaxpr).nodes
        inner = (each for node in nodes if node.equation for each in programs_in(node.equation))
        found = [*map(reduced_dims, nodes), *map(self.reduced_dims, inner)]
        return list(dict.fromkeys(itertools.chain(*found)))

    def is_any_zero(self, dims: Sequence[Dim], sizes: jax.Array) -> jax.Array:
        at = Evaluation(sizes.T, native=False)
        return jnp.stack([at.size(dim) == 0 for dim in dims]).any()

    def run(self, jaxpr: Any, native: bool, sizes: jax.Array, *operands: Any) -> list[Any]:
        """The buffer of each result, and then the sizes of each that has any."""
        forms = self.forms(jaxpr, sizes)
        axes = self.axes or [None] * len(forms)
        mapped = *self.mapped, *[False] * len(operands)

        def example(sizes: jax.Array, *arrays: Any) -> Any:
            at, is_bad = (
                Evaluation(jnp.maximum(sizes, 0), native=native, is_finite=self.is_finite),
                (sizes < 0).any(),
            )
            given = [x[None] if flag else x for x, flag in zip(arrays, mapped)]
            for index, shape in enumerate(self.shapes):
                if shape and has_run_time(shape):
                    given[index] = holding(Way.PADDED, fitted(given[index], room_for(shape)), shape)
            results, columns = [], []
            for y, aval, form, axis in zip(at.run(jaxpr, given), jaxpr.out_avals, forms, axes):
                y = jnp.asarray(at.cleared(y))
                is_own = axis is not None or not self.mapped
                if is_own and not form.bounded and (nan := nan_of(y.dtype)) is not None:
                    y *= jnp.where(is_bad, nan, 1).astype(y.dtype)
                y = fitted(y, tuple(1 if a == axis else n for a, n in enumerate(form.extents)))
                results.append(y if axis is None else y.squeeze(axis))
                found = (at.size(aval.shape[a]) for a in form.bounded)
                columns.append([jnp.where(is_bad, BAD_SIZE, size) for size in found])
            return results, columns

        if self.mapped:
            in_axes = 0, *(0 if flag else None for flag in mapped[: len(operands)])
            example = jax.vmap(example, in_axes, (list(axes), 0))
        results, columns = example(sizes, *operands)
        return results + [
            stack_sizes([_spread(size, axis, form.batch_shape) for size in found], y)
            for y, found, form, axis in zip(results, columns, forms, axes)
            if found
        ]


def _spread(size: jax.Array, axis: int | None, batch: Shape) -> jax.Array:
    return broadcast_sizes(jnp.expand_dims(size, range(axis or 0)), batch)
