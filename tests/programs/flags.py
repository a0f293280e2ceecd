"""Lists what runs under `optimize`. JAX reads some of its flags only when it is imported."""

import json

import jax
import numpy as np

import jax_blocked as jb


def layer(x, activation):
    return activation(jax.lax.conv(x, np.ones((20, 20, 3, 3), np.float32) / 99, (1, 1), "SAME"))


def network(x):
    return jax.checkpoint(lambda y: layer(y, jax.nn.hard_swish))(layer(x, jax.nn.relu)).sum()


x = np.random.default_rng(0).normal(size=(1, 20, 4, 4)).astype(np.float32)
np.testing.assert_allclose(jax.grad(jb.optimize(network))(x), jax.grad(network)(x), atol=1e-4)
rows = json.loads(jb.explain(jb.optimize(network), x, layers=True).to_json())
print(*("+".join([row["operation"], *row["fused"]]) for row in rows))
