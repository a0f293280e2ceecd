"""What the operations mean, in NumPy index arithmetic that shares no code with the package."""

import math
import re

import numpy as np


def offsets(shape, tag):
    """The stored shape for a generic tag, and each element's flat offset in it."""
    outer = [ord(letter) - ord("a") for letter in re.match("[a-z]*", tag.lower())[0]]
    blocks = [(ord(axis) - ord("a"), int(size)) for size, axis in re.findall(r"(\d+)(\w)", tag)]
    assert sorted(outer) == list(range(len(shape)))
    rest = list(np.indices(shape, dtype=np.int64))
    extents = list(shape)
    offset, stride, stored = np.zeros(shape, np.int64), 1, []
    for axis, size in reversed(blocks):
        offset += rest[axis] % size * stride
        rest[axis] = rest[axis] // size
        extents[axis] = -(-extents[axis] // size)
        stride *= size
        stored.insert(0, size)
    for axis in reversed(outer):
        offset += rest[axis] * stride
        stride *= extents[axis]
        stored.insert(0, extents[axis])
    return tuple(stored), offset


def store(x, tag, fill=0):
    stored, offset = offsets(x.shape, tag)
    flat = np.full(math.prod(stored), fill, x.dtype)
    flat[offset.ravel()] = x.ravel()
    return flat.reshape(stored)


def load(data, shape, tag):
    stored, offset = offsets(shape, tag)
    assert data.shape == stored
    return np.asarray(data).ravel()[offset.ravel()].reshape(shape)


def shuffle(x, groups, axis, inverse=False):
    size = x.shape[axis]
    index = np.zeros(size, np.int64)
    for k in range(size // groups):
        for j in range(groups):
            index[k * groups + j] = j * (size // groups) + k
    return np.take(x, np.argsort(index) if inverse else index, axis)


def depth_to_space(x, factor, axis, mode):
    """`axis` is -3 or -1."""
    x = np.moveaxis(x, axis, -3)
    channels = x.shape[-3] // factor**2
    c, h, w = np.indices((channels, x.shape[-2] * factor, x.shape[-1] * factor))
    within = h % factor * factor + w % factor
    depth = within * channels + c if mode == "DCR" else c * factor**2 + within
    return np.moveaxis(x[..., depth, h // factor, w // factor], -3, axis)


@np.errstate(invalid="ignore", over="ignore")
def astype(x, dtype):
    """NumPy's, except that floats saturate an integer type, and NaN gives 0."""
    if np.issubdtype(dtype, np.integer) and not np.issubdtype(x.dtype, np.integer):
        x = np.nan_to_num(x.astype(np.float32)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x.astype(dtype)


def quantize(x, scale, zero_point, dtype):
    steps = np.rint(x.astype(np.float32) / np.float32(scale))
    return astype(np.where(np.isnan(steps), 0, steps) + np.float32(zero_point), dtype)


def dequantize(x, scale, zero_point, dtype):
    return ((x.astype(np.float32) - np.float32(zero_point)) * np.float32(scale)).astype(dtype)


def hard_to_round(scales):
    """For each scale along axis 1: ties, their neighbours, and special values."""
    ties = np.arange(-300, 300, dtype=np.float32) / 2 * scales[:, None]
    x = np.stack([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    x[..., :10] = [np.nan, np.inf, -np.inf, 1e-40, -1e-40, -0.0, 3e9, -3e9, 1e38, 65520]
    return x


def random_bits(shape, dtype, seed=0):
    """Any bit pattern, so signalling NaNs and denormals too."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    high = 2 if dtype == np.bool_ else 256
    raw = rng.integers(0, high, math.prod(shape) * dtype.itemsize, np.uint8)
    return raw.view(dtype).reshape(shape)


def counting(*shape, dtype=np.float32):
    return np.arange(1, math.prod(shape) + 1).astype(dtype).reshape(shape)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(
        np.frombuffer(actual.tobytes(), np.uint8), np.frombuffer(expected.tobytes(), np.uint8)
    )
