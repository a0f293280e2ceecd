"""Zeros the padding of a stored array, in a form that XLA compiles well."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.form import Form
from jax_blocked._moves.movement import OneToOne, define_move
from jax_blocked._xla.blocking import zero_padding, zero_unless
from jax_blocked._xla.primitive import Arrays, Site

# From this rank on, jaxlib 0.10.2 and 0.11.0 crash on CPU where a product feeds a sum directly.
CRASHING_RANK = 7


def clear_padding(data: jax.Array, form: Form, sizes: jax.Array | None = None) -> jax.Array:
    """The stored array with zeros in its padding. Its cotangent gets zeros there too.

    It also keeps a product on one side apart from a sum on the other, so use it even where `form`
    has no padding.
    """
    if not form.has_padding and not isinstance(data, jax.core.Tracer):
        return data
    move = ClearPadding(form.trailing(form.batch_ndim))
    return move(data, *([] if sizes is None else [sizes]))[0]


@dataclasses.dataclass(frozen=True)
class ClearPadding(OneToOne):
    """A primitive, because only its lowering sees the axes that `vmap` adds."""

    primitive = define_move("blocked_clear_padding")

    source: Form

    @property
    def target(self) -> Form:  # type: ignore[override]
        return self.source

    @property
    def passes(self) -> int:
        return 0  # XLA fuses it into its neighbours.

    def transposed(self) -> ClearPadding:
        return self

    def lower(self, site: Site, xs: Arrays, sizes: Arrays) -> Arrays:
        [x] = xs
        may_crash = (
            site.on_cpu and x.ndim >= CRASHING_RANK and jnp.issubdtype(x.dtype, jnp.floating)
        )
        if self.source.has_padding or not may_crash:
            return [zero_padding(x, self.source, *sizes)]
        # A select that keeps everything. XLA does not see through it, but LLVM does.
        longest = max(range(x.ndim), key=lambda a: x.shape[a] if type(x.shape[a]) is int else 0)
        return [zero_unless(lax.broadcasted_iota(jnp.uint8, x.shape, longest) | 1 != 0, x)]
