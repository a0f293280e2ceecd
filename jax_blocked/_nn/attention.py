"""Attention and its gradient, on stored arrays. Neither stores the scores."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._layout.shapes import Dim
from jax_blocked._nn.image import Held, Slot, image_form
from jax_blocked._nn.operation import Apply, Flags, Kind, Operation, pulled_back
from jax_blocked._nn.post_ops import float_bits
from jax_blocked._xla.blocking import block, unblock
from jax_blocked._xla.primitive import Arrays

# In the order of their codes in docs/format.md.
_SCORE_OPS: dict[str, Any] = {
    "multiply": operator.mul,
    "divide": operator.truediv,
    "add": operator.add,
    "at_least": operator.ge,
    "above": operator.gt,
    "softmax": jax.nn.softmax,
    "bfloat16": lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
    "float16": lambda x: x.astype(jnp.float16).astype(x.dtype),
}
MOST_SCORE_OPS = 16


class Order(enum.IntEnum):
    """How heads lie: side by side as a sequence's blocked channels, within tokens, or around."""

    BLOCKED, BY_TOKEN, BY_HEAD = range(3)


class Heads(NamedTuple):
    """Those of one example."""

    order: Order
    tokens: Dim
    heads: int
    width: int

    @property
    def form(self) -> Form:
        if self.order == Order.BLOCKED:
            return image_form((self.tokens,), self.heads * self.width)
        outer = self.tokens, self.heads
        return Form(ROW_MAJOR, (*outer[:: 1 if self.order == Order.BY_TOKEN else -1], self.width))

    @property
    def slot(self) -> Slot:
        return Slot(self.form.stored_shape, True, self.form, held=Held.NARROW)

    def by_head(self, stored: jax.Array) -> jax.Array:
        if self.order == Order.BY_HEAD:
            return stored
        return unblock(stored, self.form).reshape(stored.shape[0], *self[1:]).swapaxes(1, 2)

    def stored(self, x: jax.Array) -> jax.Array:
        x = x if self.order == Order.BY_HEAD else x.swapaxes(1, 2)
        return block(x.reshape(x.shape[0], *self.form.shape), self.form)


class ScoreOp(NamedTuple):
    """A mask compares two operands of int32 or bool, and gives `fill` where that fails."""

    name: str
    slots: tuple[Slot, ...] = ()  # Of examples, heads, queries and keys, or with 1 for some.
    fill: float = 0.0

    def __call__(self, x: jax.Array, *operands: jax.Array) -> jax.Array:
        function = _SCORE_OPS[self.name]
        if len(operands) < 2:
            return function(x, *operands)
        return jnp.where(function(*(side.astype(jnp.int32) for side in operands)), x, self.fill)


@dataclasses.dataclass(frozen=True)
class Attention(Operation):
    """From `q`, `k`, `v` and the operands of its ops to `y`. One of those ops is the softmax."""

    kind = Kind.attention
    widens = True

    q: Heads
    k: Heads
    v: Heads
    y: Heads
    ops: tuple[ScoreOp, ...]

    @cached_property
    def operands(self) -> tuple[Slot, ...]:
        others = itertools.chain(*(op.slots for op in self.ops))
        return self.q.slot, self.k.slot, self.v.slot, *others

    @property
    def results(self) -> tuple[Slot, ...]:
        return (self.y.slot,)

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        codes = ((list(_SCORE_OPS).index(op.name), float_bits(op.fill)) for op in self.ops)
        return {
            "heads": [self.q.heads, self.k.heads, self.k.width, self.v.width],
            "orders": [x.order for x in (self.q, self.k, self.v, self.y)],
            "score_ops": list(itertools.chain(*codes)),
        }

    def reference(self, *operands: Any) -> Arrays:
        q, k, v = (heads.by_head(x) for heads, x in zip((self.q, self.k, self.v), operands))
        k, v = (jnp.repeat(x, self.q.heads // self.k.heads, 1) for x in (k, v))
        scores, rest = jnp.einsum("nhtd,nhsd->nhts", q, k), iter(operands[3:])
        for op in self.ops:
            scores = op(scores, *(next(rest) for _ in op.slots))
        return [self.y.stored(scores @ v)]

    def pullback(self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: Flags) -> Any:
        if any(wanted[3:]):
            return None
        return *apply(AttentionGradient(self), *saved, *cotangents), *[None] * len(wanted[3:])


@dataclasses.dataclass(frozen=True)
class AttentionGradient(Operation):
    """From the operands of `of` and `dy` to `dq`, `dk` and `dv`."""

    kind = Kind.attention_gradient
    widens = True

    of: Attention

    @property
    def linear_in(self) -> tuple[int, ...]:  # type: ignore[override]
        return (len(self.of.operands),)

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.of.operands + self.of.results

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.of.operands[:3]

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        return self.of.fields

    def reference(self, *operands: Any) -> Arrays:
        return pulled_back(
            self.of.reference,
            operands[:-1],
            operands[-1:],
            (True,) * 3 + (False,) * (len(operands) - 4),
        )
