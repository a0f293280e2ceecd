"""Batch normalization: its statistics, its passes and their gradients."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._array.tensor import divided_by_count
from jax_blocked._layout.form import Form
from jax_blocked._layout.shapes import Shape
from jax_blocked._nn.epilogue import ACTIVATIONS, activate
from jax_blocked._nn.image import along_channels, image_slot
from jax_blocked._nn.operation import Apply, Operation, Slot, reference_pullback
from jax_blocked._xla.blocking import zero_padding
from jax_blocked._xla.primitive import Arrays


def statistics(
    x: jax.Array, form: Form, *, two_passes: bool, pooled: Callable[[Arrays], Arrays]
) -> tuple[jax.Array, jax.Array]:
    """Each channel's mean and variance, over images that are stored as `form`.

    `pooled` averages over whatever other devices share the batch.
    """

    def means(center: jax.Array) -> Arrays:
        return pooled([_per_pixel(total, x, form) for total in Moments(form)(x, center)])

    center = jnp.zeros(form.shape[-1], x.dtype)
    offset, square = means(center)
    if two_passes:
        # An infinite center would turn an infinite mean into NaN.
        center = lax.stop_gradient(jnp.where(jnp.isfinite(offset), offset, 0))
        offset, square = means(center)
    return center + offset, jnp.maximum(0.0, square - jnp.square(offset))


def _per_pixel(total: jax.Array, x: jax.Array, form: Form) -> jax.Array:
    return divided_by_count(total, math.prod(x.shape[:-4] + form.shape[:2]))


@dataclasses.dataclass(frozen=True)
class Moments(Operation):
    """From `x` and `center` to each channel's sums of `x - center` and of its square."""

    target = "jax_blocked_moments_v1"

    form: Form

    @property
    def operands(self) -> tuple[Slot, ...]:
        return image_slot(self.form), Slot(self.form.shape[-1:])

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.operands[1:] * 2

    def reference(self, *operands: Any) -> Arrays:
        x, center = operands
        centered = zero_padding(x - along_channels(center)[None], self.form)
        sums = (power.sum((0, 2, 3)) for power in (centered, jnp.square(centered)))
        return [total.ravel()[: center.size] for total in sums]


@dataclasses.dataclass(frozen=True)
class Normalize(Operation):
    """From `x`, `center`, `scale` and `bias` to `activation((x - center) * scale + bias)`."""

    target = "jax_blocked_normalize_v1"

    form: Form
    activation: str | None

    @property
    def operands(self) -> tuple[Slot, ...]:
        return image_slot(self.form), *[Slot(self.form.shape[-1:])] * 3

    @property
    def results(self) -> tuple[Slot, ...]:
        return (image_slot(self.form),)

    @property
    def attributes(self) -> dict[str, Any]:
        return {"activation": ACTIVATIONS.index(self.activation)}

    def reference(self, *operands: Any) -> Arrays:
        center, scale, bias = (along_channels(values)[None] for values in operands[1:])
        x = zero_padding(operands[0], self.form)
        return [activate((x - center) * scale + bias, self.activation)]

    def pullback(
        self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...]
    ) -> Sequence[Any]:
        x, center, scale, bias = saved
        zeros = jnp.zeros_like(bias)
        dx, dscale, dbias = apply(
            NormalizeGradient(self), x, *cotangents, center, scale, bias, zeros, zeros
        )
        return dx, -scale * dbias, dscale, dbias


@dataclasses.dataclass(frozen=True)
class NormalizeSums(Operation):
    """From `x`, `dy`, `center`, `scale` and `bias` to `dscale` and `dbias`."""

    target = "jax_blocked_normalize_sums_v1"

    of: Normalize

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.of.results + self.of.operands

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.of.operands[2:]

    @property
    def attributes(self) -> dict[str, Any]:
        return self.of.attributes

    def reference(self, *operands: Any) -> Arrays:
        x, dy, *parameters = operands
        return reference_pullback(self.of, [x, *parameters], [dy], (False, False, True, True))


@dataclasses.dataclass(frozen=True)
class NormalizeGradient(NormalizeSums):
    """Also takes `slope` and `offset`, and first gives `dx + (x - center) * slope + offset`."""

    target = "jax_blocked_normalize_grad_v1"

    @property
    def operands(self) -> tuple[Slot, ...]:
        return super().operands + self.of.operands[2:]

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.of.results + super().results

    def reference(self, *operands: Any) -> Arrays:
        x, dy, center, scale, bias, slope, offset = operands
        wanted = True, False, True, True
        dx, *sums = reference_pullback(self.of, [x, center, scale, bias], [dy], wanted)
        center, slope, offset = (along_channels(v)[None] for v in (center, slope, offset))
        centered = zero_padding(x, self.of.form) - center
        # A zero slope adds nothing, even where x is infinite.
        indirect = jnp.where(jnp.isfinite(centered) | (slope != 0), centered, 0) * slope + offset
        return [dx + indirect, *sums]


@dataclasses.dataclass(frozen=True)
class NormalizeBatch(Operation):
    """From `x`, its own `mean` and `var`, `scale` and `bias` to the normalized `x`.

    Knowing whose statistics they are, it sends their gradient to `x` without a pass of its own.
    """

    target = Normalize.target

    of: Normalize
    epsilon: float

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.of.operands + self.of.operands[-1:]

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.of.results

    @property
    def attributes(self) -> dict[str, Any]:
        return self.of.attributes

    @property
    def couples_examples(self) -> bool:
        return True

    def call_parameters(self, batch: Shape, *parameters: jax.Array) -> Arrays:
        mean, var, scale, bias = parameters
        return mean, scale * lax.rsqrt(var + self.epsilon), bias

    def reference(self, *operands: Any) -> Arrays:
        x, mean, var, scale, bias = operands
        # The given values, with the derivatives of x's statistics. XLA drops the unused sums.
        center, form = lax.stop_gradient(mean), self.of.form
        offset, square = (
            _per_pixel(total, x, form) for total in Moments(form).reference(x, center)
        )
        mean, var = _valued(center + offset, mean), _valued(square - jnp.square(offset), var)
        return self.of.reference(x, *self.call_parameters((), mean, var, scale, bias))

    def pullback(
        self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...]
    ) -> Sequence[Any]:
        x, mean, var, scale, bias = saved
        inverse = lax.rsqrt(var + self.epsilon)
        operands = x, *cotangents, mean, scale * inverse, bias
        dfactor, dbias = apply(NormalizeSums(self.of), *operands)
        share = _per_pixel(-scale * inverse, x, self.of.form)
        slope, offset = share * jnp.square(inverse) * dfactor, share * dbias
        dx, _, _ = apply(NormalizeGradient(self.of), *operands, slope, offset)
        return dx, None, None, dfactor * inverse, dbias


@jax.custom_jvp
def _valued(derived: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, which equals `derived`, with `derived`'s derivatives."""
    return value


_valued.defjvp(lambda primals, tangents: (_valued(*primals), tangents[0]))
