"""Constants that are part of the program's text, and only where that is lowered.

JAX passes all but the smallest as arguments, at a cost in each call, even to a branch for another
platform. XLA then cannot fold them either.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir


@dataclasses.dataclass(frozen=True, eq=False)
class _Held:
    array: Any = dataclasses.field(repr=False)
    aval: Any


def embedded(array: Any) -> jax.Array:
    return _constant_p.bind(held=_Held(array, jax.typeof(array)))


_constant_p = Primitive("jax_blocked_constant")
_constant_p.def_impl(lambda held: jax.device_put(held.array))
_constant_p.def_abstract_eval(lambda held: held.aval)
mlir.register_lowering(
    _constant_p, lambda _, held: [mlir.ir_constant(np.asarray(held.array, held.aval.dtype))]
)
