"""`block_size` under JAX's transformations. test_onnx.py has its bytes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import counting
from support import lowered_for

import jax_blocked as jb

X = counting(4, 12) - 20


def repeated(scale, size):
    return jnp.repeat(scale, size, axis=1)[:, :12]


@pytest.mark.parametrize("size", [4, 5])
def test_gradients_and_vmap(size):
    scale = counting(4, 3) / 8

    def ours(x, scale, zero):
        y = jb.dequantize(x, scale, zero, axis=1, block_size=size, layout="aB2b")
        return (y.to_dense() ** 2).sum()

    def plain(x, scale, zero):
        return (((x - repeated(zero, size)) * repeated(scale, size)) ** 2).sum()

    arguments = np.stack([X, -X]), np.stack([scale, 2 * scale]), scale + 1
    found, expected = (
        jax.vmap(jax.grad(f, (0, 1, 2)), (0, 0, None))(*arguments) for f in (ours, plain)
    )
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6)


@pytest.mark.parametrize("size", [4, 5])
def test_no_scale_is_repeated(size):
    def quantize(x, scale):
        return jb.quantize(x, scale, dtype="int8", axis=1, block_size=size)

    text = lowered_for("cpu", quantize, X, np.ones((4, 3), np.float32))
    assert f"tensor<4x3x{size}xf32>, tensor<4x3x1xf32>, tensor<4x3x1xf32>" in text


def test_run_time_sizes():
    scale, ragged = counting(4, 3), jb.with_sizes(X, {1: np.int32([12, 0, 5, 8])})
    y = jb.dequantize(ragged, scale, axis=1, block_size=4)
    np.testing.assert_array_equal(y.to_dense(), X * repeated(scale, 4) * ragged.mask())


@pytest.mark.parametrize(("axis", "size"), [(0, 2), (1, 2), (0, 8)])
def test_an_explicitly_sharded_batch(axis, size):
    x, mesh = np.tile(X, (2, 1)), jax.make_mesh((jax.device_count(),), ("d",))
    scale = counting(*((8 // size, 12), (8, 12 // size))[axis])
    with jax.set_mesh(mesh):
        y = jb.dequantize(jax.device_put(x, jax.P("d")), scale, axis=axis, block_size=size)
        assert jax.typeof(y).sharding.spec[0] == "d"
    np.testing.assert_array_equal(y, x * np.repeat(scale, size, axis))


def test_a_scalar_and_no_blocks():
    np.testing.assert_array_equal(jb.dequantize(X, 2, axis=1, block_size=4), 2 * X)
    np.testing.assert_array_equal(jb.dequantize(X, X[0], axis=1, block_size=0), X * X[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 1, "block_size": 6}, r"of shape \(4, 2\) for blocks of 6"),
        ({"block_size": 4}, "come with the axis"),
        ({"axis": 1, "block_size": -4}, "must be positive"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jb.ShapeError, match=message):
        jb.quantize(X, np.ones((4, 3)), dtype="int8", **options)
