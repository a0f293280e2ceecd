"""Runs the published GPT-2 under `jb.optimize`, beside stock JAX.

It needs huggingface_hub and safetensors. The weights are those published as openai-community/gpt2.
"""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jax_blocked as jb

LAYERS, HEADS = 12, 12
# "The quick brown fox jumps over the lazy dog." in its vocabulary, as often as fits 128 tokens.
TOKENS = np.resize([464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13], (1, 128))


def gpt2(weights: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    """Plain `jax.numpy`, with attention written out."""

    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x: jax.Array, name: str) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    batch, count = tokens.shape
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:count]
    for layer in (f"h.{index}" for index in range(LAYERS)):
        parts = jnp.split(dense(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn"), 3, -1)
        q, k, v = (part.reshape(batch, count, HEADS, -1).swapaxes(1, 2) for part in parts)
        scores = jnp.where(jnp.tri(count, dtype=bool), q @ k.mT / q.shape[-1] ** 0.5, -jnp.inf)
        y = (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape)
        x += dense(y, f"{layer}.attn.c_proj")
        y = jax.nn.gelu(dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"))
        x += dense(y, f"{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def seconds(function: Callable[[np.ndarray], jax.Array]) -> float:
    start = time.perf_counter()
    function(TOKENS).block_until_ready()
    return time.perf_counter() - start


def main() -> None:
    weights = jax.device_put(
        load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    )
    stock = jax.jit(lambda tokens: gpt2(weights, tokens))
    fast = jax.jit(jb.optimize(lambda tokens: gpt2(weights, tokens)))
    expected, found = stock(TOKENS), fast(TOKENS)
    error = abs(found - expected).max() / abs(expected).max()
    agreeing = (found.argmax(-1) == expected.argmax(-1)).sum()
    print(f"The logits differ by {error:.1e} of the largest.")
    print(f"The next word agrees at {agreeing} of {TOKENS.size} places.")
    turns = [(seconds(stock), seconds(fast)) for _ in range(7)]
    for name, times in zip(("stock JAX", "jb.optimize"), zip(*turns)):
        print(f"{name:12}{statistics.median(times) * 1e3:7.1f} ms")


if __name__ == "__main__":
    main()
