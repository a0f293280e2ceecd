"""Mends what JAX's symbolic dimensions lack. For symbols other than ours, nothing changes.

- JAX says that a symbol equals nothing but itself, so one Python branch would silently serve all.
- It tells quotients apart by their spelling, so two ways to halve an image could not be added.
- It cannot order products, such as an image's tokens. Ours have bounds, so sizes can be tried.
- It cannot `vmap` a convolution whose padding is symbolic, as Equinox does for strided "SAME".
"""

from __future__ import annotations

import contextvars
import dis
import functools
import numbers
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import primitives
from jax.interpreters import batching

from jax_blocked._xla.blocking import with_zeros
from jax_blocked._xla.jaxprs import users_line
from jax_blocked._xla.symbols import has_run_time, is_run_time, respelled, values_of

# These know symbols, and compare them only to take a shortcut or to check their arguments.
_KNOWING = {"jax", "jaxlib", "jax_blocked", "numpy", "opt_einsum", *sys.stdlib_module_names}
# So do these, but for what they do with remainders.
_LIBRARIES = {"flax", "equinox", "haiku", "keras", "optax", "qwix", "einops", "jaxtyping", "optree"}


class Question(NamedTuple):
    """A model's comparison that holds for some sizes."""

    text: str
    least: int | None  # From this value of its symbol on, it never does.


# Those that have been asked, each with the model's line.
ASKED = contextvars.ContextVar[dict[Question, str | None]]("questions")
# Those whose answer is yes, or True for all. It is part of the keys of JAX's traces.
AFFIRMED = jax.make_user_context(frozenset())


def _equals(dim: Any, other: Any, package: str) -> bool | None:
    """None leaves the answer to JAX."""
    is_number = isinstance(other, numbers.Real) and float(other).is_integer()
    if package in _KNOWING or not (is_number or getattr(other, "scope", None) is dim.scope):
        return None
    if not is_run_time(gap := dim - (int(other) if is_number else other)):  # type: ignore[arg-type]
        return gap == 0
    values = values_of(gap, 0)
    holds = np.flatnonzero(values == 0)
    if len(holds) == values.size or not (
        len(holds) or (values.ndim > 1 and values.min() < 0 < values.max())
    ):
        return bool(len(holds))
    if package in _LIBRARIES and (values.ndim > 1 or np.ptp(holds) < len(holds)):
        return False
    is_early = values.ndim == 1 and holds[-1] + 1 == len(holds)
    question = Question(f"'{dim}' == '{other}'", len(holds) if is_early else None)
    ASKED.get({}).setdefault(question, users_line())
    return AFFIRMED.value is True or question in AFFIRMED.value


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _unsearchable(hashed: Callable[[Any], int]) -> Callable[[Any], int]:
    """A set or a dict of numbers would not find a symbol, and would never compare it either."""

    def guarded(dim: Any) -> int:
        package, code = _package(frame := sys._getframe(1)), frame.f_code
        if package in _KNOWING or package in _LIBRARIES or not is_run_time(dim):
            return hashed(dim)
        if dis.opname[code.co_code[frame.f_lasti]] == "CONTAINS_OP" or "get" in code.co_names:
            raise jax.errors.InconclusiveDimensionOperation(
                f"A comparison of '{dim}' with the keys of a set or a dict is inconclusive."
            )
        return hashed(dim)

    return guarded


def _asking(compare: Callable[..., Any], *, negated: bool) -> Callable[..., Any]:
    def asked(dim: Any, *others: Any) -> Any:
        package, other = _package(sys._getframe(1)), others[0] if others else 0
        found = _equals(dim, other, package) if is_run_time(dim) else None
        return compare(dim, *others) if found is None else found != negated

    return asked


def _deciding(compare: Callable[..., Any], by_values: Callable[..., Any]) -> Callable[..., Any]:
    def decided(dim: Any, other: Any) -> bool:
        try:
            return compare(dim, other)
        except jax.errors.InconclusiveDimensionOperation:
            if not is_run_time(dim) or np.ptp(1 * (found := by_values(values_of(dim - other), 0))):
                raise
            return bool(found.all())

    return decided


def _dividing(divide: Callable[..., Any], part: int | slice) -> Callable[..., Any]:
    """`part` takes what it gives from the quotient and the remainder."""

    def divided(dim: Any, divisor: Any) -> Any:
        if not (is_run_time(dim) and isinstance(divisor, numbers.Integral)):
            return divide(dim, divisor)
        quotient = dim // divisor
        return (quotient, respelled(dim - quotient * divisor))[part]

    return divided


def _respelling(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda dim, other: respelled(function(dim, other))


def _padding_first(rule: Callable[..., Any]) -> Callable[..., Any]:
    def batch(axis_data: Any, operands: Any, axes: Any, *, padding: Any, **params: Any) -> Any:
        if has_run_time(*padding) and set(params["lhs_dilation"]) == {1}:
            x, spatial = operands[0], params["dimension_numbers"].lhs_spec[2:]
            own = [axis for axis in range(x.ndim) if axis != axes[0]]
            pairs = {own[axis]: pair for axis, pair in zip(spatial, padding)}
            widths: Any = [(*pairs.get(axis, (0, 0)), 0) for axis in range(x.ndim)]
            operands, padding = [with_zeros(x, widths), operands[1]], ((0, 0),) * len(padding)
        return rule(axis_data, operands, axes, padding=padding, **params)

    return batch


@functools.cache
def mend_dimensions() -> None:
    kind: Any = type(jax.export.symbolic_shape("a")[0])
    for name in "__floordiv__", "max", "min", "rmax", "rmin":
        setattr(kind, name, _respelling(getattr(kind, name)))
    kind.__mod__, kind.__divmod__ = _dividing(kind.__mod__, 1), _dividing(kind.__divmod__, slice(2))
    kind.__hash__ = _unsearchable(kind.__hash__)
    kind.__eq__ = _asking(kind.__eq__, negated=False)
    kind.__ne__, kind.__bool__ = (_asking(f, negated=True) for f in (kind.__ne__, lambda _: True))
    for name in "__ge__", "__gt__", "__le__", "__lt__":
        setattr(kind, name, _deciding(getattr(kind, name), getattr(operator, name)))
    rules, conv = batching.fancy_primitive_batchers, primitives.conv_general_dilated_p
    rules[conv] = _padding_first(rules[conv])
