"""No sum drifts with its length, and no window costs more than the elements that it meets."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from nn_support import assert_close, dirty_image, integers, with_gradients
from support import custom_calls, lowered_for

import jax_blocked as jb
import jax_blocked.nnx as jbx
from jax_blocked import nn

TENTH = np.float32(0.1)


@pytest.mark.parametrize("size", [(1024, 1024), (1, 500_000), (500_000, 1), (100, 100)])
def test_average_of_a_large_window(size, lowering):
    np.testing.assert_allclose(nn.avg_pool(np.full((1, *size, 1), TENTH), size), TENTH, 5e-6)


@pytest.mark.parametrize("groups", [1, 2])
def test_parameter_gradients_over_many_pixels(groups, lowering):
    x, kernel = np.full((1, 768, 1024, 2), TENTH), np.ones((1, 1, 2 // groups, 2), np.float32)

    def total(kernel, bias):
        return (nn.conv(x, kernel, bias, groups=groups) * TENTH).sum()

    dkernel, dbias = jax.jit(jax.grad(total, (0, 1)))(kernel, np.zeros(2, np.float32))
    np.testing.assert_allclose(dkernel, 768 * 1024 * 0.01, 2e-5)
    np.testing.assert_allclose(dbias, 768 * 1024 * 0.1, 2e-5)


@pytest.mark.parametrize("groups", [1, 2])
def test_convolution_with_a_large_window(groups, on_cpu):
    x, kernel = np.full((1, 512, 512, 2), TENTH), np.ones((512, 512, 2 // groups, 2), np.float32)
    y = nn.conv(dirty_image(x), kernel, padding="VALID", groups=groups)
    np.testing.assert_allclose(y, kernel[..., 0].size * 0.1, 2e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_groups_of_many_inputs_share_a_block_of_outputs(dtype, on_cpu):
    rng = np.random.default_rng(0)
    x, kernel = rng.integers(-1, 2, (1, 8, 9, 3, 600)), rng.integers(-1, 2, (600, 3, 22))
    weights = {"params": {"kernel": jnp.asarray(kernel.reshape(1, 1, 600, 66), dtype)}}
    conv = linen.Conv(66, (1, 1), feature_group_count=3, use_bias=False)
    optimized = jax.jit(jb.optimize(lambda x: conv.apply(weights, x)))
    image = jnp.asarray(x.reshape(1, 8, 9, -1), dtype)
    assert "conv" in custom_calls(optimized, image)
    expected = np.einsum("nhwgi,igo->nhwgo", x, kernel).reshape(1, 8, 9, -1)
    np.testing.assert_array_equal(optimized(image), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((200, 1), {}),
        ((2, 75), {"padding": "SAME", "count_include_pad": False}),
        ((30, 14), {"strides": (4, 15), "padding": ((3, 29), (0, 9))}),
        ((12, 13), {"strides": (5, 6), "padding": "SAME"}),
    ],
)
def test_long_windows_agree_with_flax(window, options, lowering):
    x = integers(1, window[0] + 9, window[1] + 20, 2)
    dense, ours = (
        functools.partial(m.avg_pool, window_shape=window, **options) for m in (linen, nn)
    )
    dy = integers(*jax.eval_shape(dense, x).shape)
    found = with_gradients(ours)(dirty_image(dy), dirty_image(x))
    assert_close(found, with_gradients(dense)(dy, x))


@pytest.mark.parametrize("size", [(300_000, 1), (1, 300_000)])
@pytest.mark.parametrize("pool", [nn.avg_pool, nn.max_pool])
def test_gradient_of_one_long_window(size, pool, lowering):
    """A table or a loop over taps times positions would not end."""
    x = np.arange(300_000, dtype=np.float32).reshape(1, *size, 1)
    gradient = jax.jit(jax.grad(lambda x: pool(x, size).sum()))(x)
    expected = np.full_like(x, 1 / x.size) if pool is nn.avg_pool else x == x.max()
    np.testing.assert_allclose(gradient, expected, 1e-6)


@pytest.mark.parametrize("value", [9876.54, -1e6 / 3])
@pytest.mark.parametrize("side", [10, 300])
def test_two_passes_center_a_constant_exactly(value, side, lowering):
    x = jb.to_blocked(np.full((1, side, side, 1), value, np.float32), nn.LAYOUT)
    norm = jbx.BatchNorm(1, use_fast_variance=False, momentum=0, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(nnx.jit(jbx.BatchNorm.__call__)(norm, x), 0)
    assert norm.mean[...] == np.float32(value)


def test_counts_past_2_to_the_31_lower():
    def step(x):
        y = jbx.BatchNorm(1, rngs=nnx.Rngs(0))(jb.to_blocked(x, nn.LAYOUT))
        return nn.avg_pool(y, 2**16).sum()

    text = lowered_for(
        "cpu", jax.grad(step), jax.ShapeDtypeStruct((1, 2**16, 2**16, 1), jnp.float32)
    )
    assert re.search(r"dense<(4.2949673\d*E\+0?9|0x4F800000)>", text)
