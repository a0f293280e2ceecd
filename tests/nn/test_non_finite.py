"""Infinities and NaN appear just where lax has them, in the kernels and in `portable()`."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from flax import linen, nnx
from nn_support import dense_conv, dirty_image, integers, with_gradients
from support import results

import jax_blocked as jb
import jax_blocked.nnx as jbx
from jax_blocked import nn

pytestmark = pytest.mark.usefixtures("on_cpu")


def poisoned(x, rng, count=2):
    x = x.copy()
    x.flat[rng.integers(x.size, size=count)] = rng.choice([np.inf, np.inf, -np.inf, np.nan], count)
    return x


def assert_agree_on_poison(ours, dense, arguments, draws=4):
    """Each argument in turn gets non-finite values. The first is the cotangent."""
    rng, run, dense = np.random.default_rng(0), with_gradients(ours), with_gradients(dense)
    for which in [*range(len(arguments))] * draws:
        dy, x, *rest = (poisoned(a, rng) if i == which else a for i, a in enumerate(arguments))
        expected = jax.tree.leaves(dense(dy, x, *rest))
        for y, gradients in results(run, dirty_image(dy), dirty_image(x), *rest):
            for actual, want in zip([y, *gradients], expected, strict=True):
                np.testing.assert_allclose(np.asarray(actual), want, 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(1, 1, 1), (3, 4, 1), (4, 6, 2), (5, 5, 5)]
)
@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((3, 3), {"activation": "relu"}),
        ((3, 3), {"strides": (2, 2), "activation": "relu6"}),
        ((1, 1), {"strides": (1, 2), "padding": ((1, 0), (0, 2))}),
        ((2, 4), {"strides": (2, 1), "dilation": (2, 1)}),
    ],
)
def test_conv(inputs, outputs, groups, window, options):
    ours, dense = (functools.partial(f, groups=groups, **options) for f in (nn.conv, dense_conv))
    arguments = integers(1, 4, 5, inputs), integers(*window, inputs // groups, outputs)
    arguments += (integers(outputs),)
    dy = integers(*jax.eval_shape(dense, *arguments).shape)
    assert_agree_on_poison(ours, dense, (dy, *arguments), draws=2)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("options", [{}, {"padding": "SAME", "strides": (2, 1)}])
def test_pools(name, options):
    ours, dense = (
        functools.partial(getattr(m, name), window_shape=(2, 3), **options) for m in (nn, linen)
    )
    x = integers(1, 3, 4, 1)
    assert_agree_on_poison(ours, dense, (integers(*jax.eval_shape(dense, x).shape), x), draws=12)


@pytest.mark.parametrize("activation", ["relu", "relu6"])
def test_batch_norm_with_running_statistics(activation):
    def normalize(module, x, mean, scale, bias, **options):
        norm = module.BatchNorm(3, use_running_average=True, **options, rngs=nnx.Rngs(0))
        norm.mean[...], norm.scale[...], norm.bias[...] = mean, scale, bias
        return norm(x)

    def dense(*arguments):
        return getattr(jax.nn, activation)(normalize(nnx, *arguments))

    x, vectors = integers(1, 2, 2, 3), (integers(3, seed=seed) + 0.25 for seed in range(3))
    ours = functools.partial(normalize, jbx, activation=activation)
    assert_agree_on_poison(ours, dense, (x + 3, x, *vectors), draws=3)


@pytest.mark.parametrize("portable", [False, True])
def test_known_answers(portable):
    def row(*values):
        return np.float32(values).reshape(1, 1, -1, 1)

    def relu(x):
        return nn.conv(x, np.ones((1, 1, 1, 1)), activation="relu").sum()

    with jb.portable() if portable else contextlib.nullcontext():
        np.testing.assert_array_equal(jax.jit(jax.grad(relu))(row(np.inf, -np.inf, np.nan)), row(1, 0, 0))
        routed = jax.jit(jax.grad(lambda x: nn.max_pool(x, (1, 4)).sum()))(row(np.nan, 1, 2, 3))
    np.testing.assert_array_equal(routed, row(0, 0, 0, 1))
