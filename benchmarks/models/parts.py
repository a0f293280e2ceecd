"""What the networks have besides Flax's layers, in plain `jax.numpy`. Images are channels-last."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

Layer = Callable[[Any], Any]


def identity(x: Any) -> Any:
    return x


class Branches(nnx.Module):
    """Combines two functions of its input."""

    def __init__(self, left: Layer, right: Layer = identity) -> None:
        self.left, self.right = left, right


class Sum(Branches):
    def __call__(self, x: Any) -> Any:
        return self.left(x) + self.right(x)


class Product(Branches):
    def __call__(self, x: Any) -> Any:
        return self.left(x) * self.right(x)


class Concatenation(Branches):
    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([self.left(x), self.right(x)], -1)


class OnSecondHalf(nnx.Module):
    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    def __call__(self, x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first, self.layer(second)], -1)


class Shuffle(nnx.Module):
    def __init__(self, groups: int) -> None:
        self.groups = groups

    def __call__(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], self.groups, -1).swapaxes(-1, -2).reshape(x.shape)


class PixelShuffle(nnx.Module):
    """By 2, in PyTorch's order."""

    def __call__(self, x: jax.Array) -> jax.Array:
        n, h, w, _ = x.shape
        return x.reshape(n, h, w, -1, 2, 2).transpose(0, 1, 4, 2, 5, 3).reshape(n, 2 * h, 2 * w, -1)


class Upsample(nnx.Module):
    """By 2, bilinearly."""

    def __call__(self, x: jax.Array) -> jax.Array:
        n, h, w, c = x.shape
        return jax.image.resize(x, (n, 2 * h, 2 * w, c), "bilinear")


class Pool(nnx.Module):
    """With a stride of 2."""

    def __init__(self, function: Callable[..., Any], size: int) -> None:
        self.function, self.size, self.padding = function, size, (size - 1) // 2

    def __call__(self, x: Any) -> Any:
        rank = x.ndim - 2
        return self.function(x, (self.size,) * rank, (2,) * rank, [(self.padding,) * 2] * rank)


class Mean(nnx.Module):
    def __init__(self, *, keepdims: bool = False) -> None:
        self.keepdims = keepdims

    def __call__(self, x: Any) -> Any:
        return x.mean((1, 2), keepdims=self.keepdims)


class Scale(nnx.Module):
    def __init__(self, channels: int) -> None:
        self.gain = nnx.Param(jnp.ones(channels))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.gain[...].astype(x.dtype)


def exact_gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x, approximate=False)
