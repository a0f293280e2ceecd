"""Assertions that eager calls and `checkify` see, and that cost other programs nothing.

A bare `checkify.debug_check` is an effect, which keeps `jit` off its fast path and a program from
being serialized. But before JAX 0.12.2, `checkify` also looks into the `call_jaxpr` of any
primitive. Later ones refuse that, and have no other public way.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_blocked._xla.primitive import Arrays, mapped_axis_first
from jax_blocked._xla.sharding import align


def asserted(x: jax.Array, fails: jax.Array, message: str, *numbers: jax.Array) -> jax.Array:
    """The integers `x`. Without `jit` or under `checkify`, it is an error if any element `fails`.

    The arrays have one shape, and `message` is formatted with the numbers of one that does.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:
        return x  # Under `set_mesh`, `checkify` fails on any check inside `shard_map`.
    operands = align([x, fails, *numbers], x.ndim)
    if jax.__version_info__ >= (0, 12, 2):
        return _assert_p.bind(*operands, message=message)[0]
    jaxpr = _assertion(message, jax.enable_x64.value, *map(jax.typeof, operands))
    return _assert_p.bind(*operands, call_jaxpr=jaxpr, message=message)[0]


def of_one(chosen: jax.Array, numbers: Arrays) -> Arrays:
    """The integers at one chosen place, if there is any."""
    found = []
    for number in numbers:
        found.append(jnp.max(number, where=chosen, initial=jnp.iinfo(number.dtype).min))
        chosen &= number == found[-1]
    return found


@functools.lru_cache(maxsize=256)
def _assertion(message: str, x64: bool, *avals: Any) -> Any:
    """`x64` is only a part of the cache's key."""

    def run(x: jax.Array, fails: jax.Array, *numbers: jax.Array) -> Arrays:
        checkify.debug_check(~fails.any(), message, *of_one(fails, numbers))
        return [x]

    return jax.make_jaxpr(run)(*avals)


class _Assertion(Primitive):
    multiple_results = True

    def bind(self, *operands: Any, **params: Any) -> Any:
        if "subfuns" in params:  # From `checkify`, which has put its errors before the operands.
            return params["subfuns"][0].call_wrapped(*operands)
        return super().bind(*operands, **params)


def is_at_hand(x: Any) -> bool:
    """Whether the host can read it."""
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)


def _run(x: jax.Array, fails: jax.Array, *numbers: jax.Array, message: str, **_: Any) -> Arrays:
    if is_at_hand(fails) and (found := np.asarray(jax.device_get(fails))).any():
        first = (np.asarray(number)[found][0] for number in jax.device_get(numbers))
        raise jax.errors.JaxRuntimeError(message.format(*first))
    return [x]


def _batch(axis_data: Any, operands: Arrays, axes: Any, **params: Any) -> tuple[Arrays, list[Any]]:
    if all(axis is None for axis in axes):
        return _assert_p.bind(*operands, **params), [None]
    x, fails, *numbers = map(functools.partial(mapped_axis_first, axis_data), operands, axes)
    return [asserted(x, fails, params["message"], *numbers)], [0]


_assert_p = _Assertion("blocked_assert")
_assert_p.def_impl(_run)
_assert_p.def_abstract_eval(lambda x, *_, **__: [x])
batching.fancy_primitive_batchers[_assert_p] = _batch
mlir.register_lowering(_assert_p, lambda ctx, x, *_, **__: [x])
