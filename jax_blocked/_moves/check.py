"""Checks run-time sizes. The result feeds the operation, so the check runs even for a view."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.limits import MAX_SIZE
from jax_blocked._xla.custom_call import custom_call
from jax_blocked._xla.portable import is_portable
from jax_blocked._xla.primitive import Arrays, Site, define_primitive, mapped_axis_first
from jax_blocked._xla.sharding import align


class Checked(enum.IntEnum):
    """What the value is, for the error message. Exported programs store these numbers."""

    SIZE = 0
    COUNT = 1
    SHARED_SIZE = 2
    OPERAND_SIZE = 3


def check(
    kind: Checked, axis: int, value: jax.Array, low: Any, high: Any, divisor: Any = 1
) -> jax.Array:
    """`value / divisor`. On CPU it fails if out of range or inexact; elsewhere it clamps."""
    operands = [
        jnp.broadcast_to(jnp.asarray(operand).astype(jnp.int32), value.shape)
        for operand in (value, low, high, divisor)
    ]
    return _bind(*operands, kind=int(kind), axis=axis, portable=is_portable())


def _bind(*operands: jax.Array, **params: Any) -> jax.Array:
    return _check_p.bind(*align(operands, operands[0].ndim), **params)


def _batch(axis_data: Any, operands: Arrays, axes: Any, **params: Any) -> tuple[Arrays, int | None]:
    if all(axis is None for axis in axes):
        return [_bind(*operands, **params)], None
    leading = (mapped_axis_first(axis_data, x, axis) for x, axis in zip(operands, axes))
    return [_bind(*leading, **params)], 0


def _lower(site: Site, operands: Arrays, **attributes: int) -> Arrays:
    value, low, high, divisor = operands
    if not site.native or 0 in value.shape:
        return [jnp.clip(value, low, high) // divisor]
    if site.devices > 1 and value.ndim:
        operands = _failing_together(*operands)
    # XLA partitions a call only if its buffers have an axis beyond the batch.
    columns = [operand[..., None] for operand in operands]
    columns[-1] = _never_inline(columns[-1], columns[0])
    [quotient] = custom_call(
        "jax_blocked_check_v1", columns, columns[:1], batch_ndim=value.ndim, **attributes
    )
    return [quotient[..., 0]]


def _failing_together(
    value: jax.Array, low: jax.Array, high: jax.Array, divisor: jax.Array
) -> Arrays:
    """Where any value is bad, the good ones become that, with a divisor of 0.

    A device that did not fail would wait for the others at the program's next collective.
    """
    is_bad = (value < low) | (value > high) | (value % divisor != 0)
    none = -MAX_SIZE - 1
    offender = jnp.where(is_bad, jnp.maximum(value, -MAX_SIZE), none).max()
    follows = (offender != none) & ~is_bad
    return jnp.where(follows, offender, value), low, high, jnp.where(follows, 0, divisor)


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
