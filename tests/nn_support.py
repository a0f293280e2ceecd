"""Dense oracles and data for the network tests."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import linen
from jax import lax

import jax_blocked as jb

ACTIVATIONS = [None, "relu", "relu6", "leaky_relu", "hard_swish", "sigmoid", "silu", "gelu"]
KINDS = ["stem", "pointwise", "depthwise", "general", "grouped", "multiplier", "few outputs"]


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


def draw_window(rng, rank, transposed=False):
    def each(low, high, count=rank):
        return tuple(rng.integers(low, high + 1, count).tolist())

    options = {
        "strides": each(1, 3),
        "dilation": each(1, 2),
        "padding": tuple(each(-1, 3, 2) for _ in range(rank)),
    }
    if transposed:
        options["input_dilation"] = each(1, 3)
        options["strides"] = options["strides"] if rng.integers(2) else (1,) * rank
    elif rng.integers(2):
        options["padding"] = ["SAME", "SAME_LOWER", "VALID"][rng.integers(3)]
    return (*each(7, 9)[1:], int(rng.integers(7, 50 // rank))), each(1, 3), options


def windows_of(x, fill, window_shape, strides, dilation, padding):
    """Each window's elements in row-major order, along a new first axis."""
    reach = [(taps - 1) * step + 1 for taps, step in zip(window_shape, dilation)]
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:-1], reach, strides, padding)
    x = lax.pad(x, np.float32(fill), [(0, 0, 0), *[(*pair, 0) for pair in padding], (0, 0, 0)])
    counts = [size - extent + 1 for size, extent in zip(x.shape[1:], reach)]
    starts = np.array(list(np.ndindex(window_shape))) * dilation
    return jnp.stack([x[:, *map(slice, start, start + counts, strides)] for start in starts])


def seeds(case, quick, count):
    return [
        pytest.param(case, seed, marks=[pytest.mark.slow] * (seed >= quick))
        for seed in range(count)
    ]


def draw_channels(rng, kind):
    """The inputs and outputs of a group, and the groups."""
    inputs, outputs, groups = *rng.integers(1, 50, 2).tolist(), 1
    if kind == "stem":
        inputs = 3
    elif kind == "depthwise":
        inputs, outputs, groups = 1, 1, inputs
    elif kind == "grouped":
        inputs, outputs, groups = inputs // 3 + 2, outputs // 3 + 1, int(rng.integers(2, 5))
    elif kind == "multiplier":
        inputs, outputs, groups = 1, 2, inputs // 2 + 1
    elif kind == "few outputs":
        inputs, outputs = inputs + 16, outputs // 10 + 1
    return inputs, outputs, groups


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
