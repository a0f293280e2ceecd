"""Checks run-time sizes. The result feeds the operation, so the check runs even for a view."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._xla.assertion import asserted
from jax_blocked._xla.blocking import BAD_SIZE
from jax_blocked._xla.custom_call import custom_call
from jax_blocked._xla.failure import across_shard_map, failing_together, is_bad
from jax_blocked._xla.portable import is_portable
from jax_blocked._xla.primitive import Arrays, Site, define_primitive, mapped_axis_first
from jax_blocked._xla.sharding import align


class Checked(enum.IntEnum):
    """What the value is, for the error message. Exported programs store these numbers."""

    SIZE = 0
    COUNT = 1
    SHARED_SIZE = 2
    OPERAND_SIZE = 3
    ZERO_POINT = 4
    FACTOR = 5


# As the handler words them. They take the value, its least and greatest, and the divisor.
_MESSAGES = {
    Checked.SIZE: "size {0} of axis AXIS is outside {1}..{2}; to clamp it, give with_sizes "
    'mode="clip"',
    Checked.COUNT: "the {0} elements present do not fit the target shape, which holds a multiple "
    "of {3} within {1}..{2}",
    Checked.SHARED_SIZE: "examples that the result merges have the sizes {0} and {1} along axis "
    "AXIS, which must agree",
    Checked.OPERAND_SIZE: "the operands have the sizes {1} and {0} along axis AXIS, which must "
    "agree",
    Checked.ZERO_POINT: "the zero point {0} is no value of the dtype to quantize to; clip it, or "
    "choose a wider dtype",
    Checked.FACTOR: "size {0} of axis AXIS is no multiple of {3}, which the function needs",
}


def check(
    kind: Checked, axis: int, value: jax.Array, low: Any, high: Any, divisor: Any = 1
) -> jax.Array:
    """`value / divisor`. It fails if out of range or inexact, or where it cannot gives BAD_SIZE."""
    operands: Arrays = [
        jnp.broadcast_to(jnp.asarray(operand).astype(jnp.int32), value.shape)
        for operand in (value, low, high, divisor)
    ]
    operands = align(operands, value.ndim)
    if not _has_handler():
        value = asserted(operands[0], is_bad(*operands), _message(kind, axis), *operands)
        operands = [value, *operands[1:]]
    if not is_portable():
        operands = across_shard_map(operands)
    return _bind(*operands, kind=int(kind), axis=axis, portable=is_portable())


def refuse(kind: Checked, axis: int, *operands: Any) -> NoReturn:
    """With a value, its least and greatest, and a divisor, which may have any width."""
    raise jax.errors.JaxRuntimeError(_message(kind, axis).format(*operands))


def in_one_call(*static_argnums: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compiles a function that checks sizes, where a handler can raise its errors."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = jax.jit(function, static_argnums=static_argnums, inline=True)

        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            return (compiled if _has_handler() else function)(*arguments)

        return run

    return decorate


def _has_handler() -> bool:
    return not is_portable() and jax.default_backend() == "cpu"


def _message(kind: Checked, axis: int) -> str:
    return "jax_blocked: " + _MESSAGES[kind].replace("AXIS", str(axis))


def _bind(*operands: jax.Array, **params: Any) -> jax.Array:
    return _check_p.bind(*align(operands, operands[0].ndim), **params)


def _batch(axis_data: Any, operands: Arrays, axes: Any, **params: Any) -> tuple[Arrays, int | None]:
    if all(axis is None for axis in axes):
        return [_bind(*operands, **params)], None
    leading = (mapped_axis_first(axis_data, x, axis) for x, axis in zip(operands, axes))
    return [_bind(*leading, **params)], 0


def _lower(site: Site, operands: Arrays, **attributes: int) -> Arrays:
    value, *_, divisor = operands
    if not site.native or 0 in value.shape:
        return [jnp.where(is_bad(*operands), BAD_SIZE, value // divisor)]
    if site.devices > 1 and value.ndim:
        operands = failing_together(operands)
    # XLA partitions a call only if its buffers have an axis beyond the batch.
    columns = [operand[..., None] for operand in operands]
    columns[-1] = _never_inline(columns[-1], columns[0])
    [quotient] = custom_call(
        "jax_blocked_check_v1", columns, columns[:1], batch_ndim=value.ndim, **attributes
    )
    return [quotient[..., 0]]


def _never_inline(divisor: jax.Array, value: jax.Array) -> jax.Array:
    """The same `divisor`, never negative, behind a microsecond of work that XLA cannot fold.

    XLA runs a program of under 1,000 operations inline, and `jit` then reports its failure as a
    ValueError in place of a JaxRuntimeError.
    """
    width = 1 + 1024 // (value.size if isinstance(value.size, int) else 1)
    noise = value ^ lax.broadcasted_iota(jnp.int32, (*value.shape[:-1], width), value.ndim - 1)
    return jnp.maximum(divisor, jnp.minimum(noise.min(-1, keepdims=True), 0))


_check_p = define_primitive(
    "blocked_check_size",
    abstract_eval=lambda avals, **_: avals[:1],
    lower=_lower,
    batch=_batch,
    multiple_results=False,
)
