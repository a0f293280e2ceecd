"""Traces a function of bounded arrays with a symbol for each run-time size.

The caller does not say which sizes are equal or have a factor, nor which plain arrays have a row
for each example. So this assumes the least with which the function traces, and has that checked.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.shapes import Bounded, Dim, ceil_div
from jax_blocked._moves.check import Checked, check
from jax_blocked._moves.padding import clear_cotangent
from jax_blocked._moves.sizes import carried, is_ragged, is_shared
from jax_blocked._rewrite.calls.arguments import Described, Flat
from jax_blocked._rewrite.sizes.dimensions import mend_dimensions
from jax_blocked._rewrite.sizes.evaluation import refuse
from jax_blocked._rewrite.sizes.examples import Examples
from jax_blocked._rewrite.sizes.sizing import Sizing
from jax_blocked._xla.jaxprs import users_line
from jax_blocked._xla.portable import portable
from jax_blocked._xla.sharding import align
from jax_blocked._xla.symbols import SIZE, symbols_for

_MOST_GUESSES = 15  # At the plain arrays that have the examples.
_MOST_CUTS = 128  # Of a group of tied sizes.
_FACTORS = 2, 4, 8, 16, 32, 64  # Others are tried if a bound has them.
_ONE_BY_ONE = (
    "With ragged sizes, apply runs each example as a batch of one. Return a value for each, and "
    "combine those outside, or give all examples one size."
)


class _Axis(NamedTuple):
    operand: int
    axis: int


class _Guess(NamedTuple):
    parts: tuple[tuple[_Axis, ...], ...]  # The axes that share each symbol.
    factors: dict[_Axis, int]  # That their sizes have, other than 1.
    mapped: tuple[int, ...]  # The operands that have a row for each example.

    def factor(self, part: Sequence[_Axis]) -> int:
        return self.factors.get(part[0], 1)


class Traced(NamedTuple):
    jaxpr: Any
    sizing: Sizing
    operands: list[Any]  # The sizes come first.


def traced(flat: Flat, arrays: Sequence[Any]) -> Traced:
    mend_dimensions()
    return _Search(flat, arrays).result()


class _Search:
    def __init__(self, flat: Flat, arrays: Sequence[Any]) -> None:
        self._flat = flat
        self._tensors = {i: x.tensor for i, x in enumerate(arrays) if isinstance(x, Described)}
        self._bounded = {i: x for i, x in self._tensors.items() if x.form.bounded}
        self._arrays = [
            self._tensors[i].data if i in self._tensors else x for i, x in enumerate(arrays)
        ]
        for x in self._bounded.values():
            if not all(isinstance(x.form.extents[axis], int) for axis in x.form.bounded):
                raise ShapeError(f"apply: the bounds of shape {x.form.shape} must be numbers")
        leading = (x.form.shape[0] for x in self._bounded.values() if x.form.batch_ndim)
        self._batch: Dim = next(leading, 1)
        self._count: int = self._batch if isinstance(self._batch, int) else 2
        self._rows = [
            index
            for index, x in self._tensors.items()
            if x.form.batch_ndim and x.form.shape[0] == self._batch
        ]

    def result(self) -> Traced:
        sizes = [x.sizes for index, x in self._bounded.items() if index in self._rows]
        if self._batch in (0, 1):
            return self._together()
        try:
            with portable():  # So that an `optimize` within it changes nothing.
                guess, larger = self._with_examples()
                jaxpr = self._trace(self._sizing(guess, self._count))
        except Exception as error:
            if not any(map(is_ragged, sizes)):
                return self._together()
            self._with_whole_batch()  # Its error says more, if it has one.
            raise ShapeError(
                f"apply: at {users_line(error)}, the function takes only this number of examples: "
                f"{error}\n{_ONE_BY_ONE}"
            ) from error
        examples = Examples(jaxpr, larger, self._count)
        if examples.mixing and any(map(is_ragged, sizes)):
            refuse(examples.mixing, f"works across the batch. {_ONE_BY_ONE}")
        if examples.mixing or (examples.draws and all(map(is_shared, sizes))):
            return self._together()
        sizing = dataclasses.replace(self._sizing(guess, 1), axes=examples.axes)
        return Traced(self._trace(sizing), sizing, self._operands(guess))

    def _together(self) -> Traced:
        """The examples must then share their sizes."""
        guess, jaxpr = self._with_whole_batch()
        return Traced(jaxpr, self._sizing(guess), self._operands(guess))

    def _with_whole_batch(self) -> tuple[_Guess, Any]:
        try:
            return self._with_factors(())
        except Exception as error:
            if not _names_a_symbol(error):
                raise
            raise ShapeError(self._explained(error)) from error

    def _with_examples(self) -> tuple[_Guess, Any]:
        sure = [index for index in self._rows if index in self._bounded]
        others = _subsets([index for index in self._rows if index not in self._bounded])
        try:
            return self._with_factors((*sure, *next(others)))
        except Exception:
            for more in itertools.islice(others, _MOST_GUESSES):
                with contextlib.suppress(Exception):
                    return self._with_factors((*sure, *more))
            raise

    def _with_factors(self, mapped: tuple[int, ...]) -> tuple[_Guess, Any]:
        axes = [_Axis(i, axis) for i, x in self._bounded.items() for axis in x.form.bounded]
        guess = _Guess(_grouped(axes, self._column), {}, mapped)
        try:
            return self._with_ties(guess)
        except Exception as error:
            if not re.search("floordiv|mod\\(|divi", str(error)) or _is_branch(error):
                raise
            extents = {at: self._bound([at]).max for at in axes}
            others = (
                n for n in range(2, _FACTORS[-1]) if any(e % n == 0 for e in extents.values())
            )
            for factor in dict.fromkeys([*_FACTORS, *others]):
                factors = {at: factor for at, extent in extents.items() if extent >= factor}
                with contextlib.suppress(Exception):
                    return self._with_least_factors(
                        self._with_ties(guess._replace(factors=factors))[0]
                    )
            raise

    def _with_least_factors(self, guess: _Guess) -> tuple[_Guess, Any]:
        for part in guess.parts:
            factor = guess.factor(part)
            for prime in range(2, factor + 1):
                is_prime = factor % prime == 0 and all(prime % n for n in range(2, prime))
                less = guess._replace(factors=guess.factors | dict.fromkeys(part, factor // prime))
                if is_prime and self._traces(less):
                    return self._with_least_factors(less)
        return guess, self._trace(self._sizing(guess))

    def _with_ties(self, guess: _Guess) -> tuple[_Guess, Any]:
        def joined(groups: Sequence[Any]) -> _Guess:
            return guess._replace(parts=tuple(tuple(itertools.chain(*group)) for group in groups))

        def parted(groups: Sequence[Any]) -> Sequence[Any]:
            """Cuts a group of ties in two wherever the function still traces."""
            for index, group in enumerate(groups):
                for some in itertools.islice(_subsets(group[1:]), 1, _MOST_CUTS):
                    rest = tuple(part for part in group if part not in some)
                    if self._traces(
                        joined(finer := (*groups[:index], rest, some, *groups[index + 1 :]))
                    ):
                        return parted(finer)
            return groups

        try:
            return guess, self._trace(self._sizing(guess))
        except Exception as error:
            groups = _grouped(guess.parts, lambda part: self._bound(part).max)
            names = set(re.findall(SIZE + r"\d+", str(error)))
            if len(groups) == len(guess.parts) or len(names) < 2 or _is_branch(error):
                raise
            self._trace(self._sizing(joined(groups)))
        tied = joined(parted(groups))
        return tied, self._trace(self._sizing(tied))

    def _traces(self, guess: _Guess) -> bool:
        with contextlib.suppress(Exception):
            self._trace(self._sizing(guess))
            return True
        return False

    def _trace(self, sizing: Sizing) -> Any:
        return jax.make_jaxpr(lambda *arrays: self._flat(*arrays))(*sizing.types(self._arrays))

    def _column(self, at: _Axis) -> Any:
        x = self._tensors[at.operand]
        return id(x.sizes), x.form.bounded.index(at.axis), x.form.extents[at.axis]

    def _bound(self, part: Sequence[_Axis], factor: int = 1) -> Bounded:
        bound = max((self._tensors[i].form.shape[axis] for i, axis in part), key=lambda b: b.min)
        return Bounded(ceil_div(bound.min, factor), bound.max // factor)

    def _sizing(self, guess: _Guess, batch: int | None = None) -> Sizing:
        """By default for one example too many, which only what has the examples can follow."""
        symbols = symbols_for(tuple(self._bound(part, guess.factor(part)) for part in guess.parts))
        dims = {at: guess.factor(p) * dim for p, dim in zip(guess.parts, symbols.sizes) for at in p}
        dims |= {_Axis(index, 0): batch or self._count + 1 for index in guess.mapped}
        shapes = (
            tuple(dims.get(_Axis(i, axis), dim) for axis, dim in enumerate(x.shape))
            if i in self._bounded or i in guess.mapped
            else None
            for i, x in enumerate(self._arrays)
        )
        flags = tuple(index in guess.mapped for index in range(len(self._arrays)))
        return Sizing(symbols, tuple(shapes), flags if guess.mapped else ())

    def _operands(self, guess: _Guess) -> list[Any]:
        batch, mapped = (self._batch,) * bool(guess.mapped), guess.mapped

        def column(part: Sequence[_Axis]) -> jax.Array:
            size, *others = (
                carried(self._tensors[i], axis, [0 if i in mapped else None] * len(batch), batch)
                for i, axis in {self._column(at): at for at in part}.values()
            )
            if others:
                least, most = (f(_stacked([size, *others]), -1) for f in (jnp.min, jnp.max))
                size = check(Checked.OPERAND_SIZE, part[0].axis, most, least, least)
            if (factor := guess.factor(part)) > 1:
                size = check(Checked.FACTOR, part[0].axis, size, 0, self._bound(part).max, factor)
            return size

        arrays = [
            clear_cotangent(*self._bounded[i]) if i in self._bounded else x
            for i, x in enumerate(self._arrays)
        ]
        # Only whole examples can be shared out.
        moved, sizes = mapped or self._bounded, _stacked(list(map(column, guess.parts)))
        sizes, *aligned = align([sizes, *(arrays[i] for i in moved)], len(batch))
        changed = dict(zip(moved, aligned))
        return [sizes, *(changed.get(i, x) for i, x in enumerate(arrays))]

    def _explained(self, error: Exception) -> str:
        shapes = " and ".join(str(x.form.shape) for x in self._bounded.values())
        problem = (
            "branches in Python on a run-time size. If all sizes are large enough for one branch, "
            "say so by with_sizes(..., minimum=), or else use jnp.where"
            if _is_branch(error)
            else "cannot be traced for every run-time size. Give each array along such an axis its "
            "sizes too, and state least sizes by with_sizes(..., minimum=)"
        )
        return (
            f"apply: at {users_line(error)}, the function {problem}. The symbols stand for the "
            f"bounded axes of {shapes}: {str(error).partition(chr(10))[0]}"
        )


def _stacked(columns: list[jax.Array]) -> jax.Array:
    return jnp.stack(align(columns, columns[0].ndim), -1)


def _is_branch(error: Exception) -> bool:
    return bool(re.search("comparison.*inconclusive", str(error)))


def _names_a_symbol(error: Exception) -> bool:
    return SIZE in str(error) or "_DimExpr" in str(error)


def _subsets(items: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """The smallest first."""
    return itertools.chain.from_iterable(
        itertools.combinations(items, count) for count in range(len(items) + 1)
    )


def _grouped(items: Sequence[Any], key: Any) -> tuple[Any, ...]:
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return tuple(map(tuple, groups.values()))
