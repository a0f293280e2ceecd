"""A transformer layer over ragged batches, beside padding, bucketing and recompiling."""

import argparse
import collections
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jax_blocked as jb

BATCH, LONGEST, HEADS, BUCKET = 16, 256, 4, 64
Weights = dict[str, jax.Array]


def normalized(x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, axis=-1)


def project(weights: Weights, x: jax.Array) -> jax.Array:
    return normalized(x) @ weights["qkv"]


def attend(qkv: jax.Array, present: jax.Array) -> jax.Array:
    heads = (part.reshape(*part.shape[:2], HEADS, -1) for part in jnp.split(qkv, 3, -1))
    mixed = jax.nn.dot_product_attention(*heads, mask=present[:, None, None, :])
    return mixed.reshape(*mixed.shape[:2], -1)


def finish(weights: Weights, both: jax.Array) -> jax.Array:
    x, mixed = jnp.split(both, 2, -1)
    x = x + mixed @ weights["out"]
    return x + jax.nn.gelu(normalized(x) @ weights["up"]) @ weights["down"]


@jax.jit
def packed_layer(weights: Weights, x: jax.Array, lengths: jax.Array) -> jax.Array:
    """The dense layers run only on the tokens that are present."""
    tokens = jb.with_sizes(x, {1: lengths})
    qkv = jb.map_rows(functools.partial(project, weights), tokens)
    mixed = attend(qkv.to_dense(), tokens.mask()[..., 0])
    both = jb.concatenate([tokens, mixed], -1)
    return jb.map_rows(functools.partial(finish, weights), both).to_dense()


@jax.jit
def padded_layer(weights: Weights, x: jax.Array, lengths: jax.Array) -> jax.Array:
    present = jnp.arange(x.shape[1]) < lengths[:, None]
    y = finish(weights, jnp.concatenate([x, attend(project(weights, x), present)], -1))
    return jnp.where(present[..., None], y, 0)


# Each way's layer, and the length that it pads a batch to, given that of its longest example.
WAYS: dict[str, tuple[Callable[..., jax.Array], Callable[[int], int]]] = {
    "jax_blocked": (packed_layer, lambda longest: LONGEST),
    "padding": (padded_layer, lambda longest: LONGEST),
    "bucketing": (padded_layer, lambda longest: -(-longest // BUCKET) * BUCKET),
    "recompiling": (padded_layer, lambda longest: longest),
    "jax_blocked, bucketing": (packed_layer, lambda longest: -(-longest // BUCKET) * BUCKET),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument("--width", type=int, default=512, help=f"a multiple of {HEADS}")
    options = parser.parse_args()
    width, rng = options.width, np.random.default_rng(0)
    if min(options.batches, width) < 1 or width % HEADS:
        parser.error(f"--batches must be positive, and --width a multiple of {HEADS}")

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    weights = {
        name: jnp.float32(rng.normal(0, (rows * width) ** -0.5, (rows * width, columns * width)))
        for name, (rows, columns) in shapes.items()
    }
    values = rng.standard_normal((BATCH, LONGEST, width), np.float32)
    programs: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    compiling, running, tokens = dict.fromkeys(WAYS, 0.0), dict.fromkeys(WAYS, 0.0), 0
    for _ in tqdm(range(options.batches), disable=None):
        lengths = np.minimum(rng.geometric(4 / LONGEST, BATCH), LONGEST).astype(np.int32)
        longest, results = int(lengths.max()), []
        tokens += lengths.sum()
        for name, (layer, padded_length) in WAYS.items():
            length = padded_length(longest)
            arguments = weights, jax.device_put(values[:, :length]), lengths
            if length not in programs[name]:
                jax.clear_caches()  # Each way pays for its own compilations.
                start = time.perf_counter()
                programs[name][length] = layer.lower(*arguments).compile()
                compiling[name] += time.perf_counter() - start
            start = time.perf_counter()
            y = programs[name][length](*arguments).block_until_ready()
            running[name] += time.perf_counter() - start
            results.append(np.asarray(y)[:, :longest])
            np.testing.assert_allclose(results[-1], results[0], atol=1e-4)

    share = tokens / (options.batches * BATCH * LONGEST)
    print(f"{options.batches} batches of ({BATCH}, T<={LONGEST}, {width}), {share:.0%} full")
    print(f"{'all results agree':24}{'compilations':>13}{'compiling':>12}{'each batch':>13}")
    for name in WAYS:
        each = running[name] / options.batches * 1e3
        print(f"{name:24}{len(programs[name]):13}{compiling[name]:10.1f} s{each:10.0f} ms")


if __name__ == "__main__":
    main()
