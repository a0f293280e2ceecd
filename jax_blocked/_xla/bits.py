"""Moves any dtype through plain array operations, past what XLA mishandles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._xla.primitive import Arrays

Move = Callable[[Arrays], Arrays]


def is_under_a_byte(dtype: Any) -> bool:
    return dtype != jnp.bool_ and jax.dtypes.itemsize_bits(dtype) < 8


def _byte_pairs(x: jax.Array) -> jax.Array:
    """By shifts, because an export cannot bitcast a symbolic shape to another rank."""
    bits = lax.bitcast_convert_type(x, jnp.uint16)
    return jnp.stack([bits, bits >> 8], -1).astype(jnp.uint8)


def _joined(pairs: jax.Array) -> jax.Array:
    low, high = jnp.unstack(pairs.astype(jnp.uint16), axis=-1)
    return low | high << 8


def keeping_bits(move: Move, xs: Arrays, on_cpu: bool) -> Arrays:
    """`move(xs)`, on a stand-in where XLA would change the elements or abort."""
    dtype = xs[0].dtype
    move_words = jax.vmap(move, in_axes=-1, out_axes=-1)
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        words = move_words([jax.random.key_data(x) for x in xs])
        return [jax.random.wrap_key_data(w, impl=jax.random.key_impl(xs[0])) for w in words]
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits in (4, 8, 16):
        # XLA widens narrow floats even to move them, which rewrites their NaNs, so integers move.
        # On CPU, LLVM turns a padded uint16 back into a bfloat16; it leaves pairs of bytes alone.
        moved: Arrays
        if on_cpu and dtype == jnp.bfloat16:
            moved = [_joined(pairs) for pairs in move_words([_byte_pairs(x) for x in xs])]
        else:
            bits = jnp.dtype(f"uint{jnp.finfo(dtype).bits}")
            moved = keeping_bits(move, [lax.bitcast_convert_type(x, bits) for x in xs], on_cpu)
        return [lax.bitcast_convert_type(result, dtype) for result in moved]
    if on_cpu and jnp.issubdtype(dtype, jnp.integer) and is_under_a_byte(dtype):
        # XLA concatenates these as if they were bytes, and writes past the result.
        return [result.astype(dtype) for result in move([x.astype(jnp.int8) for x in xs])]
    return move(xs)
