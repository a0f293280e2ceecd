"""Byte comparisons with real oneDNN. Naming a library in ONEDNN_LIBRARY makes them mandatory."""

import ctypes.util
import os

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_same_bits, counting
from support import results

import jax_blocked as jb
from benchmarks import onednn
from examples import onednn_exchange

pytestmark = [
    pytest.mark.any_jax,
    pytest.mark.skipif(
        not (os.environ.get("ONEDNN_LIBRARY") or ctypes.util.find_library("dnnl")),
        reason="needs oneDNN 3.x; set ONEDNN_LIBRARY",
    ),
]


def values(shape, dtype):
    return np.random.default_rng(0).integers(-127, 128, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
@pytest.mark.parametrize(
    ("shape", "name", "tag"),
    [
        ((4, 116, 28, 28), "nChw16c", "aBcd16b"),
        ((2, 7, 1, 5), "nChw8c", "aBcd8b"),
        ((2, 3, 9, 9), "nChw4c", "aBcd4b"),
        ((2, 20, 3, 5), "nhwc", "acdb"),
        ((2, 20, 3, 4, 5), "nCdhw16c", "aBcde16b"),
        ((19, 20, 3, 3), "NChw16n16c", "ABcd16a16b"),
        ((19, 37, 3, 3), "OIhw4i16o4i", "ABcd4b16a4b"),
        ((19, 2, 2, 3, 3), "Goihw16g", "Abcde16a"),
        ((40, 50), "BA16a16b", "BA16a16b"),
    ],
)
def test_reorder(isa, shape, name, tag, dtype):
    x = values(shape, dtype)
    theirs = onednn.reorder(x, shape, "abcde"[: len(shape)], tag)
    assert_same_bits(np.ravel(jb.to_blocked(x, name).data), theirs)
    assert_same_bits(jb.from_buffer(theirs, shape, name).to_dense(), x)


@pytest.mark.parametrize(
    "tag", ["abcd", "acdb", "aBcd8b", "aBcd16b", "abcde", "acdeb", "aBcde8b", "aBcde16b", "BAc4a2b"]
)
def test_shuffle_forward_and_backward_on_every_axis(tag):
    shape = (6, 30, 6, 8, 6)[: len(set(tag.lower()) & set("abcde"))]
    xb = jb.to_blocked(counting(*shape), tag)

    @jax.jit
    def both_ways(xb):
        pairs = [jax.vjp(lambda x, a=a: jb.shuffle(x, 2, axis=a), xb) for a in range(len(shape))]
        return [(yb, *pullback(xb)) for yb, pullback in pairs]

    for axis, pair in enumerate(both_ways(xb)):
        for backward, ours in enumerate(pair):
            theirs = onednn.shuffle(
                np.asarray(xb.data), shape, tag, axis, shape[axis] // 2, backward
            )
            assert_same_bits(np.ravel(ours.data), theirs)


POWERS = np.float32([0.5, 4, 1, 0.125, 2])  # oneDNN multiplies by the reciprocal of a scale.


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_reorder_that_rounds_floats(isa, dtype):
    x = oracle.random_bits((3, 20, 400), np.float32).copy()
    x.view(np.uint32)[0] &= 0xFFFF8000  # Ties of bfloat16,
    x.view(np.uint32)[1] &= 0xFFFFF000  # and of float16.
    x[0, 0, :4] = [np.inf, -np.inf, 1e-40, 3e-6]
    x[np.isnan(x)] = np.nan
    theirs = onednn.reorder(x, x.shape, "abc", "aBc16b", dtype=dtype)
    ours = jb.to_blocked(x, "aBc16b", dtype=dtype)
    widened = onednn.reorder(np.asarray(ours.data), x.shape, "aBc16b", "abc", dtype=np.float32)
    for actual, expected in (ours.data, theirs), (ours.to_dense(dtype=np.float32), widened):
        # On some CPUs oneDNN writes 0 for -0, and for what is subnormal in float32.
        actual = np.ravel(actual)
        lost = (expected == 0) & (np.abs(actual.astype(np.float32)) <= 2.0**-126)
        assert_same_bits(actual[~lost], expected[~lost])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    ("scale", "zero_point", "axis"), [(POWERS, None, 1), (POWERS[0], np.int32(6), None)]
)
def test_reorder_with_scales(scale, zero_point, axis, dtype):
    x, tag = oracle.hard_to_round(POWERS), "ABc4b16a4b"
    if zero_point is not None:  # oneDNN adds it before rounding, so it must be even and exact.
        x = np.ascontiguousarray(x[:1])
    options = {"scale": scale, "zero_point": zero_point, "axis": axis}
    steps = onednn.reorder(np.where(np.isnan(x), 0, x), x.shape, "abc", tag, dtype=dtype, **options)
    floats = onednn.reorder(steps, x.shape, tag, "abc", dtype=np.float32, **options)

    def moves(x):
        vectors = scale, zero_point or 0
        quantized = jb.quantize(x, *vectors, dtype=dtype, axis=axis, layout=tag)
        return quantized, jb.dequantize(quantized, *vectors, axis=axis, layout="abc")

    for quantized, dequantized in results(moves, x):
        assert_same_bits(np.ravel(quantized.data), steps)
        assert_same_bits(np.ravel(dequantized.data), floats)


def test_exchange_example(capsys):
    onednn_exchange.main()
    assert "in place" in capsys.readouterr().out
