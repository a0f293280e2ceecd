"""Traces a function of bounded arrays with a symbol for each run-time size.

The caller does not say which sizes are equal or have a factor, nor which plain arrays have a row
for each example. So this assumes the least with which the function traces.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jax_blocked._array.tensor import Tensor
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.shapes import Bounded, ceil_div
from jax_blocked._rewrite.calls.arguments import Flat
from jax_blocked._rewrite.calls.state import rewinder
from jax_blocked._rewrite.sizes.dimensions import AFFIRMED, ASKED, Question, mend_dimensions
from jax_blocked._rewrite.sizes.sizing import Sizing
from jax_blocked._xla.jaxprs import equations, opened, source_line, users_line
from jax_blocked._xla.symbols import SIZE, are_equal, symbols_for

_MOST_GUESSES = 16  # At the plain arrays that have the examples.
_MOST_CUTS = 128  # Of a group of tied sizes.
_FACTORS = 2, 4, 8, 16, 32, 64  # These are tried even if a bound lacks them.


class Axis(NamedTuple):
    operand: int
    axis: int


class Guess(NamedTuple):
    parts: tuple[tuple[Axis, ...], ...]  # The axes that share each symbol.
    factors: dict[Axis, int]  # That their sizes have, other than 1.
    mapped: tuple[int, ...]  # The operands that have a row for each example.

    def factor(self, part: Sequence[Axis]) -> int:
        return self.factors.get(part[0], 1)


class _BranchError(ShapeError):
    """The function traces, but to another program where a comparison holds."""


class Search:
    def __init__(
        self, flat: Flat, arrays: Sequence[Any], bounded: Mapping[int, Tensor], count: int
    ) -> None:
        """`bounded` describes some of the `arrays`, and the batch has a `count` of examples."""
        mend_dimensions()
        self._flat, self._arrays, self._bounded, self._count = flat, arrays, bounded, count
        self._rewind = rewinder()

    def whole(self) -> tuple[Guess, Any]:
        """For the batch as it is."""
        try:
            return self._with_factors(())
        except _BranchError as error:
            raise ShapeError(str(error)) from None
        except Exception as error:
            self._rewind()
            jax.make_jaxpr(self._fresh())(*self._arrays)  # An error of its own is raised as it is.
            raise ShapeError(self._explained(error)) from error

    def by_example(self, sure: Sequence[int], others: Sequence[int]) -> tuple[Guess, Any]:
        """For one example more, which only the operands that have the examples can follow."""
        guesses = dict.fromkeys(
            [*itertools.islice(_subsets(others), 1, _MOST_GUESSES), tuple(others)]
        )
        try:
            return self._with_factors(tuple(sure))
        except Exception:
            for more in filter(None, guesses):
                with contextlib.suppress(Exception):
                    return self._with_factors((*sure, *more))
            raise

    def sizing(self, guess: Guess, batch: int | None = None) -> Sizing:
        symbols = symbols_for(tuple(self.bound(part, guess.factor(part)) for part in guess.parts))
        dims = {at: guess.factor(p) * dim for p, dim in zip(guess.parts, symbols.sizes) for at in p}
        dims |= {Axis(index, 0): batch or self._count + 1 for index in guess.mapped}
        shapes = (
            tuple(dims.get(Axis(i, axis), dim) for axis, dim in enumerate(x.shape))
            if i in self._bounded or i in guess.mapped
            else None
            for i, x in enumerate(self._arrays)
        )
        flags = tuple(index in guess.mapped for index in range(len(self._arrays)))
        return Sizing(symbols, tuple(shapes), flags if guess.mapped else ())

    def trace(self, sizing: Sizing, finish: Callable[[list[Any]], list[Any]] = list) -> Any:
        def answering(affirmed: Any) -> Any:
            self._rewind()
            with AFFIRMED(affirmed):
                return jax.make_jaxpr(self._fresh(finish))(*sizing.types(self._arrays))

        def changes(affirmed: Any) -> bool:
            with contextlib.suppress(Exception):
                return str(answering(affirmed)) != text
            return True

        asked: dict[Question, str | None] = {}
        token = ASKED.set(asked)
        try:
            jaxpr = answering(frozenset())
            _require_equal_counts(jaxpr)
            if not asked:
                return jaxpr
            # A comparison of whole shapes often comes out alike either way.
            text, first = str(jaxpr), list(asked)
            branch = next((x for x in first if changes(frozenset([x]))), None)
            if branch or changes(True):
                raise _BranchError(self._explained_branch(branch or first[0], asked, sizing))
            return answering(frozenset())
        except Exception as error:
            if asked and not isinstance(error, _BranchError):
                error.add_note(f"It had asked whether {' and '.join(x.text for x in asked)}.")
            if asked:  # JAX would answer for an inner `jit` from its cache, without asking again.
                symbols_for.cache_clear()
            raise
        finally:
            ASKED.reset(token)

    def column(self, at: Axis) -> Any:
        """Equal for axes that have the very same sizes."""
        x = self._bounded[at.operand]
        return id(x.sizes), x.form.bounded.index(at.axis), x.form.extents[at.axis]

    def bound(self, part: Sequence[Axis], factor: int = 1) -> Bounded:
        bound = max((self._bounded[i].form.shape[axis] for i, axis in part), key=lambda b: b.min)
        return Bounded(ceil_div(bound.min, factor), bound.max // factor)

    def _fresh(self, finish: Callable[[list[Any]], list[Any]] = list) -> Flat:
        """JAX keeps a function's traces."""
        return lambda *arrays: finish(self._flat(*arrays))

    def _with_factors(self, mapped: tuple[int, ...]) -> tuple[Guess, Any]:
        axes = [Axis(i, axis) for i, x in self._bounded.items() for axis in x.form.bounded]
        guess = Guess(_grouped(axes, self.column), {}, mapped)
        try:
            return self._with_ties(guess)
        except Exception as error:
            if not re.search(r"floordiv|mod\(|divi", _told(error)) or _is_branch(error):
                raise
            extents = {at: max(self.bound([at]).max, 1) for at in axes}
            usual = ({at: n for at in axes if extents[at] >= 2 * n} for n in _FACTORS)
            for factors in itertools.chain(usual, [extents]):
                with contextlib.suppress(Exception):
                    return self._with_least_factors(
                        self._with_ties(guess._replace(factors=factors))[0]
                    )
            raise

    def _with_least_factors(self, guess: Guess) -> tuple[Guess, Any]:
        for part in guess.parts:
            for prime in _prime_factors(guess.factor(part)):
                factors = guess.factors | dict.fromkeys(part, guess.factor(part) // prime)
                guess = less if self._traces(less := guess._replace(factors=factors)) else guess
        return guess, self.trace(self.sizing(guess))

    def _with_ties(self, guess: Guess) -> tuple[Guess, Any]:
        def joined(groups: Sequence[Any]) -> Guess:
            return guess._replace(parts=tuple(tuple(itertools.chain(*group)) for group in groups))

        def parted(groups: Sequence[Any]) -> Sequence[Any]:
            """Cuts a group of ties in two wherever the function still traces."""
            for index, group in enumerate(groups):
                for some in itertools.islice(_subsets(group[1:]), 1, _MOST_CUTS):
                    rest = tuple(part for part in group if part not in some)
                    finer = *groups[:index], rest, some, *groups[index + 1 :]
                    if self._traces(joined(finer)):
                        return parted(finer)
            return groups

        try:
            return guess, self.trace(self.sizing(guess))
        except Exception as error:
            groups = _grouped(guess.parts, lambda part: self.bound(part).max)
            names = set(re.findall(SIZE + r"\d+", _told(error)))
            if len(groups) == len(guess.parts) or len(names) < 2 or _is_branch(error):
                raise
            self.trace(self.sizing(joined(groups)))
        tied = joined(parted(groups))
        return tied, self.trace(self.sizing(tied))

    def _traces(self, guess: Guess) -> bool:
        with contextlib.suppress(Exception):
            self.trace(self.sizing(guess))
            return True
        return False

    def _legend(self) -> str:
        shapes = " and ".join(str(x.form.shape) for x in self._bounded.values())
        return f"The symbols stand for the bounded axes of {shapes}"

    def _explained_branch(
        self, question: Question, lines: Mapping[Question, Any], sizing: Sizing
    ) -> str:
        named = [
            b.min
            for name, b in zip(sizing.symbols.names, sizing.symbols.bounds)
            if name in question.text
        ]
        enough = f" It never holds from {named[0] + question.least} on." if question.least else ""
        told = f"{self._legend()}: {question.text}.{enough}"
        return f"apply: at {lines[question]}, the function {_BRANCH}. {told}"

    def _explained(self, error: Exception) -> str:
        problem = _BRANCH if _is_branch(error) else _UNTRACED
        lines = str(error).partition("\n")[0], *getattr(error, "__notes__", ())[-1:]
        told = " ".join(line for line in lines if not line.startswith("-"))
        return f"apply: at {users_line(error)}, the function {problem}. {self._legend()}: {told}"


_BRANCH = (
    "branches in Python on a run-time size. If all sizes are large enough for one branch, say so "
    "by with_sizes(..., minimum=), or else use jnp.where"
)
_UNTRACED = (
    "cannot be traced for every run-time size, since it takes one for a number, or for another. "
    "Give all arrays along such an axis their sizes and one bound, state least sizes by "
    "with_sizes(..., minimum=), and slice a table as a JAX array, not as NumPy's"
)


def _require_equal_counts(jaxpr: Any) -> None:
    """JAX leaves this unchecked for symbols."""
    for equation in itertools.chain.from_iterable(map(equations, opened(jaxpr).eqns)):
        if equation.primitive.name == "reshape":
            old, new = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
            if not are_equal(math.prod(old), math.prod(new)):
                raise TypeError(
                    f"cannot reshape {old} to {new} at {source_line(equation.source_info)}"
                )


def _told(error: Exception) -> str:
    return " ".join([str(error), *getattr(error, "__notes__", ())])


def _is_branch(error: Exception) -> bool:
    return isinstance(error, _BranchError) or bool(
        re.search("comparison.*inconclusive", str(error))
    )


def _prime_factors(number: int) -> Iterator[int]:
    for prime in range(2, math.isqrt(number) + 1):
        while number % prime == 0:
            yield prime
            number //= prime
    yield from [number] * (number > 1)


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
