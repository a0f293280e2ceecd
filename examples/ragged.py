"""An unchanged Flax encoder on ragged batches, beside padding, bucketing and recompiling."""

import argparse
import collections
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm import tqdm

import jax_blocked as jb

BATCH, LONGEST, HEADS, BUCKET = 16, 256, 4, 64


class Encoder(nnx.Module):
    """It knows nothing of run-time sizes. Padding needs its mask."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention = nnx.MultiHeadAttention(HEADS, width, decode=False, rngs=rngs)
        self.norms = nnx.List(nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, present: jax.Array | None = None) -> jax.Array:
        mask = None if present is None else present[:, None, None]
        x = x + self.attention(self.norms[0](x), mask=mask)
        x = x + self.down(jax.nn.gelu(self.up(self.norms[1](x))))
        return x.mean(1, where=None if present is None else present[..., None])


def ways(model: Encoder) -> dict[str, tuple[Callable[..., jax.Array], Callable[[int], int]]]:
    """Each one's function, and the length that it pads to, given a batch's longest example."""

    def ragged(x: jax.Array, lengths: jax.Array) -> jax.Array:
        return jb.apply(model, jb.with_sizes(x, {1: lengths}))

    def padded(x: jax.Array, lengths: jax.Array) -> jax.Array:
        return model(x, jnp.arange(x.shape[1]) < lengths[:, None])

    return {
        "jax_blocked": (ragged, lambda longest: LONGEST),
        "padding": (padded, lambda longest: LONGEST),
        "bucketing": (padded, lambda longest: -(-longest // BUCKET) * BUCKET),
        "recompiling": (padded, lambda longest: longest),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument("--width", type=int, default=512, help=f"a multiple of {HEADS}")
    options = parser.parse_args()
    width, rng = options.width, np.random.default_rng(0)
    if min(options.batches, width) < 1 or width % HEADS:
        parser.error(f"--batches must be positive, and --width a multiple of {HEADS}")

    rivals = ways(Encoder(width, nnx.Rngs(0)))
    values = rng.standard_normal((BATCH, LONGEST, width), np.float32)
    programs: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    compiling, running, tokens = dict.fromkeys(rivals, 0.0), dict.fromkeys(rivals, 0.0), 0
    for _ in tqdm(range(options.batches), disable=None):
        lengths = np.minimum(rng.geometric(4 / LONGEST, BATCH), LONGEST).astype(np.int32)
        results = []
        tokens += lengths.sum()
        for name, (function, padded_length) in rivals.items():
            length = padded_length(int(lengths.max()))
            arguments = jax.device_put(values[:, :length]), lengths
            if length not in programs[name]:
                jax.clear_caches()  # Each way pays for its own compilations.
                start = time.perf_counter()
                programs[name][length] = jax.jit(function).lower(*arguments).compile()
                compiling[name] += time.perf_counter() - start
            start = time.perf_counter()
            results.append(np.asarray(programs[name][length](*arguments)))
            running[name] += time.perf_counter() - start
            np.testing.assert_allclose(results[-1], results[0], atol=1e-4)

    share = tokens / (options.batches * BATCH * LONGEST)
    print(f"{options.batches} batches of ({BATCH}, T<={LONGEST}, {width}), {share:.0%} full")
    print(f"{'all results agree':24}{'compilations':>13}{'compiling':>12}{'each batch':>13}")
    for name in rivals:
        each = running[name] / options.batches * 1e3
        print(f"{name:24}{len(programs[name]):13}{compiling[name]:10.1f} s{each:10.0f} ms")


if __name__ == "__main__":
    main()
