"""Reads integers, flags and axes as people pass them."""

import operator
import reprlib
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import jax
import numpy as np

from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.limits import MAX_RANK


def as_int(value: Any, what: str) -> int:
    """`what` names the operation and the argument, as in "shuffle: groups"."""
    if type(value) is int:
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{what} must be known while tracing, but is the traced value {jax.typeof(value)}. "
            "Close over it or make it static, or use with_sizes for sizes that vary."
        )
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{what} must be an integer, got {type(value).__name__} {reprlib.repr(value)}")


def as_flag(value: Any, what: str) -> bool:
    """Takes 0 and 1 too, as ONNX attributes are integers."""
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{what} must be True or False, got {reprlib.repr(value)}")


def as_items(value: Any, what: str, limit: int = MAX_RANK) -> tuple[Any, ...]:
    """The entries of a sequence or concrete vector. Anything else is a single entry."""
    if isinstance(value, jax.core.Tracer | str | bytes):
        return (value,)
    if not (isinstance(value, Sized) and isinstance(value, Iterable)) or (
        not isinstance(value, Sequence) and getattr(value, "ndim", 0) == 0
    ):
        return (value,)
    if len(value) > limit:
        raise ShapeError(f"{what} has {len(value)} entries; the limit is {limit}")
    return tuple(value.tolist() if hasattr(value, "tolist") else value)


def as_axis(axis: Any, ndim: int, operation: str) -> int:
    index = as_int(axis, f"{operation}: axis")
    if not -ndim <= index < ndim:
        raise ShapeError(f"{operation}: axis {index} is out of range for an array of rank {ndim}")
    return index % ndim
