"""What `apply` finds out by tracing a function of bounded arrays several times."""

import einops
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from rewrite_support import conv, normal
from sizes_support import assert_as_cropped, assert_near, bounded, crop, example_of

import jax_blocked as jb

X, FOURS, ODD = normal(3, 16, 4), {1: [16, 4, 8]}, {1: [16, 3, 9]}
KEY = jax.random.key(0)


def assert_examples(function, x, sizes, *rows):
    y = jb.apply(function, bounded(x, sizes), *rows)
    for n in range(len(x)):
        own = jax.tree.map(lambda row, n=n: row[n : n + 1], rows)
        assert_near(example_of(y, n), jax.jit(function)(crop(x, sizes, n), *own), 1e-5)


def windows(x):
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % 4), (0, 0))).reshape(len(x), -1, 4, 4)


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: x.reshape(len(x), x.shape[1] // 4, 4, 4), FOURS),
        (lambda x: einops.rearrange(x, "b (t p) c -> b t (p c)", p=4), FOURS),
        (windows, ODD),
        (lambda x: x[:, : x.shape[1] // 2 * 2].reshape(len(x), -1, 8), ODD),
        (lambda x: x[jnp.arange(len(x)), x[..., 0].argmax(1)], ODD),
        (lambda x: jax.lax.map(jnp.sin, x), ODD),
        (lambda x: jax.grad(lambda x: jnp.tanh(jnp.log2(x * x)).sum())(x), ODD),
        (lambda x: x if x.shape == x[:, ::2, :2].shape else x[:, ::2], ODD),
    ],
)
def test_spellings_of_real_models(function, sizes):
    assert_examples(function, X, sizes)


def test_a_factor_may_be_any_of_the_bound():
    assert_examples(jax.vmap(eqx.nn.AdaptiveAvgPool1d(3)), normal(2, 3, 12), {2: [12, 6]})
    assert_examples(lambda x: x.reshape(len(x), -1, 14), normal(2, 42), {1: [42, 14]})


def test_a_library_that_branches_on_a_remainder_is_not_followed_blindly():
    pool = jax.vmap(eqx.nn.MaxPool1d(3, 2, use_ceil=True))
    with pytest.raises(jb.ShapeError, match="branches"):
        jb.apply(pool, jb.with_sizes(normal(1, 1, 8), {2: 7}))


def test_plain_rows_may_be_in_containers():
    rows = {"shift": normal(3, 4), "others": [normal(3, 4) + n for n in range(4)]}
    assert_examples(lambda x, d: x + (d["shift"] * sum(d["others"]))[:, None], X, ODD, rows)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mean(1, keepdims=True).squeeze(),
        lambda x: (x - 1 if len(x) > 1 else x).sum(1),
        lambda x: (x * jax.random.bernoulli(KEY, 0.5, x.shape)).sum(1),
        lambda x: clipped(x).sum(1),
    ],
)
def test_shared_sizes_give_the_cropped_batch_even_through_jit(function):
    def loss(x, call):
        return (call(x) ** 3).sum()

    def sized(call):
        return lambda x: call(jb.with_sizes(x, {1: 8}))

    def ours(xb):
        return jb.apply(function, xb)

    expected = jax.value_and_grad(loss)(X, lambda x: function(x[:, :8]))
    for call in ours, jax.jit(ours):
        for found, wanted in zip(jax.value_and_grad(loss)(X, sized(call)), expected):
            assert_near(found, wanted, 1e-4)


def normalized_rows(x, w):
    def step(carry, row):
        return carry, (row / jnp.linalg.norm(row, axis=-1, keepdims=True)) @ w

    return jax.lax.scan(step, 0.0, x.swapaxes(0, 1))[1].swapaxes(0, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * jax.nn.sigmoid(x.mean(1, keepdims=True) @ w),
        lambda x, w: x * (x.max(1, keepdims=True) @ w),
        normalized_rows,
    ],
)
def test_an_empty_example_spoils_no_gradient(function):
    assert_as_cropped(function, X, {1: [16, 0, 3]}, normal(4, 4))


def test_a_comparison_of_shapes_that_differ_elsewhere_is_no_branch():
    def block(x):
        y = conv(x, 8, stride=2)
        return y + (conv(x, 8, taps=1, stride=2) if x.shape != y.shape else x)

    assert_examples(block, normal(2, 6, 6, 3), {1: [6, 1], 2: [3, 1]})


class Layers(linen.Module):
    run: object

    @linen.compact
    def __call__(self, x):
        outer = linen.Dense(4)
        y = self.run(lambda x: linen.Dense(5)(outer(x)).mean(1), x)
        return linen.Dense(2)(y)


def haiku_layers(run, x):
    outer = hk.Linear(4)
    return hk.Linear(2)(run(lambda x: hk.Linear(5)(outer(x)).mean(1), x))


@pytest.mark.parametrize("library", ["linen", "haiku"])
def test_layers_made_within_get_the_names_and_weights_of_the_plain_model(library):
    def model(run):
        if library == "linen":
            return Layers(run)
        return hk.without_apply_rng(hk.transform(lambda x: haiku_layers(run, x)))

    ours, plain = model(jb.apply), model(lambda function, x: function(x))
    weights = plain.init(KEY, X)
    same = jax.tree.map(np.allclose, ours.init(KEY, bounded(X, ODD)), weights)
    assert jax.tree.all(same)
    y = ours.apply(weights, bounded(X, ODD))
    assert_near(y[1:2], plain.apply(weights, crop(X, ODD, 1)), 1e-5)
