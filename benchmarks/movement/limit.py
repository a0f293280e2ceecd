"""The limit of any data movement: a plain copy."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import library
from benchmarks.timing import Rival, fastest, reusing_output

_METHODS = ("memcpy", "vector loop", "streaming")  # In the order of copy.cc.
_PATTERN = np.tile(np.arange(251, dtype=np.uint8), 256)


def _copy(x: jax.Array, method: jax.Array) -> list[jax.Array]:
    return [jax.ffi.ffi_call(library.target("BenchmarkCopy"), x)(x, method)]


@functools.lru_cache(maxsize=4)
def copy_rival(size: int) -> Rival:
    """The fastest way for the CPU's threads to copy `size` bytes into a reused buffer."""
    data = np.resize(_PATTERN, size)
    rivals = [
        reusing_output(name, _copy, [data, np.int32(i)]).checked([data])
        for i, name in enumerate(_METHODS)
    ]
    return fastest(rivals, rounds=3)


def empty_call(results: Sequence[np.ndarray], *inputs: jax.Array) -> Sequence[jax.Array]:
    """A custom call with such results that does nothing."""
    shapes = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in results]
    return jax.ffi.ffi_call(library.target("BenchmarkNothing"), shapes)(*inputs)


def device_copy_rival(size: int) -> Rival:
    """XLA's own copy, on any device."""
    data = np.arange(size // 4, dtype=np.uint32)
    return reusing_output("device copy", lambda x: [jnp.copy(x)], [data]).checked([data])
