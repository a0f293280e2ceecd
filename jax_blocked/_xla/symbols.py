"""Symbolic dimensions that stand for run-time sizes, and the formulas that give their values."""

from __future__ import annotations

import ast
import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.shapes import Bounded, Dim, Shape

# In the order of their codes in docs/format.md. From the third on, NumPy and JAX name them so.
OPERATORS = "number", "size", "add", "multiply", "floor_divide", "mod", "maximum", "minimum"
_FUNCTIONS = {"floordiv": "floor_divide", "mod": "mod", "max": "maximum", "min": "minimum"}
_GRID_POINTS = 1 << 18  # The most sizes at which a formula is tried.
SIZE = "size_"  # As symbols are named, before their index.


class Symbols(jax.export.SymbolicScope):
    """One for each of `bounds`."""

    def __init__(self, bounds: tuple[Bounded, ...]) -> None:
        self.names = [f"{SIZE}{index}" for index in range(len(bounds))]
        self.bounds = bounds
        self.spellings: dict[Any, Dim] = {}
        limits = zip(self.names, bounds)
        # JAX takes each symbol to be at least 1.
        super().__init__(
            [
                f"{name} {sign} {max(end, 1)}"
                for name, bound in limits
                for sign, end in [(">=", bound.min), ("<=", bound.max)]
            ]
        )
        self.sizes = jax.export.symbolic_shape(",".join(self.names), scope=self)
        for dim in self.sizes:
            respelled(dim)


@functools.lru_cache(maxsize=256)
def symbols_for(bounds: tuple[Bounded, ...]) -> Symbols:
    """Dimensions are equal only within a scope, so caches need the same one again."""
    return Symbols(bounds)


def is_run_time(dim: Any) -> bool:
    return jax.export.is_symbolic_dim(dim) and isinstance(dim.scope, Symbols)


def has_run_time(*shapes: Sequence[Any]) -> bool:
    return any(is_run_time(dim) for shape in shapes for dim in shape)


def is_attribute(number: Any) -> bool:
    """Whether a custom call can be told it."""
    return isinstance(number, int) or is_run_time(number)


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    operator: str
    operands: tuple[Any, ...]  # Two formulas, a number, or the index of a size.

    @functools.cached_property
    def sizes(self) -> frozenset[int]:
        if self.operator in ("number", "size"):
            return frozenset(self.operands * (self.operator == "size"))
        return self.operands[0].sizes | self.operands[1].sizes

    def value(self, sizes: Any, library: Any, known: dict[Formula, Any]) -> Any:
        """In NumPy or `jax.numpy`. `known` keeps the parts that formulas share."""
        if self.operator == "number":
            return self.operands[0]
        if self not in known and self.operator == "size":
            known[self] = sizes[self.operands[0]]
        elif self not in known:
            a, b = (x.value(sizes, library, known) for x in self.operands)
            if self.operator in ("floor_divide", "mod") and not isinstance(b, int):
                b = library.where(b == 0, 1, b)
            known[self] = getattr(library, self.operator)(a, b)
        return known[self]


@functools.lru_cache(maxsize=1 << 14)
def _formula(operator: str, *operands: Any) -> Formula:
    return Formula(operator, operands)


def _read(node: Any, names: Sequence[str]) -> Formula:
    def negated(x: Formula) -> Formula:
        return _formula("multiply", x, _formula("number", -1))

    match node:
        case ast.Constant(number):
            return _formula("number", number)
        case ast.Name(name):
            return _formula("size", names.index(name))
        case ast.UnaryOp(ast.USub(), x):
            return negated(_read(x, names))
        case ast.Call(ast.Name(name), operands):
            return _formula(_FUNCTIONS[name], *(_read(x, names) for x in operands))
        case ast.BinOp(x, ast.Pow(), ast.Constant(int(power))):
            return functools.reduce(
                functools.partial(_formula, "multiply"), [_read(x, names)] * power
            )
    a, b = _read(node.left, names), _read(node.right, names)
    if isinstance(node.op, ast.Mult):
        return _formula("multiply", a, b)
    return _formula("add", a, negated(b) if isinstance(node.op, ast.Sub) else b)


@functools.lru_cache(maxsize=4096)
def _as_written(dim: Dim) -> Formula:
    return _read(ast.parse(str(dim).replace("^", "**"), mode="eval").body, dim.scope.names)


@functools.lru_cache(maxsize=4096)
def formula_of(dim: Dim) -> Formula:
    """One that is negative only for a size of 0, which JAX has not foreseen, gives 0 there."""
    formula = _as_written(dim)
    if values_of(dim, 0).min() < 0 <= values_of(dim).min():
        return _formula("maximum", formula, _formula("number", 0))
    return formula


def _tried(formula: Formula, symbols: Symbols, least: int, *, inside: bool = True) -> np.ndarray:
    """Its values for all sizes from `least` on. Of too many, those at the ends and some inside."""
    indices = sorted(formula.sizes)
    ranges = [range(max(b.min, least), max(b.max, least) + 1) for b in symbols.bounds]
    is_small = math.prod(len(ranges[index]) for index in indices) <= _GRID_POINTS
    count = max(int(_GRID_POINTS ** (1 / len(indices))) // 3, 2)

    def samples(sizes: range) -> np.ndarray:
        if is_small or len(sizes) <= 3 * count:
            return np.arange(sizes.start, sizes.stop)
        parts = [sizes[:count], sizes[-count:], *[sizes[:: len(sizes) // count | 1]] * inside]
        return np.concatenate([np.arange(x.start, x.stop, x.step) for x in parts])

    grid = np.ix_(*(samples(ranges[index]) for index in indices))
    return formula.value(dict(zip(indices, grid)), np, {})


@functools.lru_cache(maxsize=4096)
def span(dim: Dim) -> Bounded:
    """The least and the greatest size of an axis."""
    formula = formula_of(dim)
    values = _tried(formula, dim.scope, 0)
    if values.max() > _tried(formula, dim.scope, 0, inside=False).max():
        raise ShapeError(f"apply: cannot find the greatest value of the run-time size {dim}")
    return Bounded(max(int(values.min()), 0), max(int(values.max()), 0))


@functools.lru_cache(maxsize=64)
def values_of(dim: Dim, least: int = 1) -> np.ndarray:
    """With an axis for each of its symbols. JAX reckons with sizes from 1 on."""
    return _tried(_as_written(dim), dim.scope, least)


def are_equal(first: Dim, second: Dim) -> bool:
    return first == second or (is_run_time(first - second) and not values_of(first - second).any())


def is_never_negative(dim: Dim) -> bool:
    return bool(
        values_of(dim).min() >= 0 if is_run_time(dim) else isinstance(dim, int) and dim >= 0
    )


def respelled(dim: Any) -> Any:
    """In terms of the first dimension whose values have taken the same steps, or a multiple."""
    if not is_run_time(dim):
        return dim
    values, sizes = values_of(dim, 0), _as_written(dim).sizes
    steps = values - (first := int(values.flat[0]))
    if not steps.any():
        return first if steps.size > 1 else dim
    unit = int(np.gcd.reduce(steps, None)) * (1 if steps.flat[np.flatnonzero(steps)[0]] > 0 else -1)
    key, known = (sizes, hashlib.sha256(steps // unit).digest()), dim.scope.spellings
    if abs(unit) == 1:
        known.setdefault(key, unit * (dim - first))
    return first + unit * known[key] if key in known else dim


def room_for(shape: Sequence[Dim]) -> Shape:
    """The shape of a buffer that holds an array of any of its sizes."""
    return tuple(max(span(dim).max, 1) if is_run_time(dim) else dim for dim in shape)


@functools.lru_cache(maxsize=4096)
def at_bounds(dim: Dim) -> Dim:
    """Its value where every size is at its greatest. Other dimensions stay as they are."""
    if not is_run_time(dim):
        return dim
    return int(formula_of(dim).value([bound.max for bound in dim.scope.bounds], np, {}))
