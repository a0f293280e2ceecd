"""What zeroing the padding must not do: crash XLA, grow with a chain, or overflow."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.experimental import jet
from nn_support import assert_close, integers, with_gradients

import jax_blocked as jb

PRODUCTS = {
    "sum": lambda a, b, gate: (a * b).sum(2),
    "mean": lambda a, b, gate: (a / b).mean(2),
    "dense sum": lambda a, b, gate: jb.to_dense(a * b).sum(2),
    "gate": lambda a, b, gate: a * gate,
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(("tag", "mapped"), [("NCdhw16n16c", False), ("NChw16n16c", True)])
def test_products_that_feed_sums_at_rank_7(name, tag, mapped):
    shape = (3, 16, 16, 8, 8) if mapped else (32, 16, 8, 8, 8)
    a, b = integers(*shape), np.full(shape, 2, np.float32)
    gate = integers(*shape[: 2 + mapped], 1, *shape[3 + mapped :])
    function = jax.vmap(PRODUCTS[name]) if mapped else PRODUCTS[name]
    dy = integers(*jax.eval_shape(function, a, b, gate).shape)
    expected = with_gradients(function)(dy, a, b, gate)
    dy = jb.to_blocked(dy, tag) if name == "gate" else dy
    with jb.portable():  # Leaves XLA the most to fuse.
        found = with_gradients(function)(dy, jb.to_blocked(a, tag), jb.to_blocked(b, tag), gate)
    assert_close(found, expected)


STEPS = {
    "add": lambda x, y: x + y,
    "scale": lambda x, y: -(x - y) * 0.5,
    "divide": lambda x, y: (x + y) / 2,
    "map": lambda x, y: (x + y).map(jnp.negative),
    "astype": lambda x, y: (x + y).astype(np.float32),
}


@pytest.mark.parametrize(
    ("name", "channels"), [*((name, 24) for name in STEPS), ("add", 8), ("map", 16)]
)
@pytest.mark.parametrize("backward", [False, True])
def test_a_chain_needs_constant_memory(name, channels, backward, on_cpu):
    def chain(x, kernel):
        for _ in range(10):
            x = STEPS[name](x, jb.nn.conv(x, kernel))
        return x

    def pulled_back(x, kernel):
        return jax.vjp(lambda x: chain(x, kernel), x)[1](x)

    x = jb.to_blocked(np.ones((2, 8, 8, channels), np.float32), jb.nn.LAYOUT)
    lowered = jax.jit(pulled_back if backward else chain).lower(
        x, integers(1, 1, channels, channels)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * x.data.nbytes


@pytest.mark.parametrize("channels", [20, 32])
def test_arithmetic_keeps_weak_types_any_sharding_and_taylor_mode(channels, on_cpu):
    x = jb.to_blocked(jnp.full((2, 2, 2, channels), 2.0), jb.nn.LAYOUT)
    assert jax.eval_shape(lambda x: (x + 1) * x.astype(jnp.bfloat16), x).dtype == jnp.bfloat16

    def taylor(x):
        return jet.jet(lambda s: (x * s * s).sum(), (1.0,), ((1.0, 0.0),))

    np.testing.assert_allclose(
        np.hstack(jax.tree.leaves(jax.jit(taylor)(x))) / channels, [16, 32, 32], 1e-5
    )

    explicit = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.make_mesh((2, 2), ("a", "b"), explicit, devices=jax.devices("cpu"))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("a", "b")))
    doubled = jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: x * 2, x))(sharded)
    assert doubled.data.addressable_shards[0].data.shape[:2] == (1, 1)
    assert_close(doubled, np.full(x.shape, 8, np.float32))


@pytest.mark.parametrize("size", [2**31 + 1, 2**36 + 1])
@pytest.mark.parametrize(
    "call",
    [
        lambda xb: xb + 1,
        lambda xb: 2 / xb,
        lambda xb: -xb.astype(np.int8),
        lambda xb: xb.map(jnp.abs),
        lambda xb: (xb.sum(), xb.mean()),
    ],
)
def test_a_padded_axis_past_2_to_the_31_lowers(size, call):
    x = jax.ShapeDtypeStruct((size,), np.float32)
    text = jax.jit(lambda x: call(jb.to_blocked(x, "A16a"))).lower(x).as_text()
    assert f"dense<{size}> : tensor<i64>" in text


@pytest.mark.slow
@pytest.mark.any_jax
def test_a_padded_axis_past_2_to_the_31_has_its_value(on_cpu):
    size = 2**31 + 3

    @jax.jit
    def last_blocks():
        stored = jnp.full((size // 16 + 1, 16), 7, np.uint8)
        return (jb.from_buffer(stored, (size,), "A16a") + 1).data[-2:]

    oracle.assert_same_bits(last_blocks().ravel(), np.uint8([8] * 19 + [0] * 13))
