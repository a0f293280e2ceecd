"""Dense oracles and data for the network tests."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
from flax import linen
from jax import lax

import jax_blocked as jb


def integers(*shape, seed=0, dtype=np.float32):
    """Small values keep sums exact in any order, and meet every tie and kink."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def image_layout(rank):
    axes = "dhw"[-rank:]
    return jb.Layout(f"nC{axes}16c", axes=f"n{axes}c")


def dirty_image(x, rank=2):
    """With NaN in its padding."""
    layout = image_layout(rank)
    stored = oracle.store(np.asarray(x), layout.tag(x.ndim), np.nan)
    return jb.from_buffer(jax.device_put(stored), x.shape, layout)


def dense_conv(
    x,
    kernel,
    bias=0,
    residual=0,
    *,
    strides=None,
    padding="SAME",
    dilation=None,
    input_dilation=None,
    groups=1,
    activation=None,
):
    axes = "DHW"[2 - kernel.ndim :]
    numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    strides = strides or (1,) * len(axes)
    y = lax.conv_general_dilated(
        x, kernel, strides, padding, input_dilation, dilation, numbers, groups
    )
    return getattr(jax.nn, activation)(y + bias + residual) if activation else y + bias + residual


def assert_close(actual, expected, tolerance=1e-5):
    """Trees of arrays. A blocked one must also have zeros in its padding."""

    def compare(expected, actual):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if isinstance(actual, jb.BlockedArray):
            expected = oracle.store(np.asarray(expected), actual.layout.tag(actual.ndim))
            actual = actual.data
        actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
        assert not np.isnan(actual).any()
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)

    jax.tree.map(compare, expected, actual)


def with_gradients(function):
    """A compiled function of `(cotangent, *arguments)` that gives the result and the gradients."""

    def run(cotangent, *arguments):
        result, pullback = jax.vjp(function, *arguments)
        return result, pullback(cotangent)

    return jax.jit(run)


def network(weights, x, nn=jb.nn):
    """A stem, both poolings, a depthwise and a pointwise convolution."""
    stem, bias, depthwise, pointwise = weights
    x = nn.max_pool(nn.conv(x, stem, bias, activation="relu"), (2, 2))
    x = nn.conv(x, depthwise, bias, groups=18)
    return jb.to_dense(nn.avg_pool(nn.conv(x, pointwise), (2, 2)))


class DenseOperations:
    conv = staticmethod(dense_conv)
    max_pool = staticmethod(linen.max_pool)
    avg_pool = staticmethod(linen.avg_pool)


def dense_network(weights, x):
    return network(weights, x, DenseOperations)


def network_weights(*batch):
    shapes = (3, 3, 3, 18), (18,), (2, 2, 1, 18), (1, 1, 18, 5)
    return [integers(*batch, *shape) for shape in shapes]


def loss(function):
    return lambda *arguments: jnp.square(function(*arguments)).sum()
