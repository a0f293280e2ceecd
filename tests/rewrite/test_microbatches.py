"""Large programs take a few examples at a time. Here a small budget makes small ones do so."""

import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from nn_support import assert_close
from rewrite_support import conv, normal, with_gradients
from support import run_python

import jax_blocked as jb
from jax_blocked._rewrite.passes import microbatches

pytestmark = pytest.mark.usefixtures("on_cpu")
X = normal(6, 24, 24, 3)
MOST_UNROLLED = microbatches._MOST_UNROLLED


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(microbatches, "budget", lambda: 300_000)
    monkeypatch.setattr(microbatches, "_MOST_UNROLLED", 0)


def loops(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("stablehlo.while")


def body(x, between=lambda y: y):
    y = jax.nn.relu(conv(x, 32))
    for seed in range(3):
        y = y + conv(between(jax.nn.silu(conv(y, 32, seed=seed))), 32, seed=seed)
    return conv(y, 4)


def group_norm(y):
    groups = y.reshape(*y.shape[:-1], 4, -1)
    return jax.nn.standardize(groups, (1, 2, 4)).reshape(y.shape)


def gated(y):
    hidden = jax.nn.relu(y.mean((1, 2)) @ normal(32, 6))  # As wide as the batch is large.
    return y * jax.nn.sigmoid(hidden @ normal(6, 32))[:, None, None]


def rearranged(y):
    first, second = jnp.split(y, 2, -1)
    return jnp.pad(jnp.concatenate([second, first], -1)[:, 1:], [(0, 0), (0, 1), (0, 0), (0, 0)])


@pytest.mark.parametrize("between", [jnp.tanh, group_norm, gated, rearranged])
def test_examples_that_stay_apart_take_one_loop(between):
    function = jb.optimize(lambda x: body(x, between))
    assert loops(function, X) == 1
    assert_close(jax.jit(function)(X), jax.jit(lambda x: body(x, between))(X), 2e-5)


@pytest.mark.parametrize(
    "between",
    [
        lambda y: y - y.mean((0, 1, 2)),
        lambda y: y[::-1],
        lambda y: jnp.roll(y, 1, 0),
        lambda y: y - y[:1],
        lambda y: y * jnp.arange(6.0)[:, None, None, None],
        lambda y: y * (y.mean((1, 2))[:, :6].T @ normal(6, 32))[:, None, None],
        lambda y: y * (normal(6, 6) @ y.mean((1, 2)))[:, None, None],
        lambda y: jnp.pad(y[1:], [(0, 1), (0, 0), (0, 0), (0, 0)]),
    ],
)
def test_examples_that_mix_keep_their_values(between):
    def function(x):
        return body(between(conv(body(x), 32))), conv(x)

    assert loops(jb.optimize(function), X) >= 1
    assert_close(jax.jit(jb.optimize(function))(X), jax.jit(function)(X), 2e-5)


def test_derivatives_take_the_whole_batch():
    assert loops(with_gradients(jb.optimize(body)), X) == 0
    assert_close(with_gradients(jb.optimize(body))(X), with_gradients(body)(X), 2e-5)


@pytest.mark.parametrize("unrolled", [0, len(X)])
def test_other_transformations_pass_through_the_loop(unrolled, monkeypatch):
    def linear(x):
        return conv(conv(conv(conv(conv(x, 32), 32), 32), 32), 3)

    monkeypatch.setattr(microbatches, "_MOST_UNROLLED", unrolled)
    fast, both = jb.optimize(linear), np.stack([X, -X])
    assert loops(fast, X) == (not unrolled)
    assert "stablehlo.dynamic_slice" in jax.jit(fast).lower(X).as_text()
    assert_close(jax.jit(jax.vmap(fast))(both), jax.vmap(linear)(both), 2e-5)
    transposed = (jax.jit(jax.linear_transpose(f, X))(X) for f in (fast, linear))
    assert_close(*transposed, 2e-5)
    failure, _ = jax.jit(checkify.checkify(fast, checkify.nan_checks))(X * np.inf)
    assert "nan" in failure.get()


@pytest.mark.parametrize(
    "ending", [lambda y: y, lambda y: y > 0, lambda y: jnp.round(y).astype(jnp.int8)]
)
def test_a_short_loop_is_unrolled_and_its_turns_wait_for_each_other(ending, monkeypatch):
    def compiled(is_loop):
        with jax.numpy_dtype_promotion("strict"):
            program = jax.jit(jb.optimize(lambda x: ending(body(x)))).lower(X)
        assert ("stablehlo.while" in program.as_text()) == is_loop
        return program.compile()

    loop = compiled(True)
    monkeypatch.setattr(microbatches, "_MOST_UNROLLED", MOST_UNROLLED)
    unrolled = compiled(False)
    before, after = (each.memory_analysis().temp_size_in_bytes for each in (loop, unrolled))
    assert after < 1.2 * before
    assert_close(np.float32(unrolled(X)), np.float32(jax.jit(lambda x: ending(body(x)))(X)), 2e-5)


@pytest.mark.parametrize("unrolled", [0, len(X)])
def test_examples_that_start_from_one_vector(unrolled, monkeypatch):
    def generator(vector):
        y = jnp.broadcast_to(vector, (6, 24, 24, 32))
        for seed in range(4):
            y = y + conv(jax.nn.relu(y), 32, seed=seed)
        return conv(y, 4)

    monkeypatch.setattr(microbatches, "_MOST_UNROLLED", unrolled)
    assert loops(jb.optimize(generator), normal(32)) == (not unrolled)
    assert_close(jax.jit(jb.optimize(generator))(normal(32)), generator(normal(32)), 2e-5)


def test_temporaries_do_not_grow_with_the_batch():
    """On one device, which the other tests do not have."""
    script = """
        import os, jax, jax_blocked as jb
        from jax import lax

        def network(x, first, kernel):
            x = lax.conv(x, first, (1, 1), "SAME")
            for _ in range(3):
                x += lax.conv(jax.nn.relu(x), kernel, (1, 1), "SAME")
            return x.mean((2, 3))

        def temporaries(batch):
            shapes = (batch, 3, 128, 128), (32, 3, 3, 3), (32, 32, 3, 3)
            arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
            program = jax.jit(jb.optimize(network)).lower(*arrays).compile()
            return program.memory_analysis().temp_size_in_bytes

        jax.config.update("jax_platforms", "cpu")
        assert temporaries(64 * os.cpu_count()) < 1.1 * temporaries(16 * os.cpu_count())
    """
    run_python("-c", textwrap.dedent(script))
