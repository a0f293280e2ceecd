"""Chooses whether a function of bounded arrays runs on each example alone, or on the batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.shapes import Dim
from jax_blocked._moves.check import Checked, check
from jax_blocked._moves.padding import clear_cotangent
from jax_blocked._moves.sizes import carried, is_ragged, is_shared
from jax_blocked._rewrite.calls.arguments import Described, Flat
from jax_blocked._rewrite.sizes.evaluation import RULES, is_sized, refuse
from jax_blocked._rewrite.sizes.examples import Examples, outline
from jax_blocked._rewrite.sizes.search import Axis, Guess, Search
from jax_blocked._rewrite.sizes.sizing import Sizing
from jax_blocked._xla.jaxprs import users_line
from jax_blocked._xla.portable import portable
from jax_blocked._xla.sharding import align

_ONE_BY_ONE = (
    "With ragged sizes, apply runs each example as a batch of one. Return a value for each, and "
    "combine those outside, or give all examples one size."
)


class Traced(NamedTuple):
    jaxpr: Any
    sizing: Sizing
    operands: list[Any]  # The sizes come first.


class Batch:
    def __init__(self, flat: Flat, arrays: Sequence[Any]) -> None:
        tensors = {i: x.tensor for i, x in enumerate(arrays) if isinstance(x, Described)}
        self._arrays = [tensors[i].data if i in tensors else x for i, x in enumerate(arrays)]
        self._bounded = {i: x for i, x in tensors.items() if x.form.bounded}
        for x in self._bounded.values():
            if not all(isinstance(x.form.extents[axis], int) for axis in x.form.bounded):
                raise ShapeError(f"apply: the bounds of shape {x.form.shape} must be numbers")
        leading = {i: x.form.shape[0] for i, x in tensors.items() if x.form.batch_ndim}
        self._size: Dim = next((n for i, n in leading.items() if i in self._bounded), 1)
        self._rows = [i for i, n in leading.items() if n == self._size]
        self._count = self._size if isinstance(self._size, int) else 2
        self._search = Search(flat, self._arrays, self._bounded, self._count)

    def traced(self) -> list[Traced]:
        """If there are two, the second is for sizes that turn out to be shared."""
        search, sure = self._search, [index for index in self._rows if index in self._bounded]
        sizes = [self._bounded[index].sizes for index in sure]
        if self._size in (0, 1):
            return [self._whole()]
        try:
            with portable():  # So that an `optimize` within it changes nothing.
                guess, larger = search.by_example(sure, [i for i in self._rows if i not in sure])
                jaxpr = search.trace(search.sizing(guess, self._count))
        except Exception as error:
            if not any(map(is_ragged, sizes)):
                return [self._whole()]
            search.whole()  # Its error says more, if it has one.
            raise ShapeError(
                f"apply: at {users_line(error)}, the function takes only this number of examples, "
                f"and not one more: {error}\n{_ONE_BY_ONE}"
            ) from error
        examples = Examples(jaxpr, larger, self._count)
        if (node := examples.mixing) and any(map(is_ragged, sizes)):
            if node.equation and node.name not in RULES and "move" not in node.params:
                refuse(
                    node,
                    "has no rule for "
                    + ("run-time sizes." if is_sized(node) else "a ragged batch."),
                )
            refuse(node, f"works across the batch. {_ONE_BY_ONE}")
        if examples.mixing:
            return [self._whole()]
        apart = self._apart(guess, jaxpr, examples.axes)
        is_alike = not examples.is_opaque and outline(apart.jaxpr) == outline(jaxpr)
        if is_alike or any(map(is_ragged, sizes)):
            return [apart]
        whole = search.sizing(guess._replace(mapped=()))
        first, *arrays = apart.operands
        together = Traced(search.trace(whole), whole, [first.min(0), *arrays])
        return [together] if all(map(is_shared, sizes)) else [apart, together]

    def _whole(self) -> Traced:
        """The examples must then share their sizes."""
        guess, jaxpr = self._search.whole()
        return Traced(jaxpr, self._search.sizing(guess), self._operands(guess))

    def _apart(self, guess: Guess, batched: Any, axes: tuple[int | None, ...]) -> Traced:
        def as_in_the_batch(results: list[Any]) -> list[Any]:
            """`squeeze` drops a batch of one."""
            shapes = [
                tuple(1 if a == axis else n for a, n in enumerate(y.shape))
                for y, axis in zip(batched.out_avals, axes)
            ]
            sides = shapes, list(map(jnp.shape, results))
            wanted, found = (
                [[str(n) for n in shape if n != 1] for shape in side] for side in sides
            )
            if wanted != found:
                raise ShapeError(
                    f"apply: one example gives the shapes {sides[1]}, not {shapes}. {_ONE_BY_ONE}"
                )
            return [
                y if y.shape == shape else jnp.reshape(y, shape)
                for y, shape in zip(results, shapes)
            ]

        sizing = dataclasses.replace(self._search.sizing(guess, 1), axes=axes)
        return Traced(self._search.trace(sizing, as_in_the_batch), sizing, self._operands(guess))

    def _operands(self, guess: Guess) -> list[Any]:
        """This has what the guess assumes checked at run time."""
        batch, mapped = (self._size,) * bool(guess.mapped), guess.mapped

        def column(part: Sequence[Axis]) -> jax.Array:
            size, *others = (
                carried(self._bounded[i], axis, [0 if i in mapped else None] * len(batch), batch)
                for i, axis in {self._search.column(at): at for at in part}.values()
            )
            if others:
                least, most = (f(_stacked([size, *others]), -1) for f in (jnp.min, jnp.max))
                size = check(Checked.OPERAND_SIZE, part[0].axis, most, least, least)
            if (factor := guess.factor(part)) > 1:
                most = self._search.bound(part).max
                size = check(Checked.FACTOR, part[0].axis, size, 0, most, factor)
            return size

        arrays = [
            clear_cotangent(*self._bounded[i]) if i in self._bounded else x
            for i, x in enumerate(self._arrays)
        ]
        return [_stacked(list(map(column, guess.parts))), *arrays]


def aligned(traced: Traced) -> Traced:
    """Only whole examples can be shared out among devices."""
    places = [0, *(1 + i for i, shape in enumerate(traced.sizing.shapes) if shape)]
    mapped = [True, *traced.sizing.mapped]
    shared = [int(bool(traced.sizing.mapped) and mapped[i]) for i in places]
    changed = dict(
        zip(places, align([traced.operands[i] for i in places], max(shared), shared=shared))
    )
    return traced._replace(operands=[changed.get(i, x) for i, x in enumerate(traced.operands)])


def _stacked(columns: list[jax.Array]) -> jax.Array:
    return jnp.stack(align(columns, columns[0].ndim), -1)
