"""Byte comparisons with real oneDNN. Naming a library in ONEDNN_LIBRARY makes them mandatory."""

import ctypes.util
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_same_bits, counting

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

    for axis, results in enumerate(both_ways(xb)):
        for backward, ours in enumerate(results):
            theirs = onednn.shuffle(
                np.asarray(xb.data), shape, tag, axis, shape[axis] // 2, backward
            )
            assert_same_bits(np.ravel(ours.data), theirs)


def test_exchange_example(capsys):
    onednn_exchange.main()
    assert "in place" in capsys.readouterr().out
