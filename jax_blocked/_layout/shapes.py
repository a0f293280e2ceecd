"""Dimensions: ints, JAX's symbolic dimensions and bounded ranges."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

from jax.export import is_symbolic_dim

from jax_blocked._layout.arguments import as_int, as_items
from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.limits import MAX_ELEMENTS

# An int, a symbolic dimension (which has no public type) or a Bounded.
Dim: TypeAlias = Any
Shape: TypeAlias = tuple[Dim, ...]

SYMBOLIC_HINT = " for every value of the symbols; state a factor in the symbolic shape, as in '2*b'"


@dataclasses.dataclass(frozen=True)
class Bounded:
    """A dimension known to lie in ``min..max``, both included.

    Args:
        min: The least size.
        max: The greatest, or `None` for no upper bound.

    Raises:
        ShapeError: Unless `0 <= min <= max`.

    Example:
        >>> import jax_blocked as jb
        >>> jb.infer_reshape((jb.Bounded(1, 8), 3, 4), (0, -1))
        (Bounded(1, 8), 12)
    """

    __module__ = "jax_blocked"

    min: Dim
    max: Dim = None

    def __post_init__(self) -> None:
        low = as_dim(self.min, "Bounded: min")
        high = None if self.max is None else as_dim(self.max, "Bounded: max")
        if isinstance(low, int) and (low < 0 or (isinstance(high, int) and high < low)):
            raise ShapeError(f"Bounded: needs 0 <= min <= max, got min={low} and max={high}")
        object.__setattr__(self, "min", low)
        object.__setattr__(self, "max", high)

    def __reduce__(self) -> tuple[type, Shape]:
        return Bounded, (self.min, self.max)

    def __repr__(self) -> str:
        return f"Bounded({self.min}, {self.max})"


def as_dim(value: Any, what: str) -> Dim:
    return value if is_symbolic_dim(value) else as_int(value, what)


def as_shape(shape: Any, operation: str) -> Shape:
    """The shape of an array, as opposed to the target of a reshape."""
    given = as_items(shape, f"{operation}: shape")
    dims = tuple(
        dim if isinstance(dim, Bounded | None) else as_dim(dim, f"{operation}: each dimension")
        for dim in given
    )
    if any(dim is None or (isinstance(dim, int) and dim < 0) for dim in dims):
        raise ShapeError(
            f"{operation}: shape {dims} has a dimension that is negative or None. For one that is "
            "not known in advance, use Bounded(min, max)."
        )
    require_countable(dims, operation)
    return dims


def require_countable(shape: Shape, operation: str) -> None:
    count = math.prod(dim for dim in shape if isinstance(dim, int) and dim > 0)
    if count >= MAX_ELEMENTS:
        raise ShapeError(f"{operation}: shape {shape} is past the limit of 2**58 elements")


def extent_of(dim: Dim) -> Dim:
    """How much room a dimension takes."""
    return dim.max if isinstance(dim, Bounded) else dim


def bounded_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, dim in enumerate(shape) if isinstance(dim, Bounded))


def count_range(dims: Iterable[Dim]) -> tuple[Dim, Dim]:
    """The fewest and the most elements of these dimensions; None for no most."""
    dims = tuple(dims)
    extents = [extent_of(dim) for dim in dims]
    low = math.prod(dim.min if isinstance(dim, Bounded) else dim for dim in dims)
    if 0 in extents:
        return 0, 0
    return low, None if any(extent is None for extent in extents) else math.prod(extents)


def common_prefix(first: Shape, second: Shape) -> int:
    """How many leading dimensions agree."""
    differing = (axis for axis, (a, b) in enumerate(zip(first, second)) if a != b)
    return next(differing, min(len(first), len(second)))


def ceil_div(size: Dim, divisor: Dim) -> Dim:
    # The only spelling in use, because symbolic dimensions compare by their form.
    return size if divisor == 1 or size == 0 else (size + divisor - 1) // divisor
