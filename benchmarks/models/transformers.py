"""Transformers in stock Flax, with the sizes of published ones."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from .parts import Layer, exact_gelu


def _made(layer: Any, *args: Any, **options: Any) -> Any:
    return layer(*args, **options, rngs=nnx.Rngs(0))


class Block(nnx.Module):
    """With a `past`, it attends to so many cached tokens too."""

    def __init__(self, width: int, heads: int, activation: Layer, past: int) -> None:
        self.query, self.key, self.value = (
            _made(nnx.LinearGeneral, width, (heads, width // heads)) for _ in range(3)
        )
        self.out = _made(nnx.LinearGeneral, (heads, width // heads), width, axis=(-2, -1))
        self.wide = _made(nnx.Linear, width, 4 * width)
        self.narrow = _made(nnx.Linear, 4 * width, width)
        self.norms = nnx.List(_made(nnx.LayerNorm, width) for _ in range(2))
        self.activation = activation
        shape = 1, past, heads, width // heads
        self.cache = nnx.List(nnx.Cache(jnp.zeros(shape)) for _ in range(2 * bool(past)))

    def attend(self, x: jax.Array, **masks: Any) -> jax.Array:
        k, v = self.key(x), self.value(x)
        if len(self.cache):
            k, v = (
                jnp.concatenate([a[...].astype(b.dtype), b], 1) for a, b in zip(self.cache, (k, v))
            )
        return self.out(jax.nn.dot_product_attention(self.query(x), k, v, **masks))

    def expand(self, x: jax.Array) -> jax.Array:
        return self.narrow(self.activation(self.wide(x)))


class Transformer(nnx.Module):
    """`stem` is an embedding, or convolutions whose pixels become tokens.

    It gives all tokens, their mean, classes from a token of its own, or the next word's logits.
    """

    def __init__(
        self,
        stem: nnx.Module,
        tokens: int,
        width: int,
        heads: int,
        depth: int,
        gives: str,
        past: int = 0,
    ) -> None:
        self.stem, self.gives = stem, gives
        self.is_bert = isinstance(stem, nnx.Embed) and gives != "word"  # Its norms come last.
        self.positions = nnx.Param(jnp.zeros((tokens, width)))
        activation = jax.nn.gelu if gives == "word" else exact_gelu
        self.blocks = nnx.List(Block(width, heads, activation, past) for _ in range(depth))
        self.norm = _made(nnx.LayerNorm, width)
        if gives == "classes":
            self.first, self.head = (
                nnx.Param(jnp.zeros((1, 1, width))),
                _made(nnx.Linear, width, 1000),
            )

    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = self.stem(inputs)
        x = x.reshape(len(x), -1, x.shape[-1])
        if self.gives == "classes":
            x = jnp.concatenate([jnp.tile(self.first[...].astype(x.dtype), (len(x), 1, 1)), x], 1)
        x += self.positions[...][: x.shape[1]].astype(x.dtype)
        x = self.norm(x) if self.is_bert else x
        for block in self.blocks:
            attend = functools.partial(
                block.attend,
                mask=(inputs > 0)[:, None, None] if self.is_bert else None,
                is_causal=self.gives == "word" and x.shape[1] > 1,
            )
            for layer, norm in zip((attend, block.expand), block.norms):
                x = norm(x + layer(x)) if self.is_bert else x + layer(norm(x))
        if self.gives == "classes":
            return self.head(self.norm(x[:, 0]))
        if self.gives == "word":
            return self.stem.attend(self.norm(x[:, -1]))
        x = x if self.is_bert else self.norm(x)
        return x.mean(1) if self.gives == "mean" else x.reshape(len(x), -1)


def vit_s() -> Transformer:
    return Transformer(_made(nnx.Conv, 3, 384, (16, 16), 16, padding=0), 197, 384, 6, 12, "classes")


def bert_base() -> Transformer:
    return Transformer(_made(nnx.Embed, 30522, 768), 128, 768, 12, 12, "tokens")


def minilm() -> Transformer:
    return Transformer(_made(nnx.Embed, 30522, 384), 32, 384, 12, 6, "mean")


def whisper_tiny() -> Transformer:
    first, second = (_made(nnx.Conv, n, 384, (3,), s, padding=1) for n, s in [(80, 1), (384, 2)])
    stem = nnx.Sequential(first, exact_gelu, second, exact_gelu)
    return Transformer(stem, 1500, 384, 6, 4, "tokens")


def gpt2(tokens: int, past: int) -> Transformer:
    return Transformer(_made(nnx.Embed, 50257, 768), tokens, 768, 12, 12, "word", past)
