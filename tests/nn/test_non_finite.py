"""Infinities and NaN appear just where lax has them, in the kernels and in `portable()`."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from nn_support import dense_conv, dirty_image, integers, with_gradients
from support import results

import jax_blocked as jb
import jax_blocked.nnx as jbx
from jax_blocked import nn

pytestmark = [pytest.mark.any_jax, pytest.mark.usefixtures("on_cpu")]


def poisoned(x, rng, count=2):
    x = x.copy()
    x.flat[rng.integers(x.size, size=count)] = rng.choice([np.inf, np.inf, -np.inf, np.nan], count)
    return x


def assert_agree_on_poison(ours, dense, arguments, draws=4, rank=2):
    """Each argument in turn gets non-finite values. The first is the cotangent."""
    rng, run, dense = np.random.default_rng(0), with_gradients(ours), with_gradients(dense)
    for which in [*range(len(arguments))] * draws:
        dy, x, *rest = (poisoned(a, rng) if i == which else a for i, a in enumerate(arguments))
        expected = jax.tree.leaves(dense(dy, x, *rest))
        for y, gradients in results(run, dirty_image(dy, rank), dirty_image(x, rank), *rest):
            for actual, want in zip([y, *gradients], expected, strict=True):
                np.testing.assert_allclose(np.asarray(actual), want, 1e-4, 1e-4)


def conv_by_taps(x, kernel, *, strides=(1, 1), padding, dilation=(1, 1), groups=1):
    """The definition, for where XLA's rewrites of lax's convolution skip or add products."""
    padded = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    height, width = (padded.shape[1 + i] - (kernel.shape[i] - 1) * dilation[i] for i in (0, 1))
    total = 0
    for row, column in np.ndindex(kernel.shape[:2]):
        seen = padded[:, row * dilation[0] :, column * dilation[1] :]
        seen = seen[:, : height : strides[0], : width : strides[1]]
        weights = kernel[row, column].reshape(kernel.shape[2], groups, -1).swapaxes(0, 1)
        total += (seen.reshape(*seen.shape[:3], groups, -1, 1) * weights).sum(-2)
    return total.reshape(*total.shape[:3], -1)


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(3, 4, 1), (5, 5, 5)])
@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((3, 3), {"activation": "relu"}),
        ((3, 3), {"strides": (2, 2), "activation": "relu6"}),
        ((2, 1), {"strides": (2, 1), "dilation": (2, 1)}),
        ((3, 3), {"input_dilation": (2, 2), "padding": [(1, 2)] * 2}),
        ((3, 2), {"input_dilation": (2, 2), "strides": (3, 3), "padding": [(1, 1)] * 2}),
        ((3,), {"strides": (2,)}),
        ((3,), {"input_dilation": (2,), "dilation": (2,), "padding": [(3, 3)]}),
        ((2, 3, 2), {"strides": (2, 1, 2), "activation": "leaky_relu"}),
        ((2, 2, 3), {"input_dilation": (2, 1, 2), "padding": [(1, 1)] * 3}),
    ],
)
def test_conv(inputs, outputs, groups, window, options):
    ours, dense = (functools.partial(f, groups=groups, **options) for f in (nn.conv, dense_conv))
    arguments = (
        integers(1, *(5, 6, 7)[-len(window) :], inputs),
        integers(*window, inputs // groups, outputs),
    )
    arguments += (integers(outputs),)
    dy = integers(*jax.eval_shape(dense, *arguments).shape)
    assert_agree_on_poison(ours, dense, (dy, *arguments), rank=len(window))


@pytest.mark.parametrize(
    ("size", "kernel_shape", "groups", "strides"),
    [
        ((1, 2), (3, 3, 3, 4), 1, (1, 1)),
        ((4, 5), (2, 1, 1, 1), 1, (1, 1)),
        ((4, 5), (1, 2, 1, 1), 1, (1, 2)),
        ((4, 5), (2, 3, 2, 6), 2, (2, 1)),
    ],
)
def test_conv_that_xla_rewrites(size, kernel_shape, groups, strides):
    options = {"padding": ((1, 1), (2, 1)), "groups": groups, "strides": strides}
    ours, plain = (functools.partial(f, **options) for f in (nn.conv, conv_by_taps))
    arguments = integers(2, *size, kernel_shape[2] * groups), integers(*kernel_shape)
    arguments = integers(*jax.eval_shape(plain, *arguments).shape), *arguments
    rng, run, plain = np.random.default_rng(0), with_gradients(ours), with_gradients(plain)
    for which in [0, 1, 2] * 4:
        dy, x, kernel = (poisoned(a, rng) if i == which else a for i, a in enumerate(arguments))
        y, (dx, dkernel) = plain(dy, x, kernel)
        *kernels, portable = results(run, dirty_image(dy), dirty_image(x), kernel)
        # The definition's dx multiplies no zeros, so it holds only for finite weights.
        expected = y, np.asarray(portable[1][0]) if which == 2 else dx, dkernel
        for found, gradients in [*kernels, portable]:
            for actual, want in zip([found, *gradients], expected):
                np.testing.assert_array_equal(np.asarray(actual), want)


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
        norm.mean[...], norm.scale[...], norm.bias[...] = lax.stop_gradient(mean), scale, bias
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
        np.testing.assert_array_equal(
            jax.jit(jax.grad(relu))(row(np.inf, -np.inf, np.nan)), row(1, 0, 0)
        )
        routed = jax.jit(jax.grad(lambda x: nn.max_pool(x, (1, 4)).sum()))(row(np.nan, 1, 2, 3))
    np.testing.assert_array_equal(routed, row(0, 0, 0, 1))
