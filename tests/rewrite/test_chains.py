"""Layers that `optimize` runs in one call, on strips."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from nn_support import assert_close
from rewrite_support import assert_unchanged, conv, normal, rows
from support import EAGER_CHAINS, custom_calls, tuned

import jax_blocked as jb

pytestmark = [pytest.mark.any_jax, pytest.mark.usefixtures("on_cpu")]

X, KERNEL = normal(2, 19, 10, 3), normal(20, 36) / 4


def inverted_residual(x, kernel):
    y = linen.max_pool(conv(x, stride=2), (2, 2))
    wide = conv(jax.nn.relu6(y @ kernel + 1), 36, feature_group_count=36)
    return conv(jax.nn.silu(wide), taps=1) + y


def shuffled(x, kernel):
    y = conv(x) @ kernel
    y = y.reshape(*y.shape[:-1], 3, -1).swapaxes(-1, -2).reshape(y.shape)
    return conv(jax.nn.relu(y), 36, stride=2, feature_group_count=36)


def shuffle_unit(x, kernel):
    y = jax.nn.relu(conv(x) @ kernel)
    y = y.reshape(*y.shape[:-1], 3, -1).swapaxes(-1, -2).reshape(y.shape)
    y = conv(y, 36, stride=2, feature_group_count=36) * kernel[0] + kernel[1]
    return jax.nn.silu(conv(y, 54, taps=1, feature_group_count=3))


def excited(x, kernel):
    y = conv(x)
    return (y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True))) @ kernel + jax.nn.relu(y) @ kernel


# The rows whose results stay in the cache.
CHAINED = {
    inverted_residual: ["conv", "conv", "conv"],
    shuffled: ["conv", "conv", "shuffle"],
    shuffle_unit: ["conv", "conv", "shuffle", "conv"],
    excited: ["normalize", "normalize"],
}


@pytest.mark.parametrize("function", CHAINED, ids=lambda function: function.__name__)
def test_values_gradients_and_rows(function, isa):
    with tuned(**EAGER_CHAINS, strip_floats=0, thread_operations=1):
        found = [row for row in rows(jb.optimize(function), X, KERNEL) if row["kind"] == "chained"]
        assert [(row["operation"], row["bytes_moved"]) for row in found] == [
            (name, 0) for name in CHAINED[function]
        ]
        assert_unchanged(function, X, KERNEL)


def run_chained(function, *arguments):
    assert "chain" in custom_calls(function, *arguments)
    return function(*arguments)


def test_mapped_kernels_half_precision_and_a_sharded_batch():
    with tuned(**EAGER_CHAINS):
        fast, kernels = jb.optimize(inverted_residual), np.stack([KERNEL, -KERNEL])
        mapped, plain = (jax.vmap(f, (None, 0)) for f in (fast, inverted_residual))
        assert_close(run_chained(mapped, X, kernels), plain(X, kernels))
        halves = jnp.bfloat16(X), jnp.bfloat16(KERNEL)
        assert_close(run_chained(fast, *halves), inverted_residual(*halves), 3e-2)
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "data")
        sharded = jax.device_put(X, jax.sharding.NamedSharding(mesh, jax.P("data")))
        assert_close(run_chained(jb.optimize(excited), sharded, KERNEL), excited(X, KERNEL))


def test_a_wide_image_is_never_stored():
    x, kernel = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((8, 225, 225, 3), (20, 36)))
    memory = jax.jit(jb.optimize(shuffled)).lower(x, kernel).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * 225 * 225 * 36 * 4 / 2


@pytest.mark.parametrize(("size", "pool"), [((768, 768), (768, 768)), ((1, 400_000), (1, 2))])
def test_a_chain_ends_where_a_strip_would_be_a_large_image(size, pool):
    def pooled(x):
        return linen.max_pool(conv(x, 16), pool, pool)

    found = rows(jb.optimize(pooled), jax.ShapeDtypeStruct((1, *size, 3), np.float32))
    assert [(row["operation"], row["kind"]) for row in found[:2]] == [
        ("conv", "layer"),
        ("max_pool", "layer"),
    ]


def test_no_examples():
    with tuned(**EAGER_CHAINS):
        mapped = jax.vmap(jb.optimize(shuffled), (0, None))
        assert "chained" in [row["kind"] for row in rows(mapped, X[None][:0], KERNEL)]
        assert mapped(X[None][:0], KERNEL).shape[0] == 0


def batch_normed(y):
    return jax.nn.relu((y - y.mean((0, 1, 2))) * jax.lax.rsqrt(y.var((0, 1, 2)) + 1e-3))


def instance_normed(y):
    mean, square = (power.mean((1, 2), keepdims=True) for power in (y, y**2))
    return jax.nn.silu((y - mean) * jax.lax.rsqrt(square - mean**2 + 1e-3))


@pytest.mark.parametrize("between", [batch_normed, instance_normed, jax.nn.gelu])
def test_a_gradient_saves_one_image_for_each_layer(between):
    def network(x, kernels):
        y = conv(x, 16)
        for kernel in kernels:
            y = between(y) @ kernel
        return y

    kernels = list(normal(8, 16, 16) / 4)
    assert_unchanged(network, X, kernels[:2], tolerance=1e-4)
    gradient = jax.jit(jax.grad(lambda *both: jb.optimize(network)(*both).var(), 1))
    for devices in 1, 2:
        batch = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:devices], "x"), jax.P("x"))
        x = jax.ShapeDtypeStruct((4 * devices, 64, 64, 3), "f4", sharding=batch)
        memory = gradient.lower(x, kernels).compile().memory_analysis()
        assert memory.temp_size_in_bytes < (len(kernels) + 6) * 4 * 64 * 64 * 16 * 4


def test_constant_vectors_reach_a_call_as_one():
    def normalized(x):
        for seed in range(3):
            mean, scale, bias = normal(3, 20, seed=seed)
            x = (conv(x, taps=1) - mean) * scale + bias
        return x

    x = normal(2, 9, 10, 20)
    with tuned(**EAGER_CHAINS):
        assert_unchanged(normalized, x)
        text = jax.jit(jb.optimize(normalized)).lower(x).compile().as_text()
    assert "f32[180]{0} constant" in text
    assert "f32[20]{0} constant" not in text
