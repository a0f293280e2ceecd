"""Mends what JAX's symbolic dimensions lack. For symbols other than ours, nothing changes.

- JAX says that a symbol equals nothing but itself, so one Python branch would silently serve all.
- It tells quotients apart by their spelling, so two ways to halve an image could not be added.
- It cannot order products, such as an image's tokens. Ours have bounds, so all sizes can be tried.
- It cannot `vmap` a convolution whose padding is symbolic, as Equinox does for strided "SAME".
"""

from __future__ import annotations

import functools
import linecache
import operator
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import primitives
from jax.interpreters import batching

from jax_blocked._xla.blocking import with_zeros
from jax_blocked._xla.symbols import has_run_time, is_run_time, may_be_zero, respelled, values_of

# These compare symbols only to take a shortcut, or to check their arguments.
_KNOWING = {"jax", "jaxlib", "jax_blocked", "numpy", "opt_einsum", "einops", "jaxtyping", "optree"}
_KNOWING |= {"flax", "equinox", "haiku", "keras", "optax", "qwix", *sys.stdlib_module_names}


def _is_size(value: Any, like: Any) -> bool:
    if jax.export.is_symbolic_dim(value):
        return value.scope is like.scope
    return (
        hasattr(value, "__index__")
        and not isinstance(value, jax.Array)
        and not getattr(value, "ndim", 0)
    )


def _refusing(compare: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(dim: Any, *others: Any) -> Any:
        caller, [other] = sys._getframe(1), others or [0]
        is_models = caller.f_globals.get("__name__", "").partition(".")[0] not in _KNOWING
        if is_models and is_run_time(dim) and _is_size(other, dim) and may_be_zero(dim - other):
            line = linecache.getline(caller.f_code.co_filename, caller.f_lineno).lstrip()
            kind = "assertion on" if line.startswith("assert") else "comparison"
            raise jax.errors.InconclusiveDimensionOperation(
                f"The {kind} '{dim}' == '{other}' is inconclusive."
            )
        return compare(dim, *others)

    return guarded


def _deciding(compare: Callable[..., Any], by_values: Callable[..., Any]) -> Callable[..., Any]:
    def decided(dim: Any, other: Any) -> bool:
        try:
            return compare(dim, other)
        except jax.errors.InconclusiveDimensionOperation:
            if (
                is_run_time(dim)
                and np.ptp(1 * (found := by_values(values_of(dim - other), 0))) == 0
            ):
                return bool(found.all())
            raise

    return decided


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
    divide = kind.__floordiv__
    kind.__floordiv__ = lambda dim, divisor: respelled(divide(dim, divisor))
    kind.__eq__, kind.__ne__ = _refusing(kind.__eq__), _refusing(kind.__ne__)
    for name in "__ge__", "__gt__", "__le__", "__lt__":
        setattr(kind, name, _deciding(getattr(kind, name), getattr(operator, name)))
    kind.__bool__ = _refusing(lambda _: True)
    rules, conv = batching.fancy_primitive_batchers, primitives.conv_general_dilated_p
    rules[conv] = _padding_first(rules[conv])
