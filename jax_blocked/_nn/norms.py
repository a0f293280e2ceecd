"""The passes of which norms are made: sums, post-ops alone, layer norms, and their gradients."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._array.tensor import divided_by_count
from jax_blocked._layout.form import Form
from jax_blocked._nn.image import Slot, along_channels, channel_slot, image_slot, sum_of_pixels
from jax_blocked._nn.operation import Apply, Flags, Kind, Operation, PixelOperation, pulled_back
from jax_blocked._nn.post_ops import BIAS, NORMALIZATION, SCALE, PostOps, float_bits
from jax_blocked._xla.blocking import zero_padding
from jax_blocked._xla.primitive import Arrays


@dataclasses.dataclass(frozen=True)
class Identity(PixelOperation):
    """For post-ops that take a pass of their own."""

    kind = Kind.normalize
    linear_in = (0,)

    form: Form

    def reference(self, *operands: Any) -> Arrays:
        return [zero_padding(operands[0], self.form)]


@dataclasses.dataclass(frozen=True)
class PostOpGradient(PixelOperation):
    """From `x`, `dy` and the operands of a whole normalization to cotangents, but the center's."""

    kind = Kind.normalize_gradient
    linear_in = (1,)

    form: Form
    post_ops: PostOps

    @property
    def operands(self) -> tuple[Slot, ...]:
        return super().operands * 2 + self.post_ops.slots(self.form)

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.operands[:1] + self.operands[3:]

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        return {**super().fields, "post_ops": self.post_ops.encoded}

    def reference(self, *operands: Any) -> Arrays:
        def normalized(x: jax.Array, *rest: jax.Array) -> Arrays:
            return [self.post_ops.reference(zero_padding(x, self.form), self.form, *rest)]

        x, dy, *rest = operands
        return pulled_back(normalized, [x, *rest], [dy], (True, False, True, True, True))


@dataclasses.dataclass(frozen=True)
class Sums(PixelOperation):
    """From `x` to each channel's sum."""

    kind = Kind.moments
    linear_in = (0,)

    form: Form

    @property
    def results(self) -> tuple[Slot, ...]:
        return (channel_slot(self.form),)

    def reference(self, *operands: Any) -> Arrays:
        return [sum_of_pixels(operands[0], self.form)]


@dataclasses.dataclass(frozen=True)
class Moments(PixelOperation):
    """From `x` and `center` to `x`, and each channel's sums of `x - center` and of its square.

    The gradient that comes back to the `x` that it passes on joins the pass for the sums' own.
    """

    kind = Kind.moments

    form: Form

    @property
    def operands(self) -> tuple[Slot, ...]:
        return image_slot(self.form), channel_slot(self.form)

    @property
    def results(self) -> tuple[Slot, ...]:
        return image_slot(self.form)._replace(is_passed_on=True), *self.operands[1:] * 2

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        return {**super().fields, "centered": [1]}

    def reference(self, *operands: Any) -> Arrays:
        x, center = operands
        centered = zero_padding(x - along_channels(center, self.form), self.form)
        return [x, *(sum_of_pixels(power, self.form) for power in (centered, jnp.square(centered)))]

    def pullback(self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: Flags) -> Any:
        """Its results are saved too. A center that moves counts all pixels."""
        (_, center, x, sums, _), (dx, dsums, dsquares) = saved, cotangents
        pixels = math.prod(x.shape[: x.ndim - len(self.form.stored_shape)] + self.form.shape[:-1])
        [dx] = apply(
            Identity(self.form), x, center, 2 * dsquares, dsums, dx, post_ops=NORMALIZATION
        )
        return dx, -dsums * jnp.asarray(pixels, dsums.dtype) - 2 * dsquares * sums


@dataclasses.dataclass(frozen=True)
class LayerNorm(PixelOperation):
    """Of each pixel, over its channels. Unless it is `centered`, this is an RMS norm."""

    kind = Kind.layer_norm

    form: Form
    epsilon: float
    centered: bool

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        options: dict[str, Sequence[Any]] = {
            "epsilon": [float_bits(self.epsilon)],
            "centered": [self.centered],
        }
        return {**super().fields, **options}

    def reference(self, *operands: Any) -> Arrays:
        def mean(x: jax.Array) -> jax.Array:
            return divided_by_count(x.sum((1, -1), keepdims=True), self.form.shape[-1])

        x = zero_padding(operands[0], self.form)
        if self.centered:
            x = zero_padding(x - mean(x), self.form)
        return [zero_padding(x * lax.rsqrt(mean(jnp.square(x)) + self.epsilon), self.form)]


@dataclasses.dataclass(frozen=True)
class LayerNormGradient(Operation):
    """From `x`, `dy` and `scale` to `dx`, `dscale` and `dbias`."""

    kind = Kind.layer_norm_gradient
    linear_in = (1,)
    widens = True
    post_ops = PostOps((SCALE, BIAS))

    of: LayerNorm

    @property
    def operands(self) -> tuple[Slot, ...]:
        return *self.of.results * 2, channel_slot(self.of.form)

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.of.results + self.post_ops.slots(self.of.form)

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        return self.of.fields

    def reference(self, *operands: Any) -> Arrays:
        def normalized(x: jax.Array, *vectors: jax.Array) -> Arrays:
            return [self.post_ops.reference(self.of.reference(x)[0], self.of.form, *vectors)]

        x, dy, scale = operands
        return pulled_back(normalized, [x, scale, jnp.zeros_like(scale)], [dy], (True,) * 3)
